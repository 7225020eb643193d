"""The isolating wrapper, published backbones and the papers' networks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from avalanche_isolation.models.backbones import Backbone
    from avalanche_isolation.models.isolated import IsolatedModel
    from avalanche_isolation.models.networks import (
        MLP,
        LeNet5,
        LightCNN,
        ResNet18,
        UNet,
    )

__all__ = ["MLP", "Backbone", "IsolatedModel", "LeNet5", "LightCNN", "ResNet18", "UNet"]


def __getattr__(name: str) -> Any:
    # Resolved on first use, so that loading a backbone does not import Avalanche.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = {"Backbone": "backbones", "IsolatedModel": "isolated"}.get(name, "networks")
    return getattr(import_module(f"{__name__}.{home}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
