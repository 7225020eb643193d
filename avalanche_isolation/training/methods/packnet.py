"""PackNet (Mallya and Lazebnik, CVPR 2018) on this package's core."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from typing_extensions import Unpack

from avalanche_isolation.allocation import FixedRate
from avalanche_isolation.reuse import ReuseAll, ReusePolicy
from avalanche_isolation.training.isolation.plugin import IsolationPlugin
from avalanche_isolation.training.isolation.strategy import IsolatingStrategy
from avalanche_isolation.training.signatures import StrategyOptions


class IsolatedPackNet(IsolatingStrategy):
    """PackNet in which each task has its own norms, biases and head.

    A task reuses every frozen weight, and prunes a fixed share of the free ones. Pruned
    weights restart from their initial values. The original restarts them at 0, and
    freezes norms and biases after the first task.

    :param rate: The share of the free weights that is pruned, or one for each task.
    :param post_prune_epochs: How many of ``train_epochs`` follow pruning. The default
        is a third.
    """

    _reuse: ClassVar[type[ReusePolicy]] = ReuseAll

    def __init__(
        self,
        *,
        rate: float | Sequence[float] = 0.75,
        post_prune_epochs: int | None = None,
        **options: Unpack[StrategyOptions],
    ):
        def plugin() -> IsolationPlugin:
            return IsolationPlugin(
                reuse=self._reuse(),
                allocation=FixedRate(rate),
                post_prune_epochs=post_prune_epochs,
            )

        super().__init__(isolation=plugin, **options)
