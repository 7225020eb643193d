"""Strategies and their plugins: one file for each method."""

from avalanche_isolation.training.isolation.plugin import IsolationPlugin
from avalanche_isolation.training.isolation.strategy import IsolatingStrategy
from avalanche_isolation.training.methods.adaptcl import AdaptCL, AdaptCLPlugin
from avalanche_isolation.training.methods.graft import Graft, GraftPlugin
from avalanche_isolation.training.methods.grapa import GRAPA, GRAPAPlugin
from avalanche_isolation.training.methods.grapa_plus import GRAPAPlus, GRAPAPlusPlugin
from avalanche_isolation.training.methods.growbrain import GrowBrain
from avalanche_isolation.training.methods.h2 import H2
from avalanche_isolation.training.methods.lora import LoRA
from avalanche_isolation.training.methods.packnet import IsolatedPackNet
from avalanche_isolation.training.methods.packnet_star import PackNetStar
from avalanche_isolation.training.methods.partition import Partition
from avalanche_isolation.training.methods.piggyback import Piggyback
from avalanche_isolation.training.methods.routed_adaptcl import (
    RoutedAdaptCL,
    RoutedAdaptCLPlugin,
)
from avalanche_isolation.training.methods.supsup import SupSup
from avalanche_isolation.training.methods.wsn import WSN
from avalanche_isolation.training.norms import NormCalibrationPlugin
from avalanche_isolation.training.promises import check_strategy
from avalanche_isolation.training.schedule import LinearDecayPlugin
from avalanche_isolation.training.signatures import StrategyOptions

__all__ = [
    "GRAPA",
    "H2",
    "WSN",
    "AdaptCL",
    "AdaptCLPlugin",
    "GRAPAPlugin",
    "GRAPAPlus",
    "GRAPAPlusPlugin",
    "Graft",
    "GraftPlugin",
    "GrowBrain",
    "IsolatedPackNet",
    "IsolatingStrategy",
    "IsolationPlugin",
    "LinearDecayPlugin",
    "LoRA",
    "NormCalibrationPlugin",
    "PackNetStar",
    "Partition",
    "Piggyback",
    "RoutedAdaptCL",
    "RoutedAdaptCLPlugin",
    "StrategyOptions",
    "SupSup",
    "check_strategy",
]
