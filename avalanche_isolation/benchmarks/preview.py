"""Looking at a benchmark before training on it."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from .._errors import refusal
from .._files import atomic_path
from .._text_table import text_table
from ..subnets.objectives import as_objective
from .info import Benchmark, BenchmarkInfo
from .sources.images import IGNORED
from .sources.targets import count_outputs

# A sheet is so many images wide, and shows so many classes and experiences.
_COLUMNS, _CLASSES, _EXPERIENCES = 10, 30, 50
# In inches. An image and its caption take one cell, which is an inch wide.
_MARGIN, _HEADING, _CELL_HEIGHT, _SIDE = 0.1, 0.35, 1.2, 0.9
_CAPTION = 15  # The characters that fit under an image.


def describe(benchmark: Benchmark) -> str:
    """List each experience's classes and counts, the sources, and any notes.

    The result is plain text: print it without Rich markup.
    """
    info, objective = benchmark.info, as_objective(benchmark.info.objective)
    streams = [name for name in ("train", "valid", "test") if name in benchmark.streams]
    shape = "x".join(map(str, info.input_shape))
    if "tokenizer" in info.preprocessing:
        shape = f"of up to {shape} tokens from {info.preprocessing['tokenizer']}"
    lines = [
        f"{len(info.names)} experience(s), {info.scenario} scenario, inputs {shape}"
    ]
    if not objective.has_classes:
        lines[0] += f", {info.objective}"
    for position, classes in enumerate(info.class_names):
        datasets = [benchmark.streams[name][position].dataset for name in streams]
        counts = [count_outputs(objective, dataset.targets) for dataset in datasets]
        table = [
            ["id", *streams, "output" if objective.outputs_are_values else "class"]
        ]
        for label, name in classes.items():
            table.append(
                [str(label), *(str(n[label]) for n in counts), _printable(name)]
            )
        table.append(["", *(str(len(dataset)) for dataset in datasets), "(all)"])
        task = benchmark.train_stream[position].task_label
        lines += [
            "",
            f"Experience {position}: {info.names[position]} (task label {task})",
        ]
        lines += [f"  {line}" for line in text_table(table, range(1 + len(streams)))]
    lines += ["", "Sources"]
    for source in info.sources:
        file = source.file or "no file"
        lines.append(f"  {source.name}: {file}, {source.sha256[:12]}")
        lines += [f"    skipped {path}" for path in source.skipped]
    if info.notes:
        lines += ["", "Notes", *(f"  {note}" for note in info.notes)]
    return "\n".join(map(_printable, lines))


def contact_sheet(benchmark: Benchmark, path: str | os.PathLike[str]) -> Path:
    """Draw training images, as the network sees them, with their class names.

    It shows up to 30 classes of each of the first 50 experiences. Other objectives
    show ten images with their targets, and masks in a row below.

    :param path: The picture to write; its suffix, such as ``.png``, sets the format.
    """
    path, info = Path(path), benchmark.info
    if "tokenizer" in info.preprocessing:
        reason = "draws images, and this benchmark holds text"
        raise refusal("contact_sheet", reason, "list its classes with describe")
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg", ".pdf", ".svg"):
        remedy = "end the name in .png, .jpg, .pdf or .svg"
        raise refusal(str(path), "is not the name of a picture", remedy)
    figure, top = Figure(), 0.0
    axes = figure.add_axes((0, 0, 1, 1))
    for position, experience in enumerate(benchmark.train_stream[:_EXPERIENCES]):
        heading = _printable(f"{position}: {info.names[position]}")
        top += _HEADING
        axes.text(_MARGIN, top - 0.08, heading, weight="bold", parse_math=False)
        cells = _cells(experience.dataset.eval(), info, position)
        for cell, (image, caption) in enumerate(cells):
            x, y = _MARGIN + cell % _COLUMNS, top + _CELL_HEIGHT * (cell // _COLUMNS)
            box = x, x + _SIDE, y + _SIDE, y
            axes.imshow(image, extent=box, interpolation="nearest")
            name = _printable(caption)
            name = name if len(name) <= _CAPTION else f"{name[: _CAPTION - 1]}…"
            axes.text(
                x + _SIDE / 2, y + 1.05, name, ha="center", size=7, parse_math=False
            )
        top += _CELL_HEIGHT * math.ceil(len(cells) / _COLUMNS)
    figure.set_size_inches(_COLUMNS + _MARGIN, top + _MARGIN)
    axes.set(xlim=(0, _COLUMNS + _MARGIN), ylim=(top + _MARGIN, 0))
    axes.set_axis_off()
    with atomic_path(path) as temporary:
        figure.savefig(temporary, format=path.suffix[1:].lower(), dpi=110)
    return path


def _cells(dataset: Any, info: BenchmarkInfo, position: int) -> list[tuple[Any, str]]:
    """Choose an experience's pictures, as HxWx3 in [0, 1], and their captions."""
    names, objective = info.class_names[position], as_objective(info.objective)
    rows: Any = range(min(len(dataset), _COLUMNS))
    if objective.has_classes:  # As many of each class as fit a row, and at least one.
        labels = np.fromiter(dataset.targets, int)
        classes = np.unique(labels)[:_CLASSES]
        each = max(_COLUMNS // len(classes), 1)
        rows = [int(row) for c in classes for row in np.flatnonzero(labels == c)[:each]]
    images, masks = [], []
    for inputs, target, _ in map(dataset.__getitem__, rows):
        words = [names.get(label, "") for label in count_outputs(objective, [target])]
        if objective.outputs_are_values:
            words = [f"{value:.2g}" for value in target.tolist()]
        elif objective.per_pixel:
            words, colours = [], colormaps["tab10"](target.numpy() % 10)[..., :3]
            colours[target.numpy() == IGNORED] = 1
            masks.append((colours, "mask"))
        images.append((_picture(inputs.numpy(), info.preprocessing), ", ".join(words)))
    return images + masks


def _picture(inputs: np.ndarray, preprocessing: dict[str, Any]) -> np.ndarray:
    """Undo the normalisation and the order of the channels."""
    image = inputs.transpose(1, 2, 0)
    if "eval_transform" in preprocessing:  # Its normalisation is unknown.
        image = (image - image.min()) / (np.ptp(image) or 1)
    else:
        image = image * preprocessing["std"] + preprocessing["mean"]
    image = image[..., ::-1] if preprocessing.get("channel_order") == "BGR" else image
    return np.broadcast_to(image.clip(0, 1), (*image.shape[:2], 3))


def _printable(text: str) -> str:
    """Spell out control characters, which a file name could send to a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
