"""The building blocks for your own methods, objectives and task weights."""

from avalanche_isolation.subnets.active.gates import Gate, Step
from avalanche_isolation.subnets.active.layers import Layer, straight_through
from avalanche_isolation.subnets.active.pruning import largest
from avalanche_isolation.subnets.active.trial import TargetModules, Trial
from avalanche_isolation.subnets.objectives import (
    Classification,
    Generation,
    MultiLabel,
    Objective,
    Regression,
    Segmentation,
    Tagging,
)
from avalanche_isolation.subnets.records import Probe, TaskRecord, Vote
from avalanche_isolation.subnets.store.usage import Released, TaskUsage, Usage
from avalanche_isolation.subnets.weights import LowRank, Mask, TaskWeights

__all__ = [
    "Classification",
    "Gate",
    "Generation",
    "Layer",
    "LowRank",
    "Mask",
    "MultiLabel",
    "Objective",
    "Probe",
    "Regression",
    "Released",
    "Segmentation",
    "Step",
    "Tagging",
    "TargetModules",
    "TaskRecord",
    "TaskUsage",
    "TaskWeights",
    "Trial",
    "Usage",
    "Vote",
    "largest",
    "straight_through",
]
