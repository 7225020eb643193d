"""Parameter isolation for Avalanche: one network, many tasks, nothing forgotten.

Names resolve on first use, because importing Avalanche takes seconds.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from avalanche_isolation._errors import IsolationError

if TYPE_CHECKING:
    from avalanche_isolation.learner import Learner
    from avalanche_isolation.models import IsolatedModel
    from avalanche_isolation.subnets import Objective
    from avalanche_isolation.training import (
        GRAPA,
        AdaptCL,
        AdaptCLPlugin,
        Graft,
        GraftPlugin,
        GRAPAPlugin,
        GRAPAPlus,
        GRAPAPlusPlugin,
        RoutedAdaptCL,
        RoutedAdaptCLPlugin,
    )

__all__ = [
    "GRAPA",
    "AdaptCL",
    "AdaptCLPlugin",
    "GRAPAPlugin",
    "GRAPAPlus",
    "GRAPAPlusPlugin",
    "Graft",
    "GraftPlugin",
    "IsolatedModel",
    "IsolationError",
    "Learner",
    "Objective",
    "RoutedAdaptCL",
    "RoutedAdaptCLPlugin",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    homes = {"IsolatedModel": "models", "Learner": "learner", "Objective": "subnets"}
    home = homes.get(name, "training")
    return getattr(import_module(f"{__name__}.{home}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
