"""AdaptCL, as its paper describes it and as its authors released it."""

from __future__ import annotations

from typing import Literal

from avalanche_isolation._errors import refusal
from avalanche_isolation.allocation.rising_thresholds import RisingThresholds
from avalanche_isolation.allocation.thresholds import Thresholds
from avalanche_isolation.reuse import ReuseAll
from avalanche_isolation.subnets.store.sharing import OneView
from avalanche_isolation.training.isolation.plugin import IsolationPlugin
from avalanche_isolation.training.isolation.strategy import IsolatingStrategy

_VARIANTS = {"paper": Thresholds, "released": RisingThresholds}


class AdaptCLPlugin(IsolationPlugin):
    """:class:`AdaptCL` as a plugin, with the same options."""

    def __init__(
        self,
        *,
        variant: Literal["paper", "released"] = "paper",
        alpha: float | Literal["auto"] = "auto",
        batch_statistics: bool = False,
        shared_head: bool = True,
    ):
        if not isinstance(variant, str) or variant not in _VARIANTS:
            remedy = 'give "paper" or "released"'
            raise refusal("variant", f"{variant!r} is not known", remedy)
        allocation = _VARIANTS[variant](alpha)
        allocation.sharing = OneView(
            shared_head=bool(shared_head), batch_statistics=bool(batch_statistics)
        )
        super().__init__(reuse=ReuseAll(), allocation=allocation)


class AdaptCL(IsolatingStrategy, plugin=AdaptCLPlugin):
    r"""Trainable pruning thresholds, with one view of all weights for every domain.

    It needs no task label, and it forgets: frozen weights stay exact, but later ones
    add to every output. :class:`RoutedAdaptCL` does not.

    :param variant: ``"paper"`` trains a threshold for each output row, as the paper's
        text says. ``"released"`` raises one for each layer at a fixed pace, as the
        authors' code does.
    :param alpha: The weight of the sparsity loss :math:`\sum e^{-t}`. ``"auto"`` is
        10 divided by the experience's samples times its epochs under SGD, and six
        times that under any other optimizer.
    :param batch_statistics: Normalise each batch by its own statistics in evaluation
        too, as the authors' code does. A prediction then depends on its batch.
    :param shared_head: One head, pruned and frozen like any layer, as in the paper.
        ``False`` gives each task its own, for streams with task labels.
    """
