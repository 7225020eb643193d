"""Winning Subnetworks (Kang et al., ICML 2022)."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from avalanche_isolation._errors import check_number, raise_any
from avalanche_isolation.allocation.base import AllocationPolicy
from avalanche_isolation.reuse import ReuseAll
from avalanche_isolation.subnets import Gate, Layer, Trial, largest, straight_through
from avalanche_isolation.training.isolation.plugin import IsolationPlugin
from avalanche_isolation.training.isolation.strategy import IsolatingStrategy
from avalanche_isolation.training.signatures import StrategyOptions


class _ScoreGate(Gate):
    lr_factor = 1.0

    def __init__(self, trial: Trial, scores: Mapping[str, Tensor], unused: float):
        super().__init__()
        self.unused = unused
        self.scores = {name: nn.Parameter(score) for name, score in scores.items()}
        self.registered = nn.ParameterList(self.scores.values())
        self.optimizer = trial.make_optimizer(self.scores.values())

    def _winners(self, name: str) -> Tensor:
        scores = self.scores[name]
        return largest(scores.abs(), math.ceil(scores.numel() * (1 - self.unused)))

    def forward(
        self, layer: Layer, reused: Tensor, keep: Tensor
    ) -> tuple[Tensor, Tensor]:
        winners = self._winners(layer.name).to(reused.dtype)
        mask = straight_through(winners, self.scores[layer.name].abs())
        return reused * mask, keep * mask

    def settle(self, layers: Mapping[str, Layer]) -> None:
        for name, layer in layers.items():
            winners = self._winners(name)
            layer.set_reuse(layer.reuse & winners)
            layer.set_keep(layer.keep & winners)


class WinningScores(AllocationPolicy, stored_name="WinningScores"):
    """Uses each layer's top-scored weights and trains those of them that are free.

    The scores are drawn once and go on learning from task to task.

    :param rate: The share of each layer that a task does not use.
    """

    retraining = 0.0
    needs_free_weights = False

    def __init__(self, rate: float = 0.5):
        raise_any(check_number("rate", rate, "[0, 1)"))
        self.rate = rate
        self._scores: dict[str, Tensor] = {}

    def gate(self, trial: Trial) -> Gate:
        scores = {}
        for name, layer in trial.layers.items():
            scores[name] = torch.empty_like(layer.values)
            if name in self._scores:
                scores[name].copy_(self._scores[name])
            else:  # As nn.Linear draws its weights.
                nn.init.kaiming_uniform_(scores[name], a=math.sqrt(5))
        self._scores = scores  # The gate trains these very tensors.
        return _ScoreGate(trial, scores, self.rate)

    def state_dict(self) -> dict[str, Any]:
        return dict(self._scores)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scores = dict(state)


class WSN(IsolatingStrategy):
    """Winning Subnetworks: a task learns a score for each weight, and uses the best.

    It may choose frozen weights as well as free ones, but trains only the free ones.
    The scores carry over from task to task, and use your optimizer's class. Masks are
    stored at one bit a weight, without the paper's Huffman coding.

    :param rate: The share of each layer that a task does not use.
    """

    def __init__(self, *, rate: float = 0.5, **options: Unpack[StrategyOptions]):
        def plugin() -> IsolationPlugin:
            return IsolationPlugin(reuse=ReuseAll(), allocation=WinningScores(rate))

        super().__init__(isolation=plugin, **options)
