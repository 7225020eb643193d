"""SupSup (Wortsman et al., NeurIPS 2020): a supermask over fixed random weights."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from avalanche_isolation import IsolationError
from avalanche_isolation.allocation import FrozenBase
from avalanche_isolation.reuse import ReuseAll
from avalanche_isolation.routing import ClassStatistics
from avalanche_isolation.subnets import (
    Gate,
    Mask,
    TaskWeights,
    Trial,
    largest,
    straight_through,
)
from avalanche_isolation.training.isolation.plugin import IsolationPlugin
from avalanche_isolation.training.isolation.strategy import IsolatingStrategy
from avalanche_isolation.training.signatures import StrategyOptions


@dataclass(frozen=True)
class _Supermask(Mask, kind="supermask"):
    """A mask over the weights' signs, at the constant size that keeps the variance."""

    def compose(self, shared: Tensor) -> Tensor:
        kept = self.bits.detach().count_nonzero() / len(shared)  # For each output.
        return shared.sign() * self.bits * (2 / kept).sqrt().to(shared.dtype)


class _TopScores(Gate):
    lr_factor = 1.0
    stored_attributes: ClassVar = {}

    def __init__(self, trial: Trial, rate: float):
        super().__init__()
        self.rate, self.names = rate, list(trial.layers)
        self.scores = nn.ParameterList(
            nn.init.kaiming_uniform_(torch.empty_like(layer.values), a=math.sqrt(5))
            for layer in trial.layers.values()
        )
        self.optimizer = trial.make_optimizer(self.scores)

    def task_weights(self) -> Mapping[str, TaskWeights]:
        masks = {}
        for name, scores in zip(self.names, map(torch.abs, self.scores), strict=True):
            top = largest(scores, math.ceil(scores.numel() * (1 - self.rate)))
            masks[name] = _Supermask(straight_through(top.to(scores), scores))
        return masks


class _Supermasks(ReuseAll, stored_name="_Supermasks"):
    def __init__(self, rate: float):
        if not 0 <= rate < 1:
            reason = f"{rate!r} is out of range"
            raise IsolationError.of("rate", reason, "give one in [0, 1)")
        self.rate = rate

    def gate(self, trial: Trial) -> Gate | None:
        return _TopScores(trial, self.rate)


class SupSup(IsolatingStrategy):
    """Each task learns a mask over the signs of the network's random initial weights.

    A task stores one bit a weight, and its own head, norms and biases. Without a task
    label this package's router chooses, in place of the paper's superposition.

    :param rate: The share of each layer that a task does not use.
    """

    def __init__(self, *, rate: float = 0.5, **options: Unpack[StrategyOptions]):
        plugin = IsolationPlugin(reuse=_Supermasks(rate), allocation=FrozenBase())
        if options.get("router", True) is True:  # Random weights make poor features.
            options["router"] = ClassStatistics("inputs")
        super().__init__(isolation=plugin, **options)
