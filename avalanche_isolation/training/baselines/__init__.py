"""The baselines that do not use the isolation core, set up to be compared fairly."""

from avalanche_isolation.training.baselines.heads import TaskHeads
from avalanche_isolation.training.baselines.independent import Independent
from avalanche_isolation.training.baselines.packnet import FairPackNet
from avalanche_isolation.training.baselines.shared import FairEWC, FairLwF, FineTuning

__all__ = [
    "FairEWC",
    "FairLwF",
    "FairPackNet",
    "FineTuning",
    "Independent",
    "TaskHeads",
]
