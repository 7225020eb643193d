"""Figures for a paper. Each function returns a new matplotlib figure.

None of them uses ``pyplot`` or changes matplotlib's settings, and names are drawn
as plain text.

Figures are at most 6.8 inches wide, with 8-point text. Accuracies are in percent.
"""

from .accuracy import (
    plot_accuracy_curves,
    plot_accuracy_matrices,
    plot_routing,
    plot_timelines,
)
from .comparison import (
    plot_accuracy_against_bytes,
    plot_differences,
    plot_sweep,
    plot_tasks_against_bytes,
)
from .decisions import plot_probes, plot_votes
from .weights import plot_capacity, plot_keep_ratios, plot_ownership

__all__ = [
    "plot_accuracy_against_bytes",
    "plot_accuracy_curves",
    "plot_accuracy_matrices",
    "plot_capacity",
    "plot_differences",
    "plot_keep_ratios",
    "plot_ownership",
    "plot_probes",
    "plot_routing",
    "plot_sweep",
    "plot_tasks_against_bytes",
    "plot_timelines",
    "plot_votes",
]
