"""Plugins that make any supervised strategy over an ``IsolatedModel`` isolate tasks."""

from avalanche_isolation.training.plugins.isolation import IsolationPlugin
from avalanche_isolation.training.plugins.ours import (
    GRAPAPlusPlugin,
    RoutedAdaptCLPlugin,
)
from avalanche_isolation.training.plugins.papers import AdaptCLPlugin, GRAPAPlugin

__all__ = [
    "AdaptCLPlugin",
    "GRAPAPlugin",
    "GRAPAPlusPlugin",
    "IsolationPlugin",
    "RoutedAdaptCLPlugin",
]
