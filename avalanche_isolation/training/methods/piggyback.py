"""Piggyback (Mallya, Davis and Lazebnik, ECCV 2018): masks over pretrained weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import nn
from typing_extensions import Unpack

from avalanche_isolation import IsolationError
from avalanche_isolation.allocation import FrozenBase
from avalanche_isolation.reuse import ReuseAll
from avalanche_isolation.subnets import Gate, Mask, TaskWeights, Trial, straight_through
from avalanche_isolation.training.isolation.plugin import IsolationPlugin
from avalanche_isolation.training.isolation.strategy import IsolatingStrategy
from avalanche_isolation.training.signatures import StrategyOptions

_START, _THRESHOLD = 1e-2, 5e-3  # As in the paper.


class _Thresholded(Gate):
    stored_attributes: ClassVar = {"lr_factor": "lr_factor"}

    def __init__(self, trial: Trial, mask_lr: float):
        super().__init__()
        self.names = list(trial.layers)
        self.scores = nn.ParameterList(
            torch.full_like(layer.values, _START) for layer in trial.layers.values()
        )
        self.optimizer = torch.optim.Adam(self.scores, mask_lr, eps=1e-12)
        self.lr_factor = mask_lr / (trial.lr or 1)  # It follows the user's schedule.

    def task_weights(self) -> Mapping[str, TaskWeights]:
        return {
            name: Mask(straight_through((scores > _THRESHOLD).to(scores), scores))
            for name, scores in zip(self.names, self.scores, strict=True)
        }


class _LearnedMasks(ReuseAll, stored_name="_LearnedMasks"):
    def __init__(self, mask_lr: float):
        if not mask_lr > 0:
            reason = f"{mask_lr!r} is not positive"
            raise IsolationError.of("mask_lr", reason, "give 1e-4")
        self.mask_lr = mask_lr

    def gate(self, trial: Trial) -> Gate | None:
        return _Thresholded(trial, self.mask_lr)


class Piggyback(IsolatingStrategy):
    """Each task learns which of the network's weights it sees; they never change.

    Every weight has a real score and is visible while that is above a threshold. The
    gradient passes straight through to the scores. A task stores one bit a weight, and
    its own head, norms and biases.

    :param mask_lr: The learning rate of the scores' own Adam.
    """

    def __init__(self, *, mask_lr: float = 1e-4, **options: Unpack[StrategyOptions]):
        plugin = IsolationPlugin(reuse=_LearnedMasks(mask_lr), allocation=FrozenBase())
        super().__init__(isolation=plugin, **options)
