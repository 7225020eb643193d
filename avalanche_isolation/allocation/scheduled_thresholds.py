"""RoutedAdaptCL's allocation: thresholds that leave room for later domains."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from avalanche_isolation.allocation.private_layers import PrivateLayers
from avalanche_isolation.allocation.thresholds import ThresholdGate, Thresholds
from avalanche_isolation.subnets.active.gates import Gate, Step
from avalanche_isolation.subnets.active.layers import Layer
from avalanche_isolation.subnets.active.pruning import cubic, kth_largest
from avalanche_isolation.subnets.active.trial import Trial

_INTERVAL = 8  # Steps between two pushes.
_REACHED_AT = 0.7  # The part of the time after which the goal is the domain's share.
# Domain i takes 1 / (i + 3) of the room, so 2 / (n + 2) is left after n.
_FIRST_DIVISOR = 3


class _ScheduledGate(ThresholdGate):
    """Thresholds on all but the tiny layers, pushed by a loss or towards a goal."""

    stored_attributes: ClassVar = {"scales": "scales", "steps": "steps"}

    def __init__(self, trial: Trial, alpha: float | None):
        super().__init__(trial, alpha or 0.0)
        self.has_goal = alpha is None
        self.share = 1 / (trial.subnetwork + _FIRST_DIVISOR)
        self.tiny = PrivateLayers(trial, self.share * trial.room)
        self.scales = {
            name: float(layer.parameter.detach()[layer.free].abs().mean()) or 1.0
            for name, layer in self.tiny.others(trial.layers).items()
            if layer.free.any()
        }
        self.free = sum(int(trial.layers[name].free.sum()) for name in self.scales)
        self.steps = 0

    def start(self, layers: Mapping[str, Layer]) -> None:
        self.tiny.start(layers)

    def forward(
        self, layer: Layer, reused: Tensor, keep: Tensor
    ) -> tuple[Tensor, Tensor]:
        pruned = layer.name in self.scales
        return super().forward(layer, reused, keep) if pruned else (reused, keep)

    def _push(self, layers: Mapping[str, Layer], progress: float) -> None:
        """Move all thresholds alike, each at its layer's scale, to meet the goal."""
        if not (self.has_goal and self.scales):
            return
        margins = [
            ((layers[name].parameter.abs() - self.thresholds[name]) / scale).flatten()
            for name, scale in self.scales.items()
        ]
        free = torch.cat([layers[name].keep.flatten() for name in self.scales])
        goal = max(round(self.free * cubic(1, self.share, progress)), 1)
        shift = kth_largest(torch.cat(margins), goal, free)
        for name, scale in self.scales.items():
            self.thresholds[name].add_(shift * scale)

    def step(self, layers: Mapping[str, Layer], step: Step) -> None:
        super().step(layers, step)
        if self.steps % _INTERVAL == 0:
            self._push(layers, step.progress / _REACHED_AT)
        self.steps += 1

    def settle(self, layers: Mapping[str, Layer]) -> None:
        self._push(layers, 1)
        super().settle({name: layers[name] for name in self.scales})


class ScheduledThresholds(Thresholds, stored_name="ScheduledThresholds"):
    """Thresholds whose ``alpha="auto"`` leaves room under any optimizer.

    The sparsity loss pushes all thresholds up alike, and how far depends on the
    optimizer and the number of steps. ``"auto"`` applies that push directly, just as
    far as meets a goal that falls to the domain's share. The task's gradient still
    decides which rows and layers give way. Free weights keep their initial values.
    """

    online = True
    retraining = 1 / 9
    needs_free_weights = False

    def gate(self, trial: Trial) -> Gate:
        return _ScheduledGate(trial, None if self.alpha == "auto" else self.alpha)
