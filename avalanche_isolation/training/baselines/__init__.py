"""The baselines that do not use the isolation core, set up to be compared fairly.

Each takes an unedited network and Avalanche's usual arguments. Like the isolation
strategies, they take ``head``, ``objective``, ``precision``, ``accumulate`` and
``channels_last``. Between experiences, ``save(path)`` writes a run, and
``restore(path)`` continues it in a new strategy that was built with the same arguments.
"""

from avalanche_isolation.training.baselines.classifiers import (
    NearestMean,
    RanPAC,
    StreamingLDA,
)
from avalanche_isolation.training.baselines.ewc import FairEWC
from avalanche_isolation.training.baselines.fine_tuning import FineTuning
from avalanche_isolation.training.baselines.heads import TaskHeads
from avalanche_isolation.training.baselines.independent import Independent
from avalanche_isolation.training.baselines.joint import Joint
from avalanche_isolation.training.baselines.lwf import FairLwF
from avalanche_isolation.training.baselines.packnet import FairPackNet

__all__ = [
    "FairEWC",
    "FairLwF",
    "FairPackNet",
    "FineTuning",
    "Independent",
    "Joint",
    "NearestMean",
    "RanPAC",
    "StreamingLDA",
    "TaskHeads",
]
