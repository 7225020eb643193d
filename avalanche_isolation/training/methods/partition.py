"""The simple control: tasks divide the network and reuse nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from typing_extensions import Unpack

from avalanche_isolation.reuse import ReuseNone
from avalanche_isolation.subnets import Gate, Layer, Trial
from avalanche_isolation.training.methods.packnet import IsolatedPackNet
from avalanche_isolation.training.signatures import StrategyOptions

_SMALL = 0.04  # Of the shared weights. Copies of a larger layer would spend the budget.


class _PrivateFirstLayer(Gate):
    def start(self, layers: Mapping[str, Layer]) -> None:
        first = next(iter(layers.values()))
        shared = sum(layer.values.numel() for layer in layers.values())
        if first.values.numel() <= _SMALL * shared:
            first.make_private()


class _NoReuse(ReuseNone, stored_name="_NoReuse"):
    def gate(self, trial: Trial) -> Gate:
        return _PrivateFirstLayer()


class Partition(IsolatedPackNet):
    """No reuse, a fixed pruning rate, and a whole first layer for each task.

    A method that reuses weights has to beat this to show that reuse helps. The first
    layer is the first that the network registers. Its copies count against the
    budget, so if it has over 4% of the shared weights it is pruned like the others.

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
