"""The network and the method that study.toml names."""

from typing import Any

from torch import nn

from avalanche_isolation import GRAPA
from avalanche_isolation.allocation import AllocationPolicy
from avalanche_isolation.reuse import LearnedReuse
from avalanche_isolation.subnets import Trial


def perceptron(
    num_classes: int, in_channels: int, image_size: int, width: int
) -> nn.Module:
    """The runner gives the first three arguments, and the protocol the last."""
    hidden = nn.Linear(in_channels * image_size**2, width)
    return nn.Sequential(nn.Flatten(), hidden, nn.GELU(), nn.Linear(width, num_classes))


class ByClasses(AllocationPolicy):
    """Keeps ``share`` of the free weights for each class of the task."""

    def __init__(self, share: float):
        self.share = share

    def choose(self, trial: Trial) -> float:
        return max(1 - self.share * len(trial.classes), 0.5)


def by_classes(*, share: float, **from_runner: Any) -> GRAPA:
    """GRAPA with learned reuse, and this allocation in place of its search."""
    return GRAPA(reuse=LearnedReuse(), allocation=ByClasses(share), **from_runner)
