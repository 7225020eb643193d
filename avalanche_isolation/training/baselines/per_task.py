"""A baseline's model, which gains a head or a whole network for each task."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from avalanche.benchmarks import CLExperience
from avalanche.models import MultiTaskModule
from torch import Tensor, nn

from avalanche_isolation._errors import raise_any, refusal
from avalanche_isolation.engine.checks import width_problems
from avalanche_isolation.engine.state import head_from_tree, head_tree
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.head_search import (
    HeadPaths,
    find_head,
    guess_head,
    head_problems,
    run_on,
)
from avalanche_isolation.subnets.heads import Head, pad_outputs, width_of
from avalanche_isolation.subnets.io import names
from avalanche_isolation.subnets.modules import in_mode, named_tensors
from avalanche_isolation.subnets.objectives import Objective, as_objective
from avalanche_isolation.subnets.randomness import seeded
from avalanche_isolation.training.stock.experiences import (
    Samples,
    labels_of,
    outputs_of,
    position,
)

_SAMPLES = 4  # The head and the shape of the targets are found on so many.


class PerTask(MultiTaskModule):
    """A model that gains a head or a whole network for each task that it is trained on.

    It finds the network's head on a few samples of its first experience. Evaluating
    adds nothing and draws no random number: an unknown task gets outputs of 0.
    """

    by_experience = False
    """Whether tasks are numbered by experience instead of by task label."""

    def __init__(self, network: nn.Module, head: HeadPaths, objective: str | Objective):
        super().__init__()
        raise_any(head_problems(network, head))
        self.objective = as_objective(objective)
        self.widths: dict[int, int] = {}
        self._paths = head
        self._head: Head | None = None
        # As in format version 1, each head is a new nn.Linear with a bias.
        self._linear_heads = False
        self._collate_options: Mapping[str, Any] = {}
        self._evaluated_shape: tuple[int, ...] = (1,)  # Of one sample's output.

    def _with_own_head(self) -> AbstractContextManager[nn.Module]:
        """A block in which the user's network has its own head in it."""
        raise NotImplementedError

    def _use_head(self, head: Head) -> None:
        """Called once the head is known, before the first task is added."""
        self._head = head

    def _output(self, x: Inputs, task: int) -> Any:
        """The network's whole output for a known task."""
        raise NotImplementedError

    def add(self, task: int, width: int) -> None:
        """Create the head or network of ``task``, with ``width`` outputs.

        :raises IsolationError: Before the first experience, which shows the head.
        """
        if self._head is None:
            reason = "the network's head is found on the first experience"
            raise refusal("add", reason, "train on an experience before calling add")
        self.widths[task] = width

    def _new_head(self, network: nn.Module, width: int) -> None:
        """Give ``network`` a fresh head, drawn from the CPU's random stream."""
        assert self._head is not None
        if self._linear_heads:
            layer: Any = network.get_submodule(self._head.paths[0])
            put(network, self._head.paths[0], nn.Linear(layer.in_features, width))
        else:
            tensors = named_tensors(network)
            like = {name: tensors[name].cpu() for name in self._head.axes}
            self._head.resize(network, width, like)

    def _find_head(self, x: Inputs) -> None:
        device = next(self.parameters(), torch.empty(0)).device
        rows = torch.arange(_SAMPLES) % batches.count(x)
        x = batches.move(batches.select(x, rows), device)
        with self._with_own_head() as network:
            guess = guess_head(network.to(device), self._paths)
            with torch.no_grad(), in_mode(list(network.modules()), False):
                run_on(network, x)  # Lazy layers get their shapes.
            for path in guess.paths:  # A frozen network still learns its heads.
                network.get_submodule(path).requires_grad_(True)
            head, _ = find_head(network, x, self._paths, axis=self.objective.axis)
        found = head.paths or head.axes
        self._use_head(head if found else replace(head, paths=guess.paths))

    def _sample(self, experience: CLExperience) -> tuple[Inputs, Tensor, Any]:
        """A few inputs, their targets, and the outputs that the experience needs."""
        data, options = experience.dataset.eval(), self._collate_options
        x, y = next(Samples(data, _SAMPLES, self.objective, options=options)())
        return x, y, outputs_of(experience, self.objective, y, options)

    def adaptation(self, experience: CLExperience) -> None:
        tasks = [position(experience)] if self.by_experience else labels_of(experience)
        if not self.training:
            self._note_output_shape(experience, tasks)
            return
        with seeded("head", torch.initial_seed()):
            x, _, outputs = self._sample(experience)
            if self._head is None:
                self._find_head(x)
        assert self._head is not None
        outputs = outputs or list(range(self._head.width))
        raise_any(width_problems(self._head, outputs))
        width = self._head.width_for(outputs)
        for task in tasks:
            if task not in self.widths:
                self.add(task, width)
            elif width > self.widths[task]:
                raise refusal(
                    f"task {task}",
                    f"it returns with {width} classes and has {self.widths[task]}",
                    "give each task its own label, or use shared_head=True",
                )

    def _note_output_shape(self, experience: CLExperience, tasks: list[int]) -> None:
        """Note the shape of the outputs that an evaluation needs."""
        unknown = any(task not in self.widths for task in tasks)
        self._evaluated_shape = (1,)
        if len(experience.dataset) and (unknown or self.objective.exclusive_classes):
            with seeded("evaluation"):
                _, y, outputs = self._sample(experience)
            if not outputs:  # A target has the shape of an output.
                self._evaluated_shape = width_of(y), *y.shape[2:]
            else:
                pixels = y.shape[1:] if self.objective.per_pixel else ()
                self._evaluated_shape = outputs[-1] + 1, *pixels

    def logits(self, x: Inputs, task: int) -> Tensor:
        """The main output for a known task."""
        return batches.main_output(self._output(x, task))

    def _answer(self, x: Inputs, task: int) -> Any:
        """The network's whole output for any task."""
        if task not in self.widths:
            device = batches.main_input(x).device
            return torch.zeros(batches.count(x), *self._evaluated_shape, device=device)
        output = self._output(x, task)
        logits = batches.main_output(output)
        if not self.training and self.objective.exclusive_classes:
            # Avalanche pads with 0, which can beat real logits.
            logits = pad_outputs(logits, self._evaluated_shape[0])
        return batches.with_main_output(output, logits)

    def forward_single_task(self, x: Inputs, task_label: int) -> Tensor:
        return batches.main_output(self._answer(x, task_label))

    def forward(
        self, x: Inputs, task_labels: Tensor | int | None, *, _whole: bool = False
    ) -> Any:
        if task_labels is None:
            return self.forward_all_tasks(x)
        labels = torch.as_tensor(task_labels)
        tasks = labels.unique().tolist()
        if len(tasks) == 1:
            return (self._answer if _whole else self.forward_single_task)(x, tasks[0])
        device = batches.main_input(x).device
        rows = [(labels == task).nonzero()[:, 0].to(device) for task in tasks]
        parts = [
            self.forward_single_task(batches.select(x, own), task)
            for task, own in zip(tasks, rows, strict=True)
        ]
        return self.objective.join(parts, rows)

    def forward_all_tasks(self, x: Inputs) -> dict[int, Tensor]:
        return {task: self.logits(x, task) for task in self.widths}

    def _heads_state(self) -> dict[str, Any]:
        """What :meth:`_load_heads_state` needs to give another model these tasks."""
        head = self._head and head_tree(self._head)
        with self._with_own_head() as network:
            head = names.renamed(head, names.stored_names(network))
        widths = list(self.widths.items())
        return {"head": head, "linear_heads": self._linear_heads, "widths": widths}

    def _load_heads_state(self, layout: Mapping[str, Any]) -> None:
        self._linear_heads = layout["linear_heads"]
        with self._with_own_head() as network:
            head = _last_linear(network, self._paths) if self._linear_heads else None
            if saved := names.renamed(layout["head"], names.present_names(network)):
                head = head_from_tree(saved, saved["width"])
        if head is not None:
            self._use_head(head)
        for task, width in layout["widths"]:
            self.add(task, width)


def put(network: nn.Module, path: str, value: nn.Module | Tensor | None) -> None:
    """Put ``value`` in the place of the submodule or tensor at ``path``."""
    parent, _, leaf = path.rpartition(".")
    setattr(network.get_submodule(parent), leaf, value)


def _last_linear(network: nn.Module, paths: HeadPaths) -> Head:
    """The head as format version 1 had it."""
    linear = [n for n, m in network.named_modules() if isinstance(m, nn.Linear)]
    path = guess_head(network, paths or linear[-1:]).paths[0]
    return Head((path,), axes={f"{path}.weight": 0, f"{path}.bias": 0}, direct=True)
