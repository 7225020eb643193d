"""Strategies and their plugins."""

from avalanche_isolation.training.plugins import (
    AdaptCLPlugin,
    GRAPAPlugin,
    GRAPAPlusPlugin,
    IsolationPlugin,
    LinearDecayPlugin,
    RoutedAdaptCLPlugin,
)
from avalanche_isolation.training.supervised.base import IsolatingStrategy
from avalanche_isolation.training.supervised.ours import GRAPAPlus, RoutedAdaptCL
from avalanche_isolation.training.supervised.papers import GRAPA, AdaptCL
from avalanche_isolation.training.supervised.peers import (
    H2,
    WSN,
    GrowBrain,
    IsolatedPackNet,
    PackNetStar,
)

__all__ = [
    "GRAPA",
    "H2",
    "WSN",
    "AdaptCL",
    "AdaptCLPlugin",
    "GRAPAPlugin",
    "GRAPAPlus",
    "GRAPAPlusPlugin",
    "GrowBrain",
    "IsolatedPackNet",
    "IsolatingStrategy",
    "IsolationPlugin",
    "LinearDecayPlugin",
    "PackNetStar",
    "RoutedAdaptCL",
    "RoutedAdaptCLPlugin",
]
