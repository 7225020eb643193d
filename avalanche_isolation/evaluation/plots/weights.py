"""Who owns the shared weights, and how many of them a task sees."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from avalanche_isolation.evaluation.plots import style


@style.styled
def plot_capacity(usage: Any, names: Sequence[str] | None = None) -> Figure:
    """Draw the share of each layer, and of them all, that each task owns.

    If no task owns any weight, the layers are drawn as a frozen base.

    :param usage: What ``model.usage()`` returns.
    :param names: The experiences' names.
    """
    sizes = {**usage.layer_sizes}
    labels = [f"{style.layer_name(name)} ({n:,})" for name, n in sizes.items()]
    labels.append(f"all layers ({sum(sizes.values()):,})")
    totals = np.array([*sizes.values(), sum(sizes.values())]).clip(1)
    rows = [*range(len(sizes)), len(sizes) + 0.4]
    figure, (axes,) = style.panels(1, 0.19 * len(rows), most=1, extra=0.8)
    count = max((task.subnetwork for task in usage.tasks), default=-1) + 1
    shades, left = style.colours(count), np.zeros(len(rows))
    owns = any(any(task.owned_by_layer.values()) for task in usage.tasks)
    rest = style.BASE if count and not owns else style.FREE
    axes.barh(rows, 100, 0.78, color=rest)
    for task in usage.tasks:
        owned = [task.owned_by_layer.get(name, 0) for name in sizes]
        shares = 100 * np.array([*owned, sum(owned)]) / totals
        axes.barh(rows, shares, 0.78, left, color=shades[task.subnetwork])
        left += shares
    axes.set_yticks(rows, labels)
    axes.set(xlim=(0, 100), ylim=(rows[-1] + 0.6, -0.6), xlabel="weights owned (%)")
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    style.task_legend(figure, style.task_names(names, count * owns), [rest])
    return figure


@style.styled
def plot_keep_ratios(records: Sequence[Any]) -> Figure:
    """Draw the share of each layer that the task in training sees, epoch by epoch.

    Up to eight layers are lines, and more are the rows of a heat map.

    :param records: A strategy's ``records``.
    """
    epochs = [ratios for record in records for ratios in record.keep_ratios]
    layers = [style.layer_name(name) for name in epochs[0]]
    shares = 100 * np.array([list(ratios.values()) for ratios in epochs]).T
    edges = np.cumsum([0, *(len(record.keep_ratios) for record in records)])
    few = len(layers) <= 8
    figure, (axes,) = style.panels(1, 1.9 if few else 0.14 * len(layers), most=1)
    if few:
        for index, (start, end) in enumerate(itertools.pairwise(edges)):
            _draw_layers(axes, start, shares[:, start:end], len(epochs) <= 60)
            if index % 2:
                axes.axvspan(start + 0.5, end + 0.5, fc="#f3f3f3", zorder=0)
        axes.set(ylim=(0, 103), ylabel="weights seen (%)")
        axes.grid(axis="y")
        figure.legend(axes.lines[: len(layers)], layers, loc="outside right center")
    else:
        extent = (0.5, len(epochs) + 0.5, len(layers) - 0.5, -0.5)
        image = style.heat_map(axes, shares, numbers=False)
        image.set_extent(extent)
        axes.vlines(edges[1:-1] + 0.5, *extent[2:], color="white", lw=1)
        axes.set_aspect("auto")
        axes.set_yticks(range(len(layers)), layers)
        style.colour_bar(figure, image, "weights seen (%)")
    axes.set(xlim=(0.5, len(epochs) + 0.5), xlabel="epoch")
    axes.xaxis.set_major_locator(MaxNLocator(12, integer=True))
    every = 1 + len(records) // 25
    middles = (edges[:-1] + edges[1:] + 1) / 2
    top = axes.secondary_xaxis("top", xlabel="experience")
    top.set_xticks(middles[::every], [str(r.subnetwork) for r in records[::every]])
    top.tick_params(length=0, labelsize=7)
    top.spines[:].set_visible(False)
    return figure


def _draw_layers(axes: Axes, start: int, shares: np.ndarray, marked: bool) -> None:
    """Draw each layer thinner than the last, since equal layers lie on one line."""
    for place, shade in enumerate(style.colours(len(shares))):
        axes.plot(
            np.arange(shares.shape[1]) + start + 1,
            shares[place],
            color=shade,
            marker=style.marker(place),
            ms=marked * (5 - 3 * place / len(shares)),
            lw=1.8 - place / len(shares),
            clip_on=False,
        )


@style.styled
def plot_ownership(
    ownership: Mapping[str, Any], names: Sequence[str] | None = None
) -> Figure:
    """Draw each layer's weight matrix, with every weight in its owner's colour.

    Rows are the layer's outputs, and columns are its inputs.

    :param ownership: Some or all layers of ``model.ownership()``.
    :param names: The experiences' names.
    """
    arrays = {name: np.asarray(owners) for name, owners in ownership.items()}
    owners_seen = {int(i) for array in arrays.values() for i in np.unique(array)}
    count = max(*owners_seen, -1) + 1
    count = len(names) if names and count else count
    shades = ListedColormap([style.BASE, style.FREE, *style.colours(count)])
    figure, grid = style.panels(len(arrays), 1.25, extra=0.55)
    for axes, (name, owners) in zip(grid, arrays.items(), strict=True):
        axes.imshow(
            owners.reshape(len(owners), -1),
            cmap=shades,
            vmin=-2.5,
            vmax=count - 0.5,
            aspect="auto",
            interpolation="none",
        )
        axes.set(title=style.layer_name(name), xticks=[], yticks=[], xlabel="inputs")
        axes.spines[:].set_visible(False)
    grid[0].set_ylabel("outputs")
    rest = style.BASE if -2 in owners_seen else style.FREE
    style.task_legend(figure, style.task_names(names, count), [rest])
    return figure
