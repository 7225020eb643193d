"""Sparing the small layers, which one rate for all layers would starve."""

from __future__ import annotations

from collections.abc import Mapping

from avalanche_isolation.subnets.active.layers import Layer
from avalanche_isolation.subnets.active.trial import Trial

_MOST_PRIVATE = 0.04  # Of the shared weights, for all tiny layers together.


def spread(free: Mapping[str, int], total: float, most: float) -> dict[str, int]:
    """Divide ``total`` among layers as the roots of their free weights.

    A small layer so stays denser than a large one, but gives up no more than the share
    ``most`` of what it has free.
    """
    counts, left = {}, dict(free)
    for name in sorted(free, key=free.__getitem__):
        roots = sum(count**0.5 for count in left.values())
        fair = total * left.pop(name) ** 0.5 / (roots or 1)
        counts[name] = int(min(fair, max(free[name] * most, min(free[name], 1))))
        total -= counts[name]
    return counts


class PrivateLayers:
    """The smallest layers, which a task keeps whole.

    A task that finds one free owns it. Later tasks train a private copy, which starts
    from the previous task's and counts against the budget.

    :param allowance: About how many weights the task will keep; these take up to half.
    :ivar size: The number of weights in them.
    """

    def __init__(self, trial: Trial, allowance: float):
        sizes = {name: layer.values.numel() for name, layer in trial.layers.items()}
        most = min(_MOST_PRIVATE * sum(sizes.values()), allowance / 2)
        self.names: list[str] = []
        self.size = 0
        for name in sorted(sizes, key=sizes.__getitem__):
            if self.size + sizes[name] <= most:
                self.names.append(name)
                self.size += sizes[name]
        previous = trial.previous_weights() if self.names else {}
        self._starts = {name: w for name, w in previous.items() if name in self.names}

    def start(self, layers: Mapping[str, Layer], always: bool = False) -> None:
        """Make private those that other tasks have a part in, or all of them."""
        for name in self.names:
            layer = layers[name]
            if always or not layer.free.all():
                layer.make_private()
                start = self._starts.get(name, layer.parameter)
                layer.parameter.copy_(start.where(start != 0, layer.parameter))

    def others(self, layers: Mapping[str, Layer]) -> dict[str, Layer]:
        """The layers that are pruned."""
        return {name: layer for name, layer in layers.items() if name not in self.names}
