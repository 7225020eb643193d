"""Parameter isolation for Avalanche: one network, many tasks, nothing forgotten.

Names resolve on first use, because importing Avalanche takes seconds.
"""

from typing import TYPE_CHECKING

from avalanche_isolation._errors import IsolationError
from avalanche_isolation._lazy import lazy_names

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
__getattr__, __dir__ = lazy_names(
    __name__, "training", IsolatedModel="models", Learner="learner", Objective="subnets"
)
