"""Accuracy through a stream. Accuracies are in percent, ``None`` if not measured."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from avalanche_isolation.evaluation.plots import style
from avalanche_isolation.evaluation.scores import Matrix
from avalanche_isolation.evaluation.timeline import Timeline

_FEW = 6  # With more lines in a panel, they cannot be told apart.
_SHARED: dict[str, Any] = {"sharex": True, "sharey": True}


@style.styled
def plot_accuracy_curves(
    curves: Mapping[str, Matrix],
    names: Sequence[str] | None = None,
    *,
    metric: str = "accuracy",
) -> Figure:
    """Draw each experience's accuracy as training goes through the stream.

    Up to six methods and experiences get a panel for each experience, in which its
    own training is shaded. More get a panel for each method.

    :param curves: For each method, its accuracy matrix, or such a row for each epoch.
    :param names: The experiences' names.
    :param metric: The name of the score.
    """
    arrays = {method: np.array(rows, float) for method, rows in curves.items()}
    count = next(iter(arrays.values())).shape[1]
    tasks = style.task_names(names, count)
    by_task = len(arrays) <= _FEW and count <= _FEW
    titles = tasks if by_task else list(arrays)
    height = 1.7 if len(titles) < 5 else 1.15
    figure, grid = style.panels(len(titles), height, **_SHARED)
    shades = style.colours(len(arrays) if by_task else count)
    for place, rows in enumerate(arrays.values()):
        trained = np.arange(1, len(rows) + 1) * count / len(rows)
        for task in range(count):
            panel, line = (task, place) if by_task else (place, task)
            known = np.isfinite(rows[:, task])
            sparse = len(rows) == count and count <= 2 * _FEW
            grid[panel].plot(
                trained[known],
                rows[known, task],
                "-" if known[known.argmax() :].all() else ":",  # Dots span a gap.
                color=shades[line],
                marker=style.marker(line),
                markevery=None if sparse else [-1],
                markersize=2.8,
                clip_on=False,
            )
    for index, (axes, title) in enumerate(zip(grid, titles, strict=True)):
        axes.set_title(style.short(title, 24, 2))
        axes.set(xlim=(0, count * 1.03), ylim=(0, 100))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.grid(axis="y")
        if by_task:
            axes.axvspan(index, index + 1, color="#f0f0f0", lw=0, zorder=0)
    figure.supxlabel("experiences trained")
    figure.supylabel(f"{metric} (%)")
    if by_task:
        style.legend(figure, grid[0].lines, arrays)
    else:
        style.task_legend(figure, tasks)
    return figure


@style.styled
def plot_timelines(
    timelines: Mapping[str, Timeline],
    names: Sequence[str] | None = None,
    *,
    metric: str = "accuracy",
) -> Figure:
    """Draw each experience's accuracy over the samples seen, method by method.

    Grey lines mark the true boundaries, and triangles the detected ones.

    :param timelines: For each method, what ``AccuracyMatrix.timeline`` or a study gave.
    """
    count = max((len(r) for t in timelines.values() for r in t.accuracies), default=0)
    most = 1 if len(timelines) <= 2 else 2
    figure, grid = style.panels(len(timelines), 1.5, most=most, extra=0.7, **_SHARED)
    for axes, (method, timeline) in zip(grid, timelines.items(), strict=True):
        columns = np.array(timeline.accuracies, float).T
        for column, shade in zip(columns, style.colours(count), strict=False):
            axes.plot(timeline.samples, column, ".-", color=shade, clip_on=False)
        axes.vlines(timeline.boundaries, 0, 100, colors=style.BASE, lw=0.8, zorder=1)
        if found := timeline.detected:  # An empty, unclipped line upsets the layout.
            axes.plot(found, [0] * len(found), "^", c=style.INK, ms=5, clip_on=False)
        axes.set_title(style.short(method, 40))
        axes.grid(axis="y")
    grid[0].set(xlim=(0, None), ylim=(0, 100))
    figure.supxlabel("samples seen (grey: a true boundary; triangle: a detected one)")
    figure.supylabel(f"{metric} (%)")
    style.task_legend(figure, style.task_names(names, count))
    return figure


@style.styled
def plot_accuracy_matrices(
    matrices: Mapping[str, Matrix], *, metric: str = "accuracy"
) -> Figure:
    """Draw each method's accuracy matrix: a row after each experience."""
    count = max(len(matrix[0]) for matrix in matrices.values())
    most = 5 if count <= 4 and len(matrices) > 8 else 4
    height = 2.4 if len(matrices) <= 2 else 6.8 / max(min(len(matrices), most), 3) + 0.1
    figure, grid = style.panels(len(matrices), height, most=most, extra=0.3)
    for axes, (method, matrix) in zip(grid, matrices.items(), strict=True):
        image = style.heat_map(axes, np.array(matrix, float), numbers=count <= 5)
        axes.set_title(style.short(method, 20, 2), size=7.5)
    if count > 5:
        style.colour_bar(figure, image, f"{metric} (%)")
    figure.supxlabel("tested on experience")
    figure.supylabel("after training experience")
    return figure


@style.styled
def plot_routing(
    counts: Sequence[Sequence[int]], names: Sequence[str] | None = None
) -> Figure:
    """Draw where each experience's samples were routed, in percent of its samples.

    :param counts: ``counts[j][k]`` samples of experience ``j`` were routed to ``k``.
    """
    values = np.array(counts, float)
    few = len(values) <= 8
    figure, (axes,) = style.panels(1, 1.2 + 0.18 * min(len(values), 8))
    with np.errstate(invalid="ignore"):  # A row without samples stays blank.
        shares = 100 * values / values.sum(1, keepdims=True)
    image = style.heat_map(axes, shares, numbers=few)
    if few and names is not None:
        axes.set_yticks(range(len(values)), style.task_names(names, len(values)))
    if not few:
        figure.colorbar(image, label="share of the samples (%)", shrink=0.75)
    axes.set(xlabel="routed to subnetwork", ylabel="samples of experience")
    return figure
