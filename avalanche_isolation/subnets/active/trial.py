"""The scratch copy of a task on which policies try things out."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, nullcontext

import torch
from torch import Tensor
from torch.optim import Optimizer

from avalanche_isolation._errors import refusal
from avalanche_isolation.subnets.active import fitting
from avalanche_isolation.subnets.active.fitting import TrainingSetup
from avalanche_isolation.subnets.active.layers import Layer
from avalanche_isolation.subnets.active.pruning import kept_counts
from avalanche_isolation.subnets.active.task import ActiveTask
from avalanche_isolation.subnets.batches import Inputs, main_input, tensors_in
from avalanche_isolation.subnets.devices import eval_mode_backward
from avalanche_isolation.subnets.objectives import Objective
from avalanche_isolation.subnets.store.copies import shared_weights


class Trial:
    """A task as it stands, for a policy to fit, score and take gradients of.

    Nothing done to a trial reaches the task: the first method that changes something
    makes a copy. It uses the user's optimizer, criterion and transforms, and never
    sees test data.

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
        """What the task is trained for."""
        return self._setup.objective

    @property
    def samples(self) -> int:
        """The number of samples in the experience."""
        return self._setup.samples

    @property
    def epochs(self) -> int:
        """The strategy's ``train_epochs``."""
        return self._setup.epochs

    @property
    def steps(self) -> int:
        """The number of optimizer steps in an epoch."""
        return self._setup.steps

    @property
    def lr(self) -> float:
        """The present learning rate of the user's first parameter group."""
        return float(self._setup.rates[0])

    @property
    def room(self) -> int:
        """How many weights the budget lets the task own."""
        return self._task.room(self._setup.budget)

    @property
    def min_rate(self) -> float:
        """The lowest pruning rate that the budget allows."""
        return max(0.0, 1 - self.room / max(sum(kept_counts(self.layers).values()), 1))

    def previous_weights(self) -> dict[str, Tensor]:
        """The shared tensors as the newest finished subnetwork sees them, if any.

        Read them only.
        """
        store = self._task.store
        return (
            shared_weights(store, max(store.subnetworks)) if store.subnetworks else {}
        )

    def _own(self) -> ActiveTask:
        if not self._owns_task:
            self._task, self._owns_task = self._task.copy(), True
        return self._task

    def copy(self) -> Trial:
        """Another trial that starts where this one stands."""
        self._owns_task = False
        return Trial(self._task, self._setup)

    def reuse(self, masks: Mapping[str, Tensor]) -> None:
        """Show the frozen weights under ``masks``, by layer name."""
        for name, mask in masks.items():
            self._own().layers[name].set_reuse(mask)

    def prune(self, rate: float) -> None:
        """Prune each layer's free weights by magnitude, within the budget."""
        self._own().prune(rate, self._setup.budget)

    def fit(
        self, epochs: float, watch: Callable[[dict[str, Tensor]], None] | None = None
    ) -> None:
        """Train for ``epochs``, which may be a fraction.

        :param watch: Called after each whole epoch with its mean gradient on every
            shared weight, frozen or free.
        """
        task, setup = self._own(), self._setup
        fitting.fit(task, setup, setup.optimizer_for(task), epochs, watch=watch)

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
        task, scaler, count = self._own(), self._setup.stepping.scaler(), 0
        sums: dict[str, Tensor] = {}
        task.module.train(training)
        with nullcontext() if training else eval_mode_backward(task.module):
            for batch in self.batches() if batches is None else batches:
                fitting.backward(task, self._setup, batch, scaler, sums)
                task.module.zero_grad()
                count += 1
        task.gates.zero_grad()
        return fitting.means(sums, count)

    @torch.no_grad()
    def _outputs(self) -> Iterator[tuple[Inputs, Tensor, Tensor]]:
        if self._setup.held_out is None:
            reason = "no samples are held out at this point"
            remedy = "set holds_out = True on the policy, and score before pruning"
            raise refusal("trial", reason, remedy)
        weights = self._task.weights()
        for x, y in self._setup.held_out():
            yield x, self._task.evaluate(x, weights), y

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
        task, rows = self._task, []
        seen: list[Tensor] = []
        with ExitStack() as hooks:
            for path in task.store.layout.head.paths[:1]:
                hook = task.module.get_submodule(path).register_forward_pre_hook(
                    lambda _, inputs: seen.extend(tensors_in(inputs)[:1])
                )
                hooks.enter_context(hook)
            for x, output, y in self._outputs():
                rows.append((main_input(x), seen.pop() if seen else output, y))
                if sum(len(y) for *_, y in rows) >= limit:
                    break
        inputs, features, targets = zip(*rows, strict=True)
        flat = targets[0].dim() > 1
        return _rows(inputs), _rows(features), (_rows if flat else torch.cat)(targets)

    def make_optimizer(self, parameters: Iterable[Tensor]) -> Optimizer:
        """An optimizer like the user's first group, without weight decay."""
        user, own = self._setup.optimizer, [list(parameters)]
        return fitting.optimizer_like(user, own, weight_decay=0.0)


def _rows(parts: tuple[Tensor, ...]) -> Tensor:
    """One row of floats a sample, cut to the shortest: lengths may differ by batch."""
    flat = [part.reshape(len(part), -1).float() for part in parts]
    return torch.cat([part[:, : min(p.shape[1] for p in flat)] for part in flat])
