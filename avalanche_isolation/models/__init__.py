"""The isolating wrapper and the papers' networks."""

from avalanche_isolation.models.isolated import IsolatedModel
from avalanche_isolation.models.networks import MLP, LeNet5, LightCNN, ResNet18

__all__ = ["MLP", "IsolatedModel", "LeNet5", "LightCNN", "ResNet18"]
