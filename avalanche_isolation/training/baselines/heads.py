"""Giving an unedited network one head for each task."""

from __future__ import annotations

from typing import Any

import torch
from avalanche.models import MultiTaskModule
from torch import Tensor, nn

from avalanche_isolation._errors import refusal
from avalanche_isolation.subnets.heads import pad_outputs


def find_head(network: nn.Module, name: str | None) -> tuple[str, nn.Linear]:
    """Return the linear layer called ``name``, by default the last one."""
    linear = {n: m for n, m in network.named_modules() if isinstance(m, nn.Linear)}
    if name is None and linear:
        name = list(linear)[-1]
    if not name or name not in linear:
        raise refusal(
            "head",
            f"the network has no linear layer {name or 'to classify with'}",
            f"end it in an nn.Linear and name that (found: {list(linear)[-3:]})",
        )
    return name, linear[name]


def replace(network: nn.Module, name: str, module: nn.Module) -> None:
    """Put ``module`` in the place of the submodule ``name``."""
    parent, _, leaf = name.rpartition(".")
    setattr(network.get_submodule(parent), leaf, module)


class PerTask(MultiTaskModule):
    """A model that gains a part for each task that it is trained on.

    Evaluating adds nothing and draws no random number: a task without a part gets
    equal logits for all its classes.
    """

    by_experience = False
    """Whether parts are numbered by experience instead of by task label."""

    def __init__(self) -> None:
        super().__init__()
        self.widths: dict[int, int] = {}
        self._evaluated_width = 1

    def add(self, task: int, width: int) -> None:
        """Create the part of ``task``, with ``width`` outputs."""
        self.widths[task] = width

    def logits(self, x: Tensor, task: int) -> Tensor:
        """Run the part of a known task."""
        raise NotImplementedError

    def adaptation(self, experience: Any) -> None:
        width = int(max(experience.classes_in_this_experience)) + 1
        if not self.training:
            self._evaluated_width = width
            return
        if self.by_experience:
            tasks = [experience.logging().current_experience]
        else:
            tasks = experience.task_labels
        for task in map(int, tasks):
            if task not in self.widths:
                self.add(task, width)
            elif width > self.widths[task]:
                raise refusal(
                    f"task {task}",
                    f"it returns with {width} classes and has {self.widths[task]}",
                    "give each task its own label, or use shared_head=True",
                )

    def forward_single_task(self, x: Tensor, task_label: int) -> Tensor:
        if task_label not in self.widths:
            return torch.zeros(len(x), self._evaluated_width, device=x.device)
        logits = self.logits(x, task_label)
        return logits if self.training else _padded(logits, self._evaluated_width)

    def forward(self, x: Tensor, task_labels: Tensor | int | None) -> Any:
        if task_labels is None:
            return self.forward_all_tasks(x)
        labels = torch.as_tensor(task_labels)
        tasks = labels.unique().tolist()
        if len(tasks) == 1:
            return self.forward_single_task(x, tasks[0])
        parts = {t: self.forward_single_task(x[labels == t], t) for t in tasks}
        width = max(part.shape[1] for part in parts.values())
        out = parts[tasks[0]].new_empty(len(x), width)
        for task, part in parts.items():
            out[labels == task] = _padded(part, width)
        return out

    def forward_all_tasks(self, x: Tensor) -> dict[int, Tensor]:
        return {task: self.logits(x, task) for task in self.widths}


def _padded(logits: Tensor, width: int) -> Tensor:
    # Avalanche pads with 0, which can beat real logits.
    return pad_outputs(logits, width) if width > logits.shape[1] else logits


class TaskHeads(PerTask):
    """One shared body and a linear head for each task label.

    :param network: Its head is taken out, and the rest becomes the body.
    :param head: The name of the head, by default the last linear layer.
    """

    def __init__(self, network: nn.Module, head: str | None = None):
        super().__init__()
        name, layer = find_head(network, head)
        replace(network, name, nn.Identity())
        self.body = network
        self.heads = nn.ModuleDict()
        self._original = (layer,)  # In a tuple, so that it is no part of the model.

    def add(self, task: int, width: int) -> None:
        super().add(task, width)
        self.heads[str(task)] = nn.Linear(self._original[0].in_features, width)

    def _join(self, optimizer: torch.optim.Optimizer) -> None:
        """Put new heads in the groups of the original, which Avalanche cannot guess."""
        groups = optimizer.param_groups
        place = {id(p): group for group in groups for p in group["params"]}
        heads = [*self._original, *self.heads.values()]
        for name in "weight", "bias":
            parts = [getattr(head, name) for head in heads]
            home = next((place[id(p)] for p in parts if id(p) in place), groups[0])
            home["params"] += [p for p in parts[1:] if id(p) not in place]

    def logits(self, x: Tensor, task: int) -> Tensor:
        return self.heads[str(task)](self.body(x))

    def forward_all_tasks(self, x: Tensor) -> dict[int, Tensor]:
        features = self.body(x)
        return {int(task): head(features) for task, head in self.heads.items()}
