"""Who owns the shared weights, and how many of them a task sees."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from avalanche_isolation.evaluation.plots import style


@style.styled
def plot_capacity(usage: Any, names: Sequence[str] | None = None) -> Figure:
    """Draw the share of each layer, and of them all, that each task owns.

    :param usage: What ``model.usage()`` returns.
    :param names: The experiences' names.
    """
    sizes = {**usage.layer_sizes}
    labels = [f"{style.layer_name(name)} ({n:,})" for name, n in sizes.items()]
    labels.append(f"all layers ({sum(sizes.values()):,})")
    totals = np.array([*sizes.values(), sum(sizes.values())])
    rows = [*range(len(sizes)), len(sizes) + 0.4]
    figure, (axes,) = style.panels(1, 0.19 * len(rows), most=1, extra=0.8)
    count = max(task.subnetwork for task in usage.tasks) + 1
    shades, left = style.colours(count), np.zeros(len(rows))
    axes.barh(rows, 100, 0.78, color=style.FREE)
    for task in usage.tasks:
        owned = [task.owned_by_layer.get(name, 0) for name in sizes]
        shares = 100 * np.array([*owned, sum(owned)]) / totals
        axes.barh(rows, shares, 0.78, left, color=shades[task.subnetwork])
        left += shares
    axes.set_yticks(rows, labels)
    axes.set(xlim=(0, 100), ylim=(rows[-1] + 0.6, -0.6), xlabel="weights owned (%)")
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    style.task_key(figure, style.task_names(names, count), free=True)
    return figure


@style.styled
def plot_keep_ratios(records: Sequence[Any]) -> Figure:
    """Draw the share of each layer that the task in training sees, epoch by epoch.

    :param records: A strategy's ``records``.
    """
    layers = list(next(r.keep_ratios[0] for r in records if r.keep_ratios))
    figure, (axes,) = style.panels(1, 1.9, most=1)
    shades = style.colours(len(layers))
    done = 0
    for index, record in enumerate(records):
        epochs = np.arange(len(record.keep_ratios)) + done + 1
        for place, (layer, shade) in enumerate(zip(layers, shades, strict=True)):
            axes.plot(
                epochs,
                [100 * ratios[layer] for ratios in record.keep_ratios],
                color=shade,
                marker=style.MARKERS[place % len(style.MARKERS)],
                # Equal layers lie on one line, so each is drawn thinner than the last.
                ms=(5 - 3 * place / len(layers)) * (len(records) * len(epochs) <= 60),
                lw=1.8 - place / len(layers),
                clip_on=False,
            )
        if index % 2:
            axes.axvspan(done + 0.5, done + len(epochs) + 0.5, fc="#f3f3f3", zorder=0)
        if len(records) <= 20:
            middle = (done + (len(epochs) + 1) / 2, 104)
            word = "experience " * (len(records) <= 5)
            axes.text(*middle, f"{word}{record.subnetwork}", ha="center", size=7)
        done += len(epochs)
    axes.set(xlim=(0.5, done + 0.5), ylim=(0, 100))
    axes.set(xlabel="epoch", ylabel="weights seen (%)")
    axes.xaxis.set_major_locator(MaxNLocator(12, integer=True))
    axes.grid(axis="y")
    figure.legend(
        axes.lines[: len(layers)],
        [style.layer_name(layer) for layer in layers],
        loc="outside right center",
        ncols=1 + (len(layers) - 1) // 12,
        fontsize=7 if len(layers) <= 12 else 6,
    )
    return figure


@style.styled
def plot_ownership(
    ownership: Mapping[str, Any], names: Sequence[str] | None = None
) -> Figure:
    """Draw each weight in the colour of its owner: a row an output, a column an input.

    :param ownership: Some or all layers of ``model.ownership()``, on the CPU.
    :param names: The experiences' names.
    """
    arrays = {name: np.asarray(owners) for name, owners in ownership.items()}
    count = len(names) if names else max(int(a.max()) for a in arrays.values()) + 1
    shades = ListedColormap([style.FREE, *style.colours(count)])
    figure, grid = style.panels(len(arrays), 1.25, extra=0.55)
    for axes, (name, owners) in zip(grid, arrays.items(), strict=True):
        axes.imshow(
            owners.reshape(len(owners), -1),
            cmap=shades,
            vmin=-1.5,
            vmax=count - 0.5,
            aspect="auto",
            interpolation="none",
        )
        axes.set(title=style.layer_name(name), xticks=[], yticks=[], xlabel="inputs")
        axes.spines[:].set_visible(False)
    grid[0].set_ylabel("outputs")
    style.task_key(figure, style.task_names(names, count), free=True)
    return figure
