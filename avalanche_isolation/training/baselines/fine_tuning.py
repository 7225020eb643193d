"""Fine-tuning: every task trains all the weights."""

from __future__ import annotations

from torch import nn
from typing_extensions import Unpack

from avalanche_isolation._errors import refusal
from avalanche_isolation.training.baselines.base import Baseline, BaselineOptions
from avalanche_isolation.training.baselines.heads import TaskHeads


class FineTuningOptions(BaselineOptions, total=False):
    """The arguments of :class:`FineTuning`, for ``Unpack``."""

    shared_head: bool


class FineTuning(Baseline, stored_name="FineTuning"):
    """Avalanche's ``Naive`` with a head for each task label.

    :param shared_head: Keep the network's own single head, for streams without
        task labels. It must be wide enough for all their classes. A language model
        always keeps its vocabulary head.
    """

    def __init__(
        self, *, shared_head: bool = False, **options: Unpack[BaselineOptions]
    ):
        if not isinstance(shared_head, bool):
            reason = f"{shared_head!r} is not a truth value"
            raise refusal("shared_head", reason, "give true or false")
        self._shared_head = shared_head
        super().__init__(**options)

    def _model_for(self, network: nn.Module) -> nn.Module:
        if self._shared_head or self.objective.generates:
            return network
        return TaskHeads(network, self._head_paths, self.objective)
