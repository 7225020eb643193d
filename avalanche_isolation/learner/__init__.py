"""A model folder: learning tasks into it, predicting from it, and shipping it.

Only ``lessons.py`` imports Avalanche, so that predictions start quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from avalanche_isolation.learner.learner import Learner
    from avalanche_isolation.learner.outcomes import Evaluation, Learned, Prediction

__all__ = ["Evaluation", "Learned", "Learner", "Prediction"]


def __getattr__(name: str) -> Any:
    if name not in __all__:  # On first use, so that ``inspect`` needs no PyTorch.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "learner" if name == "Learner" else "outcomes"
    return getattr(import_module(f"{__name__}.{home}"), name)
