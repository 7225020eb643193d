"""RoutedAdaptCL's allocation: thresholds that leave room for later domains."""

from __future__ import annotations

import math
from collections.abc import Mapping

from torch import Tensor

from avalanche_isolation.allocation.thresholds import ThresholdGate, Thresholds
from avalanche_isolation.allocation.tiny import TinyLayers
from avalanche_isolation.subnets.layers import Gate, Layer, Step
from avalanche_isolation.subnets.pruning import cubic, largest
from avalanche_isolation.subnets.trial import Trial

_INTERVAL = 4  # Steps between two corrections of alpha.
_REACHED_AT = 0.7  # The part of the time after which the goal is the domain's share.
_PROPORTIONAL, _INTEGRAL, _MOST_INTEGRAL = 6.0, 60.0, 8.0  # On the log of alpha.
_SLACK = 1.1


class _SteeredGate(ThresholdGate):
    """Thresholds on all but the tiny layers, under an alpha that can steer itself."""

    def __init__(self, trial: Trial, alpha: float, steers: bool):
        super().__init__(trial, alpha)
        self.first_alpha, self.steers = alpha, steers
        # Domain i takes 1 / (i + 3) of the room, so 2 / (n + 2) is left after n.
        self.share = 1 / (trial.subnetwork + 3)
        self.tiny = TinyLayers(trial, self.share * trial.room)
        self.free = sum(
            int(a.keep.sum()) for a in self.tiny.others(trial.layers).values()
        )
        self.steps, self.progress, self.integral = 0, 0.0, 0.0

    def start(self, layers: Mapping[str, Layer]) -> None:
        self.tiny.start(layers)

    def forward(
        self, layer: Layer, reused: Tensor, keep: Tensor
    ) -> tuple[Tensor, Tensor]:
        whole = layer.name in self.tiny.names
        return (reused, keep) if whole else super().forward(layer, reused, keep)

    def step(self, layers: Mapping[str, Layer], step: Step) -> None:
        super().step(layers, step)
        self.steps += 1
        if self.steers and self.free and self.steps % _INTERVAL == 0:
            pruned = self.tiny.others(layers).values()
            kept = float(sum((self.mask(a) * a.gate).float().sum() for a in pruned))
            goal = self.free * cubic(1, self.share, step.progress / _REACHED_AT)
            excess = min(max(math.log(max(kept, 1) / goal), -1), 1)
            self.integral += _INTEGRAL * excess * (step.progress - self.progress)
            self.integral = min(max(self.integral, -_MOST_INTEGRAL), _MOST_INTEGRAL)
            self.progress = step.progress
            self.alpha = self.first_alpha * math.exp(
                self.integral + _PROPORTIONAL * excess
            )

    def settle(self, layers: Mapping[str, Layer]) -> None:
        pruned = self.tiny.others(layers)
        super().settle(pruned)
        kept = {name: int(layer.keep.sum()) for name, layer in pruned.items()}
        allowed = _SLACK * self.share * self.free / max(sum(kept.values()), 1)
        if (
            self.steers and allowed < 1
        ):  # Too few steps for the thresholds to get there.
            for name, layer in pruned.items():
                count = math.ceil(kept[name] * allowed)
                layer.set_keep(largest(layer.parameter.abs(), count, layer.keep))


class SteeredThresholds(Thresholds):
    """Thresholds whose ``alpha="auto"`` is steered so that each domain leaves room.

    A fixed alpha prunes very differently under SGD and Adam. Here it starts at
    AdaptCL's value and follows the gap between the kept weights and a goal that falls
    to the domain's share. Free weights start from their initial values.
    """

    retraining = 1 / 9
    needs_free_weights = False

    def gate(self, trial: Trial) -> Gate:
        return _SteeredGate(trial, self._alpha(trial), self.alpha == "auto")
