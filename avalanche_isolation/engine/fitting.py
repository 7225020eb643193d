"""Training a task outside the strategy's loop, as votes and searches do."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from avalanche_isolation.engine.step import StepOptions, StepResult, TrainingStep
from avalanche_isolation.subnets.active.setup import Batch, TrainingSetup, Watcher
from avalanche_isolation.subnets.active.task import ActiveTask


class TaskStep(TrainingStep):
    """A step on one task's own batches, which runs no plugin.

    :ivar sums: If it is a dict, the shared weights' gradients are added up in it.
    """

    def __init__(
        self,
        task: ActiveTask,
        setup: TrainingSetup,
        options: StepOptions,
        optimizer: Optimizer,
    ):
        super().__init__(optimizer, options.scaler())
        self.task, self.setup, self.options = task, setup, options
        self.sums: dict[str, Tensor] | None = None
        self._hooks = ExitStack()

    @torch.enable_grad()
    def forward(self, batch: Batch) -> StepResult:
        task, setup, (x, y) = self.task, self.setup, batch
        weights = task.weights(deferred=self.sums is None)
        if self.sums is not None:
            self._watch(weights, self.sums)
        output = self.options.forward(partial(task, self.options.laid_out(x), weights))
        setup.record.extra_steps += 1
        loss = setup.objective.loss(setup.criterion, output, y, task.classes)
        return StepResult(y, output, loss)

    @torch.enable_grad()
    def backward(self, result: StepResult) -> None:
        with self._hooks:
            if result.loss.requires_grad:
                super().backward(result)

    def _watch(self, weights: dict[str, Tensor], sums: dict[str, Tensor]) -> None:
        for name in weights:
            if not weights[name].requires_grad:  # A layer in which nothing is trained.
                weights[name] = weights[name].detach().requires_grad_()
            if name not in sums:
                sums[name] = torch.zeros_like(weights[name])
            hook = weights[name].register_hook(partial(self._add, sums[name]))
            self._hooks.enter_context(hook)

    def _add(self, total: Tensor, gradient: Tensor) -> None:
        if self.scaler.is_enabled():  # A batch that overflowed adds nothing.
            unscaled = gradient / self.scaler.scale(gradient.new_ones(()))
            gradient = unscaled.where(unscaled.isfinite().all(), 0)
        total += gradient

    def means(self, count: int) -> dict[str, Tensor]:
        """Turn ``sums`` into means, and start anew. What is not finite becomes 0."""
        sums, self.sums = self.sums or {}, {}
        return {n: total.div_(count).nan_to_num_(0, 0, 0) for n, total in sums.items()}


@dataclass(frozen=True)
class TaskFitter:
    """Trains a task, or a copy of it, with the user's options for a step."""

    options: StepOptions

    def fit(
        self,
        task: ActiveTask,
        setup: TrainingSetup,
        optimizer: Optimizer,
        epochs: float,
        watch: Watcher | None = None,
        falling_from: list[float] | None = None,
    ) -> None:
        """Train ``task`` for ``epochs``, which may be a fraction.

        :param watch: Called after each epoch with its mean gradients.
        :param falling_from: Learning rates of the groups, which then fall linearly to
            zero. Without them the user's present rates hold throughout.
        """
        step = TaskStep(task, setup, self.options, optimizer)
        step.sums = {} if watch else None
        steps, rates = max(1, round(epochs * setup.steps)), setup.learning_rates
        passes = (self.options.grouped(setup.train()) for _ in range(steps))
        task.module.train()
        groups = itertools.islice(itertools.chain.from_iterable(passes), steps)
        for done, batches in enumerate(groups):
            left = 1 - done / steps if falling_from else 1
            pairs = zip(optimizer.param_groups, falling_from or rates, strict=True)
            for group, rate in pairs:
                group["lr"] = rate * left
            step(batches)
            if watch and (done + 1) % setup.steps == 0:
                optimizer.zero_grad()
                watch(step.means(setup.steps))
        optimizer.zero_grad()
        task.gates.zero_grad()

    def gradients(
        self, task: ActiveTask, setup: TrainingSetup, batches: Iterable[Batch]
    ) -> dict[str, Tensor]:
        """The mean gradient on every shared weight. No weight changes."""
        step, count = TaskStep(task, setup, self.options, setup.optimizer), 0
        step.sums = {}
        for batch in batches:
            step.backward(step.forward(batch))
            task.module.zero_grad()
            count += 1
        task.gates.zero_grad()
        return step.means(count)
