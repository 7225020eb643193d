"""The baselines that do not use the isolation core, set up to be compared fairly."""

from avalanche_isolation.training.baselines.ewc import FairEWC
from avalanche_isolation.training.baselines.fine_tuning import FineTuning
from avalanche_isolation.training.baselines.heads import TaskHeads
from avalanche_isolation.training.baselines.independent import Independent
from avalanche_isolation.training.baselines.lwf import FairLwF
from avalanche_isolation.training.baselines.packnet import FairPackNet

__all__ = [
    "FairEWC",
    "FairLwF",
    "FairPackNet",
    "FineTuning",
    "Independent",
    "TaskHeads",
]
