"""Fine-tuning: every task trains all the weights."""

from __future__ import annotations

from torch import nn
from typing_extensions import Required, Unpack

from avalanche_isolation._errors import refusal
from avalanche_isolation.subnets.head_search import HeadPaths
from avalanche_isolation.training.baselines.base import Baseline, BaselineOptions
from avalanche_isolation.training.baselines.heads import TaskHeads


class FineTuningOptions(BaselineOptions, total=False):
    """The arguments of :class:`FineTuning`, for ``Unpack``."""

    model: Required[nn.Module]
    shared_head: bool
    head: HeadPaths


class FineTuning(Baseline, stored_name="FineTuning"):
    """Avalanche's ``Naive`` with a head for each task label.

    :param shared_head: Keep the network's own single head, for streams without
        task labels. It must be wide enough for all their classes.
    :param head: The path of the output layer, if it is not found by itself.
    """

    def __init__(
        self,
        *,
        model: nn.Module,
        shared_head: bool = False,
        head: HeadPaths = None,
        **options: Unpack[BaselineOptions],
    ):
        if not isinstance(shared_head, bool):
            reason = f"{shared_head!r} is not a truth value"
            raise refusal("shared_head", reason, "give true or false")
        if not shared_head:
            model = TaskHeads(model, head, options.get("objective") or "classification")
        super().__init__(model=model, **options)
