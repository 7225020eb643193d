"""The isolating wrapper, published backbones and the papers' networks."""

from typing import TYPE_CHECKING

from avalanche_isolation._lazy import lazy_names

if TYPE_CHECKING:
    from avalanche_isolation.models.backbones import Backbone
    from avalanche_isolation.models.cached import CachedFeatures
    from avalanche_isolation.models.isolated import IsolatedModel
    from avalanche_isolation.models.networks import (
        MLP,
        LeNet5,
        LightCNN,
        ResNet18,
        UNet,
    )

__all__ = [
    "MLP",
    "Backbone",
    "CachedFeatures",
    "IsolatedModel",
    "LeNet5",
    "LightCNN",
    "ResNet18",
    "UNet",
]
__getattr__, __dir__ = lazy_names(
    __name__,
    "networks",
    Backbone="backbones",
    CachedFeatures="cached",
    IsolatedModel="isolated",
)
