"""Cutting decoded sources into experiences, and numbering their classes."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import RandomState
from PIL import Image

from .._errors import Problem, raise_any
from .catalog import Stream
from .info import Benchmark, BenchmarkInfo
from .loading import ImageDataset, Renderer
from .options import Options
from .selection import Selection
from .sources.cache import Pixels, decode
from .sources.source import Split, digest, listed, sorted_classes


@dataclass(frozen=True)
class _Part:
    """One experience: the ``turn``-th of a source, with some of its classes."""

    name: str
    selection: Selection
    classes: list[int]
    variant: str
    turn: int

    @property
    def class_names(self) -> list[str]:
        return [self.selection.classes[index] for index in self.classes]


def assemble(
    selections: Sequence[Selection],
    splits: Sequence[int],
    recipe: Stream,
    options: Options,
) -> Benchmark:
    """Build the benchmark; each view of source i gives ``splits[i]`` experiences."""
    raise_any(*map(_split_problems, selections, splits))
    parts = [
        part
        for selection, count in zip(selections, splits, strict=True)
        for part in _parts(selection, count, recipe.variants)
    ]
    if recipe.interleaved:
        parts.sort(key=lambda part: part.turn)
    parts = [parts[position] for position in options.positions(len(parts))]
    raise_any(*map(_empty_problems, parts))

    notes = [note for selection in selections for note in selection.notes]
    if options.scenario == "domain" and max(splits) == 1:
        shared = sorted_classes(name for part in parts for name in part.class_names)
        ids = [[shared.index(name) for name in part.class_names] for part in parts]
        for selection in selections:
            if absent := [name for name in shared if name not in selection.classes]:
                notes.append(f"{selection.info.name}: no image of {listed(absent)}")
    else:
        ids, start = [], 0
        for part in parts:
            ids.append(list(range(start, start + len(part.classes))))
            start += len(part.classes) if options.scenario == "class" else 0
    for note in notes:
        warnings.warn(note, stacklevel=4)

    mean, deviation = recipe.normalisation
    channels, size = int(options.channels), int(options.image_size)
    info = BenchmarkInfo(
        scenario=options.scenario,
        names=tuple(part.name for part in parts),
        class_names=tuple(
            dict(sorted(zip(own, part.class_names, strict=True)))
            for own, part in zip(ids, parts, strict=True)
        ),
        preprocessing={
            "crop": "central square",
            "resize": "bicubic",
            "image_size": size,
            "channels": channels,
            "mean": mean,
            "std": deviation,
        },
        input_shape=(channels, size, size),
        sources=tuple(selection.info for selection in selections),
        notes=tuple(notes),
    )
    datasets = {
        stream: [
            _dataset(part, stream, ids[position], position, recipe, options)
            for position, part in enumerate(parts)
        ]
        for stream in selections[0].portions
    }
    return Benchmark(info, datasets)


def _split_problems(selection: Selection, count: int) -> Iterator[Problem]:
    classes = len(selection.classes)
    if count > classes:
        reason = f"its {classes} classes cannot fill {count} experiences"
        yield Problem(selection.info.name, reason, f"ask for at most {classes}")


def _empty_problems(part: _Part) -> Iterator[Problem]:
    for stream, portion in part.selection.portions.items():
        if not np.isin(portion.labels, part.classes).any():
            remedy = "add images, or raise the limits"
            yield Problem(part.name, f"has no {stream} image", remedy)


def _parts(
    selection: Selection, count: int, variants: Sequence[str]
) -> Iterator[_Part]:
    groups = np.array_split(np.arange(len(selection.classes)), count)
    views = [(variant, group) for variant in variants for group in groups]
    numbered = len(views) > len(set(variants))
    for turn, (variant, group) in enumerate(views):
        name = selection.info.name
        name += "" if variant == "plain" else f" {variant}"
        name += f" {turn + 1}" if numbered else ""
        yield _Part(name, selection, group.tolist(), variant, turn)


def _dataset(
    part: _Part,
    stream: str,
    ids: list[int],
    position: int,
    recipe: Stream,
    options: Options,
) -> ImageDataset:
    portion = part.selection.portions[stream]
    mean, deviation = recipe.normalisation
    renderer = Renderer(
        portion.pixels,
        scale=1 / (255 * deviation),
        offset=-mean / deviation,
        augment=stream == "train" and options.augment,
    )
    if part.variant == "permuted":
        random = RandomState([options.seed, 4, part.turn])
        order = random.permutation(options.image_size**2)
        renderer = replace(renderer, permutation=order)
    elif part.variant == "inverted":
        renderer = replace(
            renderer, scale=-renderer.scale, offset=(1 - mean) / deviation
        )
    elif part.variant == "rotated":
        renderer = replace(renderer, pixels=_rotated(portion.pixels, part.name))
    renumbered = np.full(len(part.selection.classes), -1, np.int64)
    renumbered[part.classes] = ids
    labels = renumbered[portion.labels]
    own = labels >= 0
    task = position if options.scenario == "task" else 0
    dataset = ImageDataset.of(renderer, portion.rows[own], labels[own], task)
    return dataset if stream == "train" else dataset.eval()


def _rotated(pixels: Pixels, title: str) -> Pixels:
    """Turn each image by its own angle, the same for every seed and epoch."""
    count, channels, size, _ = pixels.array.shape
    angles = RandomState(0).uniform(0, 45, count)

    def samples() -> Iterator[tuple[Image.Image, str]]:
        for planes, angle in zip(pixels.array, angles, strict=True):
            image = Image.fromarray(planes[0] if channels == 1 else np.dstack(planes))
            yield image.rotate(angle, Image.Resampling.BILINEAR), ""

    split = Split(samples, count, digest("rotated", pixels.path.name))
    return decode(split, title, size, channels).pixels
