"""All the plugins, under the name by which Avalanche's users look for them."""

from avalanche_isolation.training.adaptcl import AdaptCLPlugin
from avalanche_isolation.training.grapa import GRAPAPlugin
from avalanche_isolation.training.grapa_plus import GRAPAPlusPlugin
from avalanche_isolation.training.isolation.plugin import IsolationPlugin
from avalanche_isolation.training.norms import NormCalibrationPlugin
from avalanche_isolation.training.routed_adaptcl import RoutedAdaptCLPlugin
from avalanche_isolation.training.schedule import LinearDecayPlugin

__all__ = [
    "AdaptCLPlugin",
    "GRAPAPlugin",
    "GRAPAPlusPlugin",
    "IsolationPlugin",
    "LinearDecayPlugin",
    "NormCalibrationPlugin",
    "RoutedAdaptCLPlugin",
]
