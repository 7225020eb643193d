"""Methods side by side. Each value is a list with one number for each seed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from avalanche_isolation.evaluation.plots import style

_PLAIN = FuncFormatter(lambda value, _: f"{value:,g}")


def _plain_log_ticks(axes: Any, ticks: LogLocator) -> None:
    axes.xaxis.set(major_locator=ticks, major_formatter=_PLAIN)
    axes.xaxis.set_minor_formatter(NullFormatter())


def _mean_and_sd(values: Sequence[float]) -> tuple[float, float]:
    return float(np.mean(values)), float(np.std(values, ddof=len(values) > 1))


def _label_places(
    x: np.ndarray, y: np.ndarray, widths: Sequence[float], gap: float
) -> dict[int, tuple[float, float]]:
    """Put the labels of nearby points in a column to their right, ``gap`` apart."""
    columns: list[list[int]] = []
    for index in x.argsort(kind="stable").tolist():
        last = columns[-1] if columns else []
        if last and x[index] < x[last[-1]] + max(widths[i] for i in last):
            last.append(index)
        else:
            columns.append([index])
    places: dict[int, tuple[float, float]] = {}
    for column in columns:
        column.sort(key=lambda index: y[index])
        steps = gap * np.arange(len(column))
        slack = y[column] - steps
        # Half way between pushing every label up and pushing every label down.
        up, down = np.maximum.accumulate(slack), np.minimum.accumulate(slack[::-1])
        heights = ((up + down[::-1]) / 2).clip(gap / 2, 1 - gap / 2 - steps[-1]) + steps
        right = x[column].max() + (0.05 if len(column) > 1 else 0.02)
        places |= {i: (right, h) for i, h in zip(column, heights, strict=True)}
    return places


@style.styled
def plot_accuracy_against_bytes(
    points: Mapping[str, tuple[float, Sequence[float]]], *, metric: str = "accuracy"
) -> Figure:
    """Draw mean accuracy, with its standard deviation, against stored size.

    :param points: For each method, its bytes and its accuracies in percent.
    :param metric: The name of the score.
    """
    height = max(2.4, 0.16 * len(points))
    figure, (axes,) = style.panels(1, height, most=1)
    sizes = [size / 1e3 for size, _ in points.values()]
    means, sds = np.array([_mean_and_sd(seeds) for _, seeds in points.values()]).T
    names = [style.short(method, 36) for method in points]
    widths = [0.055 + 0.0095 * len(name) for name in names]  # As shares of the axis.
    span = max(np.log(max(sizes) / min(sizes)), 0.3) / (0.92 - max(widths))
    left = min(sizes) * np.exp(-0.06 * span)
    axes.set(xscale="log", xlim=(left, left * np.exp(span)))
    shades = style.colours(7)
    for index, (size, mean, sd) in enumerate(zip(sizes, means, sds, strict=True)):
        marker, shade = style.marker(index), shades[index % len(shades)]
        *_, bars = axes.errorbar(size, mean, sd, fmt=marker, c=shade, ms=4.5, lw=0.7)
        bars[0].set(alpha=0.5, zorder=1)
    low, high = axes.get_ylim()
    shares = np.log(np.array(sizes) / left) / span, (means - low) / (high - low)
    for index, place in _label_places(*shares, widths, 0.135 / height).items():
        line = {"arrowstyle": "-", "color": shades[index % len(shades)], "lw": 0.4}
        axes.annotate(
            names[index],
            (sizes[index], means[index]),
            place,
            textcoords="axes fraction",
            size=7,
            va="center",
            arrowprops=line | {"relpos": (0, 0.5)},
        )
    steps = (1, 2, 5) if max(sizes) > 8 * min(sizes) else (1, 1.5, 2, 3, 4, 5, 7)
    _plain_log_ticks(axes, LogLocator(subs=steps))
    axes.set(xlabel="stored size (kB, log scale)", ylabel=f"average {metric} (%)")
    return figure


@style.styled
def plot_tasks_against_bytes(
    points: Mapping[str, tuple[Sequence[float], Sequence[float]]],
    names: Sequence[str] | None = None,
    *,
    metric: str = "accuracy",
) -> Figure:
    """Draw accuracy against a task's own bytes, with a panel for each task.

    :param points: For each method, each task's bytes, and its accuracy in percent.
    :param names: The experiences' names.
    :param metric: The name of the score.
    """
    count = len(next(iter(points.values()))[0])
    figure, grid = style.panels(count, 1.5, extra=0.7, sharex=True)
    shades = style.colours(len(points))
    for task, title in enumerate(style.task_names(names, count)):
        axes = grid[task]
        for index, (sizes, scores) in enumerate(points.values()):
            marker = style.marker(index)
            axes.plot(sizes[task] / 1e3, scores[task], marker, c=shades[index], ms=4.5)
        axes.set(title=style.short(title, 24, 2), xscale="log")
        axes.margins(0.12)
        _plain_log_ticks(axes, LogLocator(numticks=4))
        axes.grid(axis="y")
    low, high = grid[0].get_xlim()
    if high < 10 * low:  # Otherwise no power of ten might be in sight.
        grid[0].set_xlim(10 ** np.floor(np.log10(low)), 10 ** np.ceil(np.log10(high)))
    figure.supxlabel("the task's own size (kB, log scale)")
    figure.supylabel(f"{metric} (%)")
    style.legend(figure, grid[0].lines, points)
    return figure


@style.styled
def plot_differences(
    differences: Mapping[str, tuple[Sequence[float], tuple[float, float] | None]],
    reference: str,
    *,
    metric: str = "accuracy",
) -> Figure:
    """Draw paired differences in accuracy: each seed, their mean and its interval.

    :param differences: For each method, its differences and their interval.
    :param reference: The name of the method that was subtracted.
    :param metric: The name of the score.
    """
    figure, (axes,) = style.panels(1, 0.17 * len(differences), most=1, extra=0.85)
    ranked = sorted(differences.items(), key=lambda item: np.mean(item[1][0]))
    key: dict[str, Any] = {}
    blue = style.colours(1)[0]
    for row, (_, (values, interval)) in enumerate(ranked):
        (key["seed"],) = axes.plot(values, [row] * len(values), "|", c=style.INK, ms=6)
        (key["mean"],) = axes.plot(np.mean(values), row, "o", c=blue, ms=4.5, zorder=3)
        if interval is not None:
            (line,) = axes.plot(interval, [row, row], c=blue, lw=3, alpha=0.3, zorder=1)
            line.set_solid_capstyle("butt")
            key["95% interval"] = line
    axes.axvline(0, color=style.INK, lw=0.6)
    axes.set_yticks(range(len(ranked)), [style.short(name, 44) for name, _ in ranked])
    axes.set_ylim(-0.7, len(ranked) - 0.3)
    axes.set_xlabel(f"{metric} minus that of {style.short(reference, 44)} (points)")
    axes.grid(axis="x")
    style.legend(figure, list(key.values()), key)
    return figure


@style.styled
def plot_sweep(
    option: str,
    values: Sequence[Any],
    measures: Mapping[str, Sequence[Sequence[float]]],
) -> Figure:
    """Draw means and standard deviations against the values of one option.

    Numbers that span a factor of 20 or more get a logarithmic axis, and other values
    than numbers are not joined by a line.

    :param measures: For each panel's label, the seeds' numbers at each value.
    """
    figure, grid = style.panels(len(measures), 1.6, most=3)
    numeric = all(type(value) in (int, float) for value in values)
    places = np.array(values if numeric else range(len(values)), float)
    order = places.argsort()
    for axes, (label, numbers) in zip(grid, measures.items(), strict=True):
        mean, sd = np.array([_mean_and_sd(seeds) for seeds in numbers])[order].T
        line = "o-" if numeric else "o"
        shade = style.colours(1)[0]
        axes.errorbar(places[order], mean, sd, fmt=line, c=shade, elinewidth=0.7)
        if numeric and 0 < 20 * places.min() <= places.max():
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter(_PLAIN)
            axes.minorticks_off()
        if not numeric:
            labels = [style.short(str(value), 16, 2) for value in values]
            axes.set_xticks(places, labels, rotation=30, ha="right")
            axes.margins(x=0.15)
        elif len(values) <= 5:
            axes.set_xticks(places, [f"{value:g}" for value in values])
        axes.set(xlabel=style.short(option, 30), ylabel=label)
        axes.grid(axis="y")
    return figure
