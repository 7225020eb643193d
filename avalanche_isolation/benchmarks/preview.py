"""Looking at a benchmark before training on it."""

from __future__ import annotations

import os
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure

from .._errors import refusal
from .._files import atomic_path
from .info import Benchmark, BenchmarkInfo
from .loading import batch_loader
from .sources.images import IGNORED

_COLUMNS = 10
_ROWS = 3
_EXPERIENCES = 50


def describe(benchmark: Benchmark) -> str:
    """List each experience's classes and counts, the sources, and any notes.

    The result is plain text: print it without Rich markup.
    """
    info = benchmark.info
    streams = [name for name in ("train", "valid", "test") if name in benchmark.streams]
    shape = "x".join(map(str, info.input_shape))
    if "tokenizer" in info.preprocessing:
        shape = f"of up to {shape} tokens from {info.preprocessing['tokenizer']}"
    lines = [
        f"{len(info.names)} experience(s), {info.scenario} scenario, inputs {shape}"
    ]
    if info.objective != "classification":
        lines[0] += f", {info.objective}"
    for position, classes in enumerate(info.class_names):
        experiences = [benchmark.streams[name][position] for name in streams]
        datasets = [experience.dataset for experience in experiences]
        counts = [_counts(dataset, info.objective) for dataset in datasets]
        table = [
            ("id", streams, "output" if info.objective == "regression" else "class")
        ]
        for label, name in classes.items():
            table.append((str(label), [str(count[label]) for count in counts], name))
        table.append(("", [str(len(dataset)) for dataset in datasets], "(all)"))
        task = experiences[0].task_label
        lines += [
            "",
            f"Experience {position}: {info.names[position]} (task label {task})",
        ]
        for first, cells, last in table:
            lines.append(f"{first:>6}{''.join(f'{c:>8}' for c in cells)}  {last}")
    lines += ["", "Sources"]
    for source in info.sources:
        lines.append(
            f"  {source.name}: {source.file or 'no file'}, {source.sha256[:12]}"
        )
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
    shown = benchmark.train_stream[:_EXPERIENCES]
    picks = [
        _cells(e.dataset.eval(), info, position) for position, e in enumerate(shown)
    ]
    # In inches: a heading for each experience, and a caption under each image.
    height = sum(0.35 + 1.2 * -(-len(rows) // _COLUMNS) for rows in picks) + 0.1
    figure = Figure(figsize=(_COLUMNS + 0.1, height))
    axes = figure.add_axes((0, 0, 1, 1))
    top = 0.0
    for position, rows in enumerate(picks):
        heading = _printable(f"{position}: {info.names[position]}")
        axes.text(0.1, top + 0.27, heading, weight="bold", parse_math=False)
        for cell, (image, caption) in enumerate(rows):
            x, y = 0.1 + cell % _COLUMNS, top + 0.35 + 1.2 * (cell // _COLUMNS)
            axes.imshow(image, extent=(x, x + 0.9, y + 0.9, y), interpolation="nearest")
            name = _printable(caption)
            name = name if len(name) <= 15 else f"{name[:14]}…"
            axes.text(x + 0.45, y + 1.05, name, ha="center", size=7, parse_math=False)
        top += 0.35 + 1.2 * -(-len(rows) // _COLUMNS)
    axes.set(xlim=(0, _COLUMNS + 0.1), ylim=(height, 0))
    axes.set_axis_off()
    with atomic_path(path) as temporary:
        figure.savefig(temporary, format=path.suffix[1:].lower(), dpi=110)
    return path


def _counts(dataset: Any, objective: str) -> Counter[int]:
    """Count the samples that have each class, or a value for each output."""
    if objective == "classification":
        return Counter(dataset.targets)
    counts: Counter[int] = Counter()
    for _, y, _ in batch_loader(dataset.eval(), batch_size=64, shuffle=False) or ():
        if objective == "segmentation":
            counts.update(label for mask in y for label in np.unique(mask).tolist())
        else:
            present = y if objective == "multilabel" else torch.ones_like(y)
            counts.update(present.nonzero()[:, 1].tolist())
    return counts


def _cells(dataset: Any, info: BenchmarkInfo, position: int) -> list[tuple[Any, str]]:
    """Choose an experience's pictures, as HxWx3 in [0, 1], and their captions."""
    names = info.class_names[position]
    rows = list(range(min(len(dataset), _COLUMNS)))
    if info.objective == "classification":
        rows = _examples(np.fromiter(dataset.targets, int))
    images: list[tuple[Any, str]] = []
    masks = []
    mean, std = (
        torch.tensor(info.preprocessing[key]).reshape(-1, 1, 1)
        for key in ("mean", "std")
    )
    for row in rows:
        inputs, target, _ = dataset[row]
        image = inputs * std + mean
        if "eval_transform" in info.preprocessing:  # Its normalisation is unknown.
            image = (inputs - inputs.min()) / (inputs.max() - inputs.min() + 1e-9)
        image = torch.clamp(image, 0, 1).expand(3, -1, -1).permute(1, 2, 0)
        if info.objective == "classification":
            words = [names[target]]
        elif info.objective == "regression":
            words = [f"{value:.2g}" for value in target.tolist()]
        elif info.objective == "multilabel":
            words = [name for output, name in names.items() if target[output]]
        else:
            words, colours = [], colormaps["tab10"](target.numpy() % 10)[..., :3]
            colours[target.numpy() == IGNORED] = 1
            masks.append((colours, "mask"))
        images.append((image, ", ".join(words)))
    return images + masks


def _examples(labels: np.ndarray) -> list[int]:
    """Pick as many images of each class as fit a row, and at least one."""
    classes = np.unique(labels)[: _COLUMNS * _ROWS]
    each = max(_COLUMNS // len(classes), 1)
    return [int(row) for c in classes for row in np.flatnonzero(labels == c)[:each]]


def _printable(text: str) -> str:
    """Spell out control characters, which a file name could send to a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
