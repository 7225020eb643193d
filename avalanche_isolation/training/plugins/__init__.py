"""Plugins that isolate tasks in any supervised strategy, and a schedule for them."""

from avalanche_isolation.training.plugins.isolation import IsolationPlugin
from avalanche_isolation.training.plugins.ours import (
    GRAPAPlusPlugin,
    RoutedAdaptCLPlugin,
)
from avalanche_isolation.training.plugins.papers import AdaptCLPlugin, GRAPAPlugin
from avalanche_isolation.training.plugins.schedule import LinearDecayPlugin

__all__ = [
    "AdaptCLPlugin",
    "GRAPAPlugin",
    "GRAPAPlusPlugin",
    "IsolationPlugin",
    "LinearDecayPlugin",
    "RoutedAdaptCLPlugin",
]
