"""Methods side by side. Each value is a list with one number for each seed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from avalanche_isolation.evaluation.plots import style

_PLAIN = FuncFormatter(lambda value, _: f"{value:,g}")


def _mean_and_sd(values: Sequence[float]) -> tuple[float, float]:
    return float(np.mean(values)), float(np.std(values, ddof=len(values) > 1))


@style.styled
def plot_accuracy_against_bytes(
    points: Mapping[str, tuple[float, Sequence[float]]],
) -> Figure:
    """Draw mean accuracy, with its standard deviation, against stored size.

    :param points: For each method, its bytes and its accuracies in percent.
    """
    figure, (axes,) = style.panels(1, max(2.2, 0.15 * len(points)), most=1)
    ranked = sorted(points.items(), key=lambda item: np.mean(item[1][1]))
    shades = style.colours(7)
    places = dict(zip(points, range(len(points)), strict=True))
    for rank, (method, (size, accuracies)) in enumerate(ranked):
        mean, sd = _mean_and_sd(accuracies)
        shade = shades[places[method] % len(shades)]
        marker = style.MARKERS[places[method] % len(style.MARKERS)]
        axes.errorbar(size / 1e3, mean, sd, fmt=marker, c=shade, ms=4.5, elinewidth=0.7)
        axes.annotate(
            style.short(method, 44),
            (size / 1e3, mean),
            (1.06, (rank + 0.5) / len(ranked)),
            textcoords="axes fraction",
            size=7.5,
            va="center",
            zorder=1,
            arrowprops={
                "arrowstyle": "-",
                "color": shade,
                "alpha": 0.45,
                "lw": 0.5,
                "relpos": (0, 0.5),
                "connectionstyle": "arc,angleA=180,armA=0,angleB=0,armB=0",
            },
        )
    sizes = [size / 1e3 for size, _ in points.values()]
    axes.set(xscale="log", xlim=(min(sizes) / 1.25, max(sizes) * 1.25))
    steps = (1, 2, 5) if max(sizes) > 8 * min(sizes) else (1, 1.5, 2, 3, 4, 5, 7)
    axes.xaxis.set_major_locator(LogLocator(subs=steps))
    axes.xaxis.set_major_formatter(_PLAIN)
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set(xlabel="stored size (kB, log scale)", ylabel="average accuracy (%)")
    return figure


@style.styled
def plot_differences(
    differences: Mapping[str, tuple[Sequence[float], tuple[float, float] | None]],
    reference: str,
) -> Figure:
    """Draw paired differences in accuracy: each seed, their mean and its interval.

    :param differences: For each method, its differences and their interval.
    :param reference: The name of the method that was subtracted.
    """
    figure, (axes,) = style.panels(1, 0.17 * len(differences), most=1, extra=0.85)
    ranked = sorted(differences.items(), key=lambda item: np.mean(item[1][0]))
    key: dict[str, Any] = {}
    blue = style.colours(1)[0]
    for row, (_, (values, interval)) in enumerate(ranked):
        (key["seed"],) = axes.plot(values, [row] * len(values), "|", c=style.INK, ms=6)
        (key["mean"],) = axes.plot(np.mean(values), row, "o", c=blue, ms=4.5, zorder=3)
        if interval is not None:
            line = axes.plot(interval, [row, row], c=blue, lw=3, alpha=0.3, zorder=1)
            key["95% interval"] = line[0]
    axes.axvline(0, color=style.INK, lw=0.6)
    axes.set_yticks(range(len(ranked)), [style.short(name, 44) for name, _ in ranked])
    axes.set_ylim(-0.7, len(ranked) - 0.3)
    axes.set_xlabel(f"accuracy minus that of {style.short(reference, 44)} (points)")
    axes.grid(axis="x")
    style.legend(figure, list(key.values()), list(key))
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
