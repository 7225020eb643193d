"""Studies: protocol files, their runs, and what is made of the results.

The public names read an output folder, and load no PyTorch.
"""

from typing import TYPE_CHECKING

from avalanche_isolation._lazy import lazy_names

if TYPE_CHECKING:
    from avalanche_isolation.experiments.reporting.summary import (
        paired_differences,
        summarise,
    )
    from avalanche_isolation.experiments.results import load_runs

__all__ = ["load_runs", "paired_differences", "summarise"]
__getattr__, __dir__ = lazy_names(__name__, "reporting.summary", load_runs="results")
