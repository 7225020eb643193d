"""What a task in training takes from the loop that trains it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer

from avalanche_isolation.subnets.active.task import ActiveTask
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.objectives import Objective
from avalanche_isolation.subnets.records import TaskRecord

Batch = tuple[Inputs, Tensor]
#: Each call gives one pass over some samples.
Batches = Callable[[], Iterable[Batch]]
#: Is given an epoch's mean gradient on every shared weight.
Watcher = Callable[[dict[str, Tensor]], None]


class Fitter(Protocol):
    """Takes the steps of a trial as the user's loop would. The engine provides it."""

    def fit(
        self,
        task: ActiveTask,
        setup: TrainingSetup,
        optimizer: Optimizer,
        epochs: float,
        watch: Watcher | None = None,
    ) -> None: ...

    def gradients(
        self, task: ActiveTask, setup: TrainingSetup, batches: Iterable[Batch]
    ) -> dict[str, Tensor]: ...


@dataclass
class TrainingSetup:
    """The data, the loss and the optimizer of a task.

    :param train: One shuffled epoch, with the training transforms.
    :param plain: The same samples without augmentation.
    :param held_out: Training samples that the task does not train on at present.
    :param samples: The number of samples in the experience.
    :param steps: The number of optimizer steps in an epoch.
    :param groups: The names of the parameters in each of the optimizer's groups.
    :param learning_rates: Those of the groups in the latest step.
    :param divide: The allocation policy's method of that name.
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
    learning_rates: list[float]
    fitter: Fitter
    budget: float
    divide: Callable[[Any, float], Mapping[str, int]]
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
