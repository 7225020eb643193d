"""Winning Subnetworks (Kang et al., ICML 2022)."""

from __future__ import annotations

from typing_extensions import Unpack

from avalanche_isolation.allocation.winning import WinningScores
from avalanche_isolation.reuse import ReuseAll
from avalanche_isolation.training.isolation.plugin import IsolationPlugin
from avalanche_isolation.training.isolation.strategy import IsolatingStrategy
from avalanche_isolation.training.signatures import StrategyOptions


class WSN(IsolatingStrategy):
    """Winning Subnetworks: a task learns a score for each weight, and uses the best.

    It may choose frozen weights as well as free ones, but trains only the free ones.

    :param rate: The share of each layer that a task does not use.
    """

    def __init__(self, *, rate: float = 0.5, **options: Unpack[StrategyOptions]):
        def plugin() -> IsolationPlugin:
            return IsolationPlugin(reuse=ReuseAll(), allocation=WinningScores(rate))

        super().__init__(isolation=plugin, **options)
