"""PackNet*, the baseline of AdaptCL's paper."""

from __future__ import annotations

from typing_extensions import Unpack

from avalanche_isolation.allocation import AllocationPolicy, LinearDecay
from avalanche_isolation.allocation.base import FromZero
from avalanche_isolation.reuse import ReuseAll
from avalanche_isolation.subnets import Gate, Trial
from avalanche_isolation.subnets.store.sharing import OneView
from avalanche_isolation.training.isolation.plugin import IsolationPlugin
from avalanche_isolation.training.isolation.strategy import IsolatingStrategy
from avalanche_isolation.training.signatures import StrategyOptions


class _EqualShares(LinearDecay, stored_name="_EqualShares"):
    # All tasks answer with one view, so none can have a layer of its own.
    prepare, divide = AllocationPolicy.prepare, AllocationPolicy.divide

    def gate(self, trial: Trial) -> Gate | None:
        return FromZero() if trial.subnetwork else None


class PackNetStar(IsolatingStrategy):
    """PackNet with equal shares, evaluated with all weights and no task label.

    Every task has the first one's norms and biases. Pruned weights restart at 0, as in
    :class:`AdaptCL`.

    :param expected_tasks: The number of shares.
    :param batch_statistics: As for :class:`AdaptCL`.
    :param shared_head: As for :class:`AdaptCL`.
    :param post_prune_epochs: How many of ``train_epochs`` follow pruning. The default
        is a third.
    """

    def __init__(
        self,
        *,
        expected_tasks: int,
        batch_statistics: bool = False,
        shared_head: bool = True,
        post_prune_epochs: int | None = None,
        **options: Unpack[StrategyOptions],
    ):
        def plugin() -> IsolationPlugin:
            shares = _EqualShares(expected_tasks)
            shares.sharing = OneView(
                shared_head=bool(shared_head), batch_statistics=bool(batch_statistics)
            )
            return IsolationPlugin(
                reuse=ReuseAll(), allocation=shares, post_prune_epochs=post_prune_epochs
            )

        super().__init__(isolation=plugin, **options)
