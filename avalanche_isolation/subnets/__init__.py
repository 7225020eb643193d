"""The mechanism: the ledger, subnetworks, routing and what a policy works with."""

from avalanche_isolation.subnets.layers import Gate, Layer, Step
from avalanche_isolation.subnets.records import Probe, TaskRecord, Vote
from avalanche_isolation.subnets.trial import Trial
from avalanche_isolation.subnets.usage import Released, TaskUsage, Usage

__all__ = [
    "Gate",
    "Layer",
    "Probe",
    "Released",
    "Step",
    "TaskRecord",
    "TaskUsage",
    "Trial",
    "Usage",
    "Vote",
]
