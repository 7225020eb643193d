"""Thresholds that rise until a domain keeps only its share of each layer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from avalanche_isolation.allocation.thresholds import RowThresholds
from avalanche_isolation.subnets.active.gates import Step
from avalanche_isolation.subnets.active.layers import Layer
from avalanche_isolation.subnets.active.pruning import cubic, kth_largest, largest
from avalanche_isolation.subnets.active.trial import Trial

# GRAPAPlus's schedule: two parts of the training time, and the steps between two rises.
_RISES_FROM, _RISES_UNTIL, _INTERVAL = 0.125, 0.8, 8
_FIRST_DIVISOR = 3  # With it, 2 / (n + 2) of the weights are free after n domains.


def domain_share(trial: Trial) -> float:
    """The share of the free weights that this domain gets."""
    return 1 / (trial.subnetwork + _FIRST_DIVISOR)


def free_counts(layers: Mapping[str, Layer]) -> dict[str, int]:
    """The number of free weights in each layer that has any."""
    return {name: int(a.free.sum()) for name, a in layers.items() if a.free.any()}


class ScheduledThresholds(RowThresholds):
    """Raises all thresholds of a layer alike, just as far as a schedule needs.

    That is what the sparsity loss does, at a pace that depends on the optimizer and the
    number of steps. The task's gradient still decides which rows give way. Pruned
    weights get their gradient too, and may return.

    :param targets: How many free weights each layer keeps in the end.
    """

    lr_factor = 0.1  # At the full rate, a threshold outruns the weights of its row.
    stored_attributes: ClassVar = {"steps": "steps"}

    def __init__(self, trial: Trial, targets: Mapping[str, int]):
        super().__init__(trial)
        self.targets, self.pruned, self.steps = targets, list(targets), 0
        self.free = free_counts(trial.layers)

    def start(self, layers: Mapping[str, Layer]) -> None:
        super().start(layers)
        for name in self.pruned:
            layers[name].feedback = True

    def step(self, layers: Mapping[str, Layer], step: Step) -> None:
        super().step(layers, step)
        if self.steps % _INTERVAL == 0:
            risen = max(step.progress - _RISES_FROM, 0) / (_RISES_UNTIL - _RISES_FROM)
            for name, target in self.targets.items():
                count = max(round(cubic(self.free[name], target, risen)), 1)
                rise = kth_largest(self.margin(layers[name]), count, layers[name].keep)
                self.thresholds[name].add_(rise)
        self.steps += 1

    def settle(self, layers: Mapping[str, Layer]) -> None:
        for name, target in self.targets.items():
            layer = layers[name]
            layer.set_keep(largest(self.margin(layer), target, layer.keep))
            layer.feedback = False


class SmallAdditions(ScheduledThresholds):
    """An equal share of every layer, and a loss on what a later domain adds to it.

    Earlier domains see those weights too, so the smaller they are, the less is lost. A
    layer's term is their sum of squares, over that of its frozen weights.
    """

    def __init__(self, trial: Trial):
        share, free = domain_share(trial), free_counts(trial.layers)
        super().__init__(trial, {n: max(round(share * free[n]), 1) for n in free})
        # A sum below 1 would make the loss too steep for SGD.
        self.frozen_squares = [
            (layer, layer.reused.square().sum().clamp(min=1))
            for name, layer in trial.layers.items()
            if name in free and layer.reuses
        ]

    def penalty(self) -> Tensor | None:
        terms = [
            (layer.parameter * layer.gate).square().sum() / frozen
            for layer, frozen in self.frozen_squares
        ]
        return torch.stack(terms).sum() if terms else None
