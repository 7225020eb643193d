"""Fine-tuning: every task trains all the weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer
from typing_extensions import Required, Unpack

from avalanche_isolation._errors import refusal
from avalanche_isolation.subnets.head_search import HeadPaths
from avalanche_isolation.subnets.objectives import Objective
from avalanche_isolation.training.baselines.base import Baseline
from avalanche_isolation.training.baselines.heads import TaskHeads
from avalanche_isolation.training.isolation.signatures import LoopOptions


class FineTuningOptions(LoopOptions, total=False):
    """The arguments of :class:`FineTuning`, but for ``plugins``."""

    model: Required[nn.Module]
    optimizer: Required[Optimizer]
    shared_head: bool
    head: HeadPaths
    objective: str | Objective | None
    train_epochs: int


class FineTuning(Baseline):
    """Avalanche's ``Naive`` with a head for each task label.

    :param shared_head: Keep the network's own single head, for streams without
        task labels. It must be wide enough for all their classes.
    :param head: The path of the output layer, if it is not found by itself.
    """

    def __init__(
        self,
        *,
        model: nn.Module,
        optimizer: Optimizer,
        shared_head: bool = False,
        head: HeadPaths = None,
        objective: str | Objective | None = None,
        train_epochs: int = 9,
        plugins: Sequence[Any] | None = None,
        **options: Unpack[LoopOptions],
    ):
        if not isinstance(shared_head, bool):
            reason = f"{shared_head!r} is not a truth value"
            raise refusal("shared_head", reason, "give true or false")
        if not shared_head:
            model = TaskHeads(model, head, objective or "classification")
        super().__init__(
            model=model,
            optimizer=optimizer,
            objective=objective,
            train_epochs=train_epochs,
            plugins=plugins,
            **options,
        )
