"""The scratch copy of a task on which policies try things out."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from avalanche_isolation._errors import Problem, raise_any, refusal, suggest
from avalanche_isolation.subnets.active.layers import Layer
from avalanche_isolation.subnets.active.pruning import kept_counts
from avalanche_isolation.subnets.active.setup import TrainingSetup, optimizer_like
from avalanche_isolation.subnets.active.task import ActiveTask
from avalanche_isolation.subnets.batches import Inputs, main_input, tensors_in
from avalanche_isolation.subnets.modules import eval_mode_backward
from avalanche_isolation.subnets.objectives import Objective
from avalanche_isolation.subnets.prompts import can_generate
from avalanche_isolation.subnets.store.copies import shared_weights

#: Layers by the ends of their paths, or by a regular expression; ``None`` means all.
TargetModules = str | Sequence[str] | None
FEW_STEPS = 30  # From here on, what helps a short task gained nothing in validation.


class Trial:
    """A view of the task in training, which a policy can prune, train and score.

    Nothing done to a trial affects the task, because the first method that changes
    something makes a copy. Only the head and its parameters belong to the task itself.
    A trial uses the user's optimizer, criterion and transforms, and never sees test
    data.

    The methods that read held-out samples need ``holds_out = True`` on the policy.

    :ivar record: The task's record, to which a policy may add votes and probes.
    """

    def __init__(self, task: ActiveTask, setup: TrainingSetup):
        self._task = task
        self._setup = setup
        self._owns_task = False
        self.record = setup.record

    @property
    def layers(self) -> Mapping[str, Layer]:
        """The shared tensors by name. Read them only."""
        return self._task.layers

    def matrices(self, target_modules: TargetModules = None) -> list[str]:
        """The names of the shared layers but embeddings and a vocabulary head.

        :param target_modules: Only these, named as PEFT names them.
        :raises IsolationError: If one of them matches no layer.
        """
        raise_any(_target_problems(target_modules))
        module: Any = self._task.module
        head = module.get_output_embeddings() if can_generate(module) else None
        paths = {
            name: name.rpartition(".")[0]
            for name, layer in self.layers.items()
            if not issubclass(layer.kind, nn.Embedding | nn.EmbeddingBag)
            and layer.parameter is not getattr(head, "weight", None)
        }
        if target_modules is None:
            return list(paths)
        patterns = (
            {target_modules: target_modules}
            if isinstance(target_modules, str)
            else {end: rf"(.*\.)?{re.escape(end)}" for end in target_modules}
        )
        chosen: set[str] = set()
        for given, pattern in patterns.items():
            if not (found := {p for p in paths.values() if re.fullmatch(pattern, p)}):
                ends = {path.rpartition(".")[2] for path in paths.values()}
                remedy = f"give a list, and {suggest(given, ends)}"
                raise refusal("target_modules", f"{given!r} matches no layer", remedy)
            chosen |= found
        return [name for name, path in paths.items() if path in chosen]

    @property
    def subnetwork(self) -> int:
        """The id that the task will have; it counts experiences from 0."""
        return self._task.index

    @property
    def classes(self) -> tuple[int, ...]:
        """The task's class ids, or the numbers of its outputs."""
        return self._task.own_classes

    @property
    def objective(self) -> Objective:
        """The model's :class:`Objective`."""
        return self._setup.objective

    @property
    def samples(self) -> int:
        """The number of samples in the experience."""
        return self._setup.samples

    @property
    def streaming(self) -> bool:
        """Whether the task comes from an online stream, and has no known length."""
        return self._setup.streaming

    @property
    def epochs(self) -> int:
        """The strategy's ``train_epochs``."""
        return self._setup.epochs

    @property
    def steps(self) -> int:
        """The number of optimizer steps in an epoch."""
        return self._setup.steps

    @property
    def short(self) -> bool:
        """Whether the task has fewer than 30 steps in all."""
        return not self.streaming and self.steps * self.epochs < FEW_STEPS

    @property
    def lr(self) -> float:
        """The present learning rate of the user's first parameter group."""
        return float(self._setup.learning_rates[0])

    @property
    def room(self) -> int:
        """How many weights the budget lets the task own."""
        return self._task.room(self._setup.budget)

    @property
    def available(self) -> int:
        """How many weights it could own without a budget, beside its private layers."""
        return min(sum(kept_counts(self.layers).values()), self._task.room(1.0))

    @property
    def min_rate(self) -> float:
        """The lowest pruning rate that the budget allows."""
        return max(0.0, 1 - self.room / max(self.available, 1))

    @property
    def linear_head(self) -> nn.Linear | None:
        """The task's own head, if that is one linear layer."""
        return self._task.store.layout.head.linear_layer(self._task.module)

    @property
    def head(self) -> nn.Linear | None:
        """The same, if it has an output for each sample and not for each token."""
        return None if self.objective.per_token else self.linear_head

    @property
    def head_parameters(self) -> list[nn.Parameter]:
        """The parameters of the task's own head, for a gate that trains them."""
        layout, named = self._task.store.layout, self._task.module.named_parameters()
        return [p for n, p in named if n in layout.private and layout.head.holds(n)]

    @property
    def has_usual_criterion(self) -> bool:
        """Whether the loss is the objective's default, without class weights."""
        given, usual = self._setup.criterion, self.objective.criterion()
        return type(given) is type(usual) and not tensors_in(
            getattr(given, "_buffers", {})
        )

    def previous_weights(self) -> dict[str, Tensor]:
        """The shared tensors as the newest finished subnetwork sees them, if any.

        Read them only.
        """
        store = self._task.store
        newest = max(store.subnetworks, default=None)
        return {} if newest is None else shared_weights(store, newest)

    def _own(self) -> ActiveTask:
        if not self._owns_task:
            self._task, self._owns_task = self._task.copy(), True
        return self._task

    def copy(self) -> Trial:
        """Return an independent trial with the same weights and masks."""
        self._owns_task = False
        return Trial(self._task, self._setup)

    def reuse(self, masks: Mapping[str, Tensor]) -> None:
        """Reuse the frozen weights where ``masks``, keyed by layer name, are true."""
        for name, mask in masks.items():
            self._own().layers[name].set_reuse(mask)

    def prune(self, rate: float) -> None:
        """Prune the free weights as the task's policy would, within the budget."""
        self._own().prune(self._setup.divide(self, rate), self._setup.budget)

    def fit(
        self, epochs: float, watch: Callable[[dict[str, Tensor]], None] | None = None
    ) -> None:
        """Train for ``epochs``, which may be a fraction.

        :param watch: Called after each whole epoch with its mean gradient on every
            shared weight, frozen or free.
        """
        task, setup = self._own(), self._setup
        setup.fitter.fit(task, setup, setup.optimizer_for(task), epochs, watch)

    def batches(self) -> Iterator[tuple[Inputs, Tensor]]:
        """One shuffled epoch of inputs and targets."""
        return iter(self._setup.train())

    def gradients(
        self,
        batches: Iterable[tuple[Inputs, Tensor]] | None = None,
        *,
        training: bool = True,
    ) -> dict[str, Tensor]:
        """The mean gradient on every shared weight over an epoch, or ``batches``.

        :param training: Whether dropout and norms are in training mode.
        """
        task, setup = self._own(), self._setup
        task.module.train(training)
        with nullcontext() if training else eval_mode_backward(task.module):
            batches = self.batches() if batches is None else batches
            return setup.fitter.gradients(task, setup, batches)

    @torch.no_grad()
    def _outputs(
        self, held_out: bool = True
    ) -> Iterator[tuple[Inputs, Tensor, Tensor]]:
        samples = self._setup.held_out if held_out else self._setup.plain
        if samples is None:
            reason = "no samples are held out at this point"
            remedy = "set holds_out = True on the policy, and score before pruning"
            raise refusal("trial", reason, remedy)
        weights = self._task.weights(deferred=True)
        for x, y in samples():
            yield x, self._task.evaluate(x, weights), y

    def _received(self, limit: float, held_out: bool) -> tuple[tuple[Tensor, ...], ...]:
        """Batches of inputs, of what the head receives for them, and of targets."""
        task, rows, count = self._task, [], 0
        seen: list[Tensor] = []
        with ExitStack() as hooks:
            for path in task.store.layout.head.paths[:1]:
                hook = task.module.get_submodule(path).register_forward_pre_hook(
                    lambda _, inputs: seen.extend(tensors_in(inputs)[:1])
                )
                hooks.enter_context(hook)
            for x, output, y in self._outputs(held_out):
                rows.append(
                    (main_input(x)[: len(y) * held_out], (seen or [output])[-1], y)
                )
                seen.clear()
                if (count := count + len(y)) >= limit:
                    break
        return tuple(zip(*rows, strict=True))

    def loss(self, output: Tensor, y: Tensor) -> float:
        """The user's criterion on a main output. It is infinite in place of NaN."""
        setup, classes = self._setup, self._task.classes
        loss = setup.objective.main_loss(setup.criterion, output.float(), y, classes)
        return value if math.isfinite(value := float(loss)) else math.inf

    def losses(self, scales: Sequence[float] = (1.0,)) -> list[float]:
        """The mean held-out loss, with the output multiplied by each of ``scales``."""
        rows = [
            (len(y), [self.loss(output * scale, y) for scale in scales])
            for _, output, y in self._outputs()
        ]
        total = sum(count for count, _ in rows)
        sums = getattr(self._setup.criterion, "reduction", None) == "sum"
        weights = [1 if sums else n / total for n, _ in rows]
        by_scale = zip(*(losses for _, losses in rows), strict=True)
        return [sum(map(operator.mul, weights, losses)) for losses in by_scale]

    def head_inputs(
        self, limit: float = math.inf, held_out: bool = False
    ) -> tuple[Tensor, Tensor]:
        """What :attr:`head` receives for about ``limit`` samples, and their targets.

        :param held_out: Take the held-out samples, and not those in training.
        """
        none = (torch.empty(0),)
        _, features, targets = self._received(limit, held_out) or (none,) * 3
        return torch.cat(features), torch.cat(targets)

    def score(self) -> float:
        """The objective's score on the held-out samples, from 0 to 1."""
        meter = self.objective.meter()
        for _, output, y in self._outputs():
            meter.update(output, y)
        return score if math.isfinite(score := meter.compute()) else 0.0

    def features(self, limit: float = math.inf) -> tuple[Tensor, Tensor, Tensor]:
        """Held-out inputs, what the head receives for them, and targets.

        Inputs and features have one row a sample, for about ``limit`` samples.
        """
        inputs, features, targets = self._received(limit, True)
        flat = targets[0].dim() > 1
        return _rows(inputs), _rows(features), (_rows if flat else torch.cat)(targets)

    def make_optimizer(self, parameters: Iterable[Tensor]) -> Optimizer:
        """An optimizer like the user's first group, without weight decay."""
        user, own = self._setup.optimizer, [list(parameters)]
        return optimizer_like(user, own, weight_decay=0.0)


def _target_problems(target_modules: Any) -> list[Problem]:
    remedy = 'give a list of layers, such as ["q", "v"], or a regular expression'
    if isinstance(target_modules, str):
        try:
            re.compile(target_modules)
        except re.error as error:
            return [Problem("target_modules", f"it is malformed ({error})", remedy)]
        return []
    listed = isinstance(target_modules, list | tuple | set)
    if target_modules is None or (listed and {*map(type, target_modules)} == {str}):
        return []
    return [Problem("target_modules", f"{target_modules!r} names no layers", remedy)]


def _rows(parts: tuple[Tensor, ...]) -> Tensor:
    """One row of floats a sample, cut to the shortest: lengths may differ by batch."""
    flat = [part.reshape(len(part), -1).float() for part in parts]
    return torch.cat([part[:, : min(p.shape[1] for p in flat)] for part in flat])
