"""Other isolation methods on the same core, as baselines.

Each takes the arguments of :class:`IsolatingStrategy`. A ``rate`` is the share that is
pruned, and ``post_prune_epochs`` is a third of ``train_epochs`` by default.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from avalanche_isolation.allocation import FixedRate, LinearDecay
from avalanche_isolation.allocation.base import FromZero
from avalanche_isolation.allocation.winning import WinningScores
from avalanche_isolation.reuse import ReuseAll, ReusePolicy
from avalanche_isolation.reuse.fisher_vote import FisherVote
from avalanche_isolation.reuse.hypernetwork import GeneratedGates
from avalanche_isolation.subnets.bank import Sharing
from avalanche_isolation.subnets.layers import Gate
from avalanche_isolation.subnets.trial import Trial
from avalanche_isolation.training.plugins import IsolationPlugin
from avalanche_isolation.training.supervised.base import IsolatingStrategy


class _AtFixedRate(IsolatingStrategy):
    _reuse: ClassVar[type[ReusePolicy]]

    def __init__(
        self,
        *,
        rate: float | Sequence[float] = 0.75,
        post_prune_epochs: int | None = None,
        **kwargs: Any,
    ):
        def plugin() -> IsolationPlugin:
            return IsolationPlugin(
                reuse=self._reuse(),
                allocation=FixedRate(rate),
                post_prune_epochs=post_prune_epochs,
            )

        super().__init__(_plugin=plugin, **kwargs)


class IsolatedPackNet(_AtFixedRate):
    """PackNet with private norms, biases and heads: reuse all, prune at ``rate``."""

    _reuse = ReuseAll


class H2(_AtFixedRate):
    """Helpful or Harmful: reuse by a Fisher vote, prune at ``rate``."""

    _reuse = FisherVote


class GrowBrain(_AtFixedRate):
    """Frozen weights under gates from a hypernetwork, and pruning at ``rate``."""

    _reuse = GeneratedGates


class WSN(IsolatingStrategy):
    """Winning subnetworks: each layer's top-scored weights, all but ``rate`` of it."""

    def __init__(self, *, rate: float = 0.5, **kwargs: Any):
        def plugin() -> IsolationPlugin:
            return IsolationPlugin(reuse=ReuseAll(), allocation=WinningScores(rate))

        super().__init__(_plugin=plugin, **kwargs)


class _EqualShares(LinearDecay):
    def gate(self, trial: Trial) -> Gate | None:
        return FromZero() if trial.subnetwork else None


class PackNetStar(IsolatingStrategy):
    """PackNet with equal shares, evaluated with all weights and no task label.

    :param expected_tasks: The number of shares.
    :param batch_statistics: As for :class:`AdaptCLPlugin`.
    :param shared_head: As for :class:`AdaptCLPlugin`.
    """

    def __init__(
        self,
        *,
        expected_tasks: int,
        batch_statistics: bool = False,
        shared_head: bool = True,
        post_prune_epochs: int | None = None,
        **kwargs: Any,
    ):
        def plugin() -> IsolationPlugin:
            made = IsolationPlugin(
                reuse=ReuseAll(),
                allocation=_EqualShares(expected_tasks),
                post_prune_epochs=post_prune_epochs,
            )
            made._sharing = Sharing(True, bool(shared_head), bool(batch_statistics))
            return made

        super().__init__(_plugin=plugin, **kwargs)
