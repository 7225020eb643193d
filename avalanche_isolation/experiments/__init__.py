"""Studies: protocol files, their runs, and what is made of the results.

The public names read an output folder, and load no PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from avalanche_isolation.experiments.reporting.summary import (
        paired_differences,
        summarise,
    )
    from avalanche_isolation.experiments.results import load_runs

__all__ = ["load_runs", "paired_differences", "summarise"]


def __getattr__(name: str) -> Any:
    if name in __all__:  # On first use, so that the command line starts quickly.
        home = "results" if name == "load_runs" else "reporting.summary"
        return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
