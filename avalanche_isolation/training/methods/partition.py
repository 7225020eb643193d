"""The simple control: tasks divide the network and reuse nothing."""

from __future__ import annotations

from collections.abc import Sequence

from typing_extensions import Unpack

from avalanche_isolation.reuse import ReuseNone
from avalanche_isolation.training.methods.packnet import IsolatedPackNet
from avalanche_isolation.training.signatures import StrategyOptions


class _NoReuse(ReuseNone, stored_name="_NoReuse"):
    """Saved runs of :class:`Partition` know its policy by this name."""


class Partition(IsolatedPackNet):
    """PackNet without reuse, which a method must beat to show that reuse helps.

    :param rate: The share of the free weights that is pruned, or one for each task.
    :param post_prune_epochs: How many of ``train_epochs`` follow pruning. The default
        is a third.
    """

    _reuse = _NoReuse

    def __init__(
        self,
        *,
        rate: float | Sequence[float] = 0.7,
        post_prune_epochs: int | None = None,
        **options: Unpack[StrategyOptions],
    ):
        super().__init__(rate=rate, post_prune_epochs=post_prune_epochs, **options)
