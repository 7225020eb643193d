"""The look that all figures share: a two-column page's width, and safe colours."""

from __future__ import annotations

import functools
import math
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from avalanche_isolation._files import readable

WIDTH = 6.8  # In inches.
FREE = "#e8e8e8"
BASE = "#a6a6a6"
INK = "#222222"
_MARKERS = "osD^vP<>"
# Okabe and Ito's palette, which survives colour blindness.
_PALETTE = [
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7"),
    *("#56b4e9", "#d55e00", "#555555", "#c9b800"),
]
_STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "figure.labelsize": 8,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.5,
    "legend.frameon": False,
    "legend.fontsize": 7.5,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "text.parse_math": False,
    "text.usetex": False,
}

_F = TypeVar("_F", bound=Callable[..., Figure])


def styled(draw: _F) -> _F:
    """Make ``draw`` build its figure under our settings, from tensors anywhere."""

    @functools.wraps(draw)
    def wrapper(*args: Any, **kwargs: Any) -> Figure:
        with mpl.rc_context(_STYLE):
            figure = draw(*_without_tensors(args), **_without_tensors(kwargs))
            for axes in figure.axes:
                axes.tick_params(labelsize=7, width=0.6, pad=2)
        return figure

    return cast(_F, wrapper)


def _without_tensors(value: Any) -> Any:
    """Replace tensors with lists or arrays, without importing PyTorch."""
    if isinstance(value, Mapping):
        return {key: _without_tensors(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [_without_tensors(item) for item in value]
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    large = tensor.dim() > 1 and not tensor.is_floating_point()
    return tensor.numpy() if large else tensor.tolist()


def panels(
    count: int, height: float, *, most: int = 4, extra: float = 0.5, **shared: Any
) -> tuple[Figure, list[Axes]]:
    """Lay out ``count`` panels in even rows of at most ``most``, ``height`` high."""
    rows = math.ceil(count / most)
    columns = math.ceil(count / rows)
    width = min(WIDTH, 1.0 + 2.4 * columns) if most > 1 else WIDTH
    figure = Figure(figsize=(width, rows * height + extra), layout="constrained")
    grid = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for index in range(count, len(grid)):
        grid[index].remove()
        grid[index - columns].tick_params(labelbottom=True)
    return figure, grid[:count]


def colours(count: int) -> list[Any]:
    """Distinct colours for a few things, and a ramp for many."""
    if count <= len(_PALETTE):
        return _PALETTE[:count]
    return list(mpl.colormaps["viridis"](np.linspace(0, 0.92, count)))


def marker(index: int) -> str:
    """The shape that tells a line apart where colours cannot."""
    return _MARKERS[index % len(_MARKERS)]


def colour_bar(figure: Figure, scale: Any, label: str, **options: Any) -> None:
    """Explain a scale of colours, beside all the panels."""
    figure.colorbar(
        scale, ax=figure.axes, label=label, fraction=0.03, aspect=30, **options
    )


def short(name: str, width: int = 24, lines: int = 1) -> str:
    """Fold a name, and cut what does not fit."""
    folded = textwrap.wrap(readable(name), width) or [""]
    rest = " ".join(folded[lines - 1 :])
    last = rest if len(rest) <= width else f"{rest[: width - 1]}…"
    return "\n".join(filter(None, [*folded[: lines - 1], last]))


def task_names(names: Sequence[str] | None, count: int) -> list[str]:
    """Number the experiences from 0, with their names if there are any."""
    if names is None:
        return [f"experience {index}" for index in range(count)]
    return [f"{index}: {short(names[index])}" for index in range(count)]


def legend(figure: Figure, handles: Sequence[Any], names: Iterable[str]) -> None:
    """Put one legend above all the panels, in as few rows as fit."""
    labels = [short(name, 40) for name in names]
    longest = max(map(len, labels))  # Below are the inches of a sample, and a letter.
    fit = max(int(figure.get_figwidth() / (0.4 + 0.058 * longest)), 1)
    if sum(0.4 + 0.06 * len(label) for label in labels) < figure.get_figwidth():
        fit = len(labels)
    columns = math.ceil(len(labels) / math.ceil(len(labels) / fit))
    gaps: Any = {"handlelength": 1.4, "columnspacing": 1.2, "handletextpad": 0.5}
    figure.legend(handles, labels, loc="outside upper center", ncols=columns, **gaps)


def task_legend(
    figure: Figure, names: Sequence[str], unowned: Sequence[str] = ()
) -> None:
    """Explain the experiences' colours: by name if few, on a scale if many.

    :param unowned: The colours to explain beside them, ``FREE`` or ``BASE``.
    """
    shades = colours(len(names))
    entries = list(zip(shades, names, strict=True))
    if len(names) > len(_PALETTE):
        entries = []
        ends = Normalize(-0.5, len(names) - 0.5)
        scale = ScalarMappable(ends, ListedColormap(shades))
        colour_bar(figure, scale, "experience", ticks=MaxNLocator(integer=True))
    words = {FREE: "free", BASE: "frozen base"}
    if entries := entries + [(shade, words[shade]) for shade in unowned]:
        patches = [Patch(color=shade) for shade, _ in entries]
        legend(figure, patches, [name for _, name in entries])


def heat_map(axes: Axes, values: np.ndarray, *, numbers: bool) -> Any:
    """Draw percentages on a fixed scale, leaving unmeasured entries blank."""
    image = axes.imshow(values, cmap="Blues", vmin=0, vmax=100, interpolation="none")
    for (row, column), value in np.ndenumerate(values if numbers else []):
        if np.isfinite(value):
            shade = "white" if value > 62 else INK
            text = f"{value:.1f}".replace("100.0", "100")
            axes.text(column, row, text, c=shade, size=6, ha="center", va="center")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(7, integer=True, min_n_ticks=1))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return image


def layer_name(name: str) -> str:
    """Drop the ending that nearly every shared tensor has."""
    return short(name.removesuffix(".weight"), 28)
