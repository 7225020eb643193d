"""Training a task outside the strategy's loop, as votes and searches do."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from avalanche_isolation.subnets.active.stepping import Stepping
from avalanche_isolation.subnets.active.task import ActiveTask
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.objectives import Objective
from avalanche_isolation.subnets.records import TaskRecord

Batches = Callable[[], Iterable[tuple[Inputs, Tensor]]]


@dataclass
class TrainingSetup:
    """What a trial takes from the user's set-up.

    :param train: One shuffled epoch, with the training transforms.
    :param plain: The same samples without augmentation.
    :param held_out: Training samples that the task does not train on at present.
    :param samples: The number of samples in the experience.
    :param steps: The number of optimizer steps in an epoch.
    :param groups: The names of the parameters in each of the optimizer's groups.
    :param rates: The groups' learning rates in the latest step.
    :param streaming: The task has no known length, and only its newest samples are at
        hand. ``samples`` and ``steps`` are then nominal.
    """

    train: Batches
    plain: Batches
    held_out: Batches | None
    samples: int
    steps: int
    epochs: int
    objective: Objective
    criterion: Any
    optimizer: Optimizer
    groups: list[list[str]]
    rates: list[float]
    stepping: Stepping
    budget: float
    record: TaskRecord
    streaming: bool = False

    def optimizer_for(self, task: ActiveTask) -> Optimizer:
        """A new optimizer with the user's groups, over the parameters of ``task``."""
        parameters = dict(task.module.named_parameters())
        groups = [[parameters[name] for name in names] for names in self.groups]
        return optimizer_like(self.optimizer, groups)


def optimizer_like(
    optimizer: Optimizer, parameters: Iterable[list[Any]], **changes: Any
) -> Optimizer:
    """A new optimizer with the class and the groups' options of ``optimizer``."""
    groups = [
        {k: changes.get(k, v) for k, v in group.items() if k != "param_names"}
        | {"params": own}
        for group, own in zip(optimizer.param_groups, parameters, strict=False)
    ]
    known = inspect.signature(type(optimizer).__init__).parameters
    defaults = {k: v for k, v in optimizer.defaults.items() if k in known}
    return type(optimizer)(groups, **defaults)


def fit(
    task: ActiveTask,
    setup: TrainingSetup,
    optimizer: Optimizer,
    epochs: float,
    *,
    rates: list[float] | None = None,
    watch: Callable[[dict[str, Tensor]], None] | None = None,
) -> None:
    """Train ``task`` for ``epochs``, which may be a fraction.

    :param rates: Learning rates of the groups, which then fall linearly to zero.
        Without them the user's present rates hold throughout.
    :param watch: Called after each epoch with its mean gradients.
    """
    steps = max(1, round(epochs * setup.steps))
    passes = (setup.stepping.grouped(setup.train()) for _ in range(steps))
    scaler, sums = setup.stepping.scaler(), {}  # type: ignore[var-annotated]
    task.module.train()
    groups = itertools.islice(itertools.chain.from_iterable(passes), steps)
    for step, batches in enumerate(groups):
        for group, rate in zip(
            optimizer.param_groups, rates or setup.rates, strict=True
        ):
            group["lr"] = rate * (1 - step / steps) if rates else rate
        optimizer.zero_grad()
        for batch, share in batches:
            backward(task, setup, batch, scaler, sums if watch else None, share)
        scaler.step(optimizer)
        scaler.update()
        if watch and (step + 1) % setup.steps == 0:
            optimizer.zero_grad()
            watch(means(sums, setup.steps))
            sums = {}
    optimizer.zero_grad()
    task.gates.zero_grad()


@torch.enable_grad()
def backward(
    task: ActiveTask,
    setup: TrainingSetup,
    batch: tuple[Inputs, Tensor],
    scaler: torch.amp.GradScaler,
    sums: dict[str, Tensor] | None,
    share: float = 1.0,
) -> None:
    """Backpropagate one batch, adding the shared weights' gradients to ``sums``."""
    weights, x, y = task.weights(), setup.stepping.laid_out(batch[0]), batch[1]
    with ExitStack() as hooks:
        for name in weights if sums is not None else ():
            assert sums is not None
            if not weights[name].requires_grad:  # A layer in which nothing is trained.
                weights[name] = weights[name].detach().requires_grad_()
            if name not in sums:
                sums[name] = torch.zeros_like(weights[name])
            add = partial(_add, sums[name], scaler)
            hooks.enter_context(weights[name].register_hook(add))
        output = setup.stepping.forward(partial(task, x, weights))
        del weights  # The backward pass can then free each one as it goes.
        loss = setup.objective.loss(setup.criterion, output, y, task.classes) * share
        if loss.requires_grad:
            scaler.scale(loss).backward()
    setup.record.extra_steps += 1


def _add(total: Tensor, scaler: torch.amp.GradScaler, gradient: Tensor) -> None:
    if scaler.is_enabled():  # A batch that overflowed adds nothing.
        unscaled = gradient / scaler.scale(gradient.new_ones(()))
        gradient = unscaled.where(unscaled.isfinite().all(), 0)
    total += gradient


def means(sums: Mapping[str, Tensor], count: int) -> dict[str, Tensor]:
    """Divide sums of gradients in place. What is not finite becomes 0."""
    return {
        name: total.div_(count).nan_to_num_(0, 0, 0) for name, total in sums.items()
    }
