"""Allocation policies: how many of the free weights a task keeps."""

from avalanche_isolation.allocation.a2c import A2CAgent
from avalanche_isolation.allocation.base import (
    AllocationPolicy,
    FixedRate,
    FrozenBase,
    LinearDecay,
    SparingSmallLayers,
)
from avalanche_isolation.allocation.environment import PruningEnv
from avalanche_isolation.allocation.gradual import GradualPruning
from avalanche_isolation.allocation.searches import A2CSearch, Bisection, RandomSearch

__all__ = [
    "A2CAgent",
    "A2CSearch",
    "AllocationPolicy",
    "Bisection",
    "FixedRate",
    "FrozenBase",
    "GradualPruning",
    "LinearDecay",
    "PruningEnv",
    "RandomSearch",
    "SparingSmallLayers",
]
