"""The evidence behind a method's choices: its probes and its votes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from avalanche_isolation.evaluation.plots import style

_MOST_SEARCHES = 5  # As many panels as fit across a page.


@style.styled
def plot_probes(
    records: Sequence[Any],
    names: Sequence[str] | None = None,
    *,
    metric: str = "accuracy",
) -> Figure:
    """Draw each probe's held-out accuracy and reward against its pruning rate.

    Of more than five searches it shows five, evenly spaced.

    :param records: A strategy's ``records``.
    :param names: The experiences' names.
    """
    searched = [record for record in records if record.probes]
    picks = np.linspace(0, len(searched) - 1, min(len(searched), _MOST_SEARCHES))
    shown = [searched[round(pick)] for pick in picks]
    titles = style.task_names(names, shown[-1].subnetwork + 1)
    width = min(style.WIDTH, 1.8 + 2 * len(shown))
    figure = Figure(figsize=(width, 3.3), layout="constrained")
    grid = figure.subplots(2, len(shown), sharex=True, squeeze=False)
    steps = max(2, *(len(record.probes) for record in shown))
    chosen: dict[str, Any] = {"color": "#d55e00", "lw": 0.9}
    base: dict[str, Any] = {"color": style.INK, "lw": 0.7, "ls": "--"}
    for record, pair in zip(shown, grid.T, strict=True):
        probes = np.array([(p.rate, 100 * p.accuracy, p.reward) for p in record.probes])
        order = np.arange(len(probes)) + 1
        for column, axes in enumerate(pair, 1):
            dots = axes.scatter(
                *probes[:, [0, column]].T, 14, order, vmin=1, vmax=steps, zorder=3
            )
            dots.set(edgecolor="white", linewidth=0.3, clip_on=False)
            if record.rate is not None:
                axes.axvline(record.rate, **chosen)
            axes.grid(axis="y")
        if record.base_accuracy is not None:
            pair[0].axhline(100 * record.base_accuracy, **base)
        title = style.short(titles[record.subnetwork], 17, 2)
        pair[0].set(title=title, ylim=(0, 100))
        pair[1].set_xlim(0, 1)
        pair[1].set_xticks([0, 0.5, 1], ["0", "0.5", "1"])
    grid[0, 0].set_ylabel(f"{metric} (%)")
    grid[1, 0].set_ylabel("reward")
    figure.align_ylabels()
    figure.supxlabel("pruning rate")
    style.colour_bar(figure, dots, "probe", ticks=MaxNLocator(5, integer=True))
    lines = [Line2D([], [], **chosen), Line2D([], [], **base)]
    style.legend(figure, lines, ["chosen rate", "before pruning"])
    return figure


@style.styled
def plot_votes(records: Sequence[Any]) -> Figure:
    """Draw which older subnetwork each task reuses in each layer, and the cosines.

    :param records: A strategy's ``records``.
    """
    votes = {
        (record.subnetwork, vote.subnetwork, vote.layer): vote
        for record in records
        for vote in record.votes
    }
    pairs = sorted({key[:2] for key in votes})
    layers = list(dict.fromkeys(key[2] for key in votes))
    cosines = np.full((len(layers), len(pairs)), np.nan)
    reused = np.zeros(cosines.shape, bool)
    for (task, older, layer), vote in votes.items():
        place = layers.index(layer), pairs.index((task, older))
        reused[place] = vote.reused
        cosines[place] = np.mean(vote.cosines) if vote.cosines else np.nan
    width = min(style.WIDTH, 2.2 + 0.45 * len(pairs))
    figure = Figure(figsize=(width, 1.1 + 0.2 * len(layers)), layout="constrained")
    axes = figure.subplots()
    axes.set_facecolor(style.FREE)
    limit = max(np.abs(np.nan_to_num(cosines)).max(), 0.05)
    image = axes.imshow(
        cosines, "RdBu", vmin=-limit, vmax=limit, aspect="auto", interpolation="none"
    )
    few = len(pairs) <= 15
    rows, columns = reused.nonzero()
    size = min(20, (200 / len(pairs)) ** 2)
    dots = axes.scatter(columns, rows, size, style.INK, edgecolor="w", lw=0.6 * few)
    starts = [i for i, p in enumerate(pairs) if not i or p[0] != pairs[i - 1][0]]
    for start in starts[1:]:
        axes.axvline(start - 0.5, color="white", lw=2.5 if few else 0.8)
    if few:
        axes.set_xticks(range(len(pairs)), [f"{new}←{old}" for new, old in pairs])
        axes.set_xlabel("experience ← older subnetwork")
    else:
        marked = [s for s in starts if pairs[s][0] % max(len(starts) // 8, 1) == 0]
        axes.set_xticks(marked, [str(pairs[start][0]) for start in marked])
        axes.set_xlabel("experience, with a column for each older subnetwork")
    axes.set_yticks(range(len(layers)), [style.layer_name(layer) for layer in layers])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    if np.isfinite(cosines).any():
        figure.colorbar(image, label="mean cosine", aspect=12)
    style.legend(figure, [dots], ["reused"])
    return figure
