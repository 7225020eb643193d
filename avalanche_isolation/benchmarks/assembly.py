"""Cutting decoded sources into experiences, and numbering their classes."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.random import RandomState
from PIL import Image

from .._errors import Problem, raise_any, refusal
from .catalog import TURNED, Stream
from .datasets import Rows, StreamDataset
from .info import Benchmark, BenchmarkInfo
from .options import Options
from .preparation import alteration, image_preprocessing, scaling
from .rendering import Renderer
from .selection import Portion, Selection
from .sources.cache import Pixels, decode
from .sources.images import Format
from .sources.source import Split, digest, listed, sorted_classes
from .tokens import Tokenizer

_MAX_SAMPLES = 200_000_000  # Each takes about 30 bytes of row numbers and labels.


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
        return [self.selection.names[index] for index in self.classes]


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
    raise_any(*(_empty_problems(part, options) for part in parts))
    portions = [p for selection in selections for p in selection.portions.values()]
    total = len(recipe.variants) * sum(len(portion.rows) for portion in portions)
    if total > _MAX_SAMPLES:
        reason = f"would hold {total:,} samples, and the limit is {_MAX_SAMPLES:,}"
        raise refusal("the stream", reason, "lower n_experiences or train_limit")

    notes = [note for selection in selections for note in selection.notes]
    ids = _class_ids(parts, selections, max(splits) > 1, options, notes)
    tokenizer = None
    if options.tokenizer is None:
        preprocessing = _image_preprocessing(selections, recipe, options)
    else:
        tokenizer = options.text_reader()
        preprocessing = tokenizer.preprocessing
    if backbone := options.backbone:
        preprocessing |= {"backbone": backbone.name, "revision": backbone.revision}
    if options.earlier:
        preprocessing = _continued(options.earlier.preprocessing, preprocessing)
    datasets = {
        stream: [
            _dataset(part, stream, ids[position], position, recipe, options, tokenizer)
            for position, part in enumerate(parts)
        ]
        for stream in selections[0].portions
    }
    for part, *own in zip(parts, *datasets.values(), strict=True):
        if count := sum(map(altered, own)):
            said = alteration(count, sum(map(len, own)), preprocessing)
            notes.append(f"{part.name}: {said}")
    for note in notes:
        warnings.warn(note, stacklevel=4)
    first = datasets["train"][0]
    shape = (tokenizer.max_length,) if tokenizer else _input_shape(first, options)
    info = BenchmarkInfo(
        scenario=options.scenario,
        names=tuple(part.name for part in parts),
        class_names=tuple(
            dict(sorted(zip(own, part.class_names, strict=True)))
            for own, part in zip(ids, parts, strict=True)
        ),
        preprocessing=preprocessing,
        input_shape=shape,
        sources=tuple(selection.info for selection in selections),
        notes=tuple(notes),
        objective=options.objective,
    )
    return Benchmark(info, datasets)


def altered(dataset: Any) -> int:
    """How many of an experience's texts were cut, or images stretched."""
    return int(dataset.direct.renderer.altered[dataset.direct.rows].sum())


def _continued(stored: Mapping[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """A model's preprocessing, with the bit depths of one more source."""
    depths = {*stored.get("bit_depths", ()), *own.get("bit_depths", ())}
    return {**stored, **own} | ({"bit_depths": sorted(depths)} if depths else {})


def _normalisation(recipe: Stream, options: Options) -> tuple[Any, Any]:
    if options.earlier:
        stored = options.earlier.preprocessing
        return stored["mean"], stored["std"]
    own = options.backbone
    return (list(own.mean), list(own.std)) if own else recipe.normalisation


def _image_preprocessing(
    selections: Sequence[Selection], recipe: Stream, options: Options
) -> dict[str, Any]:
    described = image_preprocessing(options.form, *_normalisation(recipe, options))
    if depths := {selection.info.bit_depth or 8 for selection in selections} - {8}:
        described["bit_depths"] = sorted(depths)
    if (transform := options.eval_transform) is not None:
        name = getattr(transform, "__name__", None) or repr(transform)
        described["eval_transform"] = " ".join(name.split())
    return described


def _input_shape(dataset: StreamDataset, options: Options) -> tuple[int, ...]:
    """The shape of a test image. One image tries the user's transforms."""
    if not options.transforms:
        return options.form.channels, *options.form.size
    with torch.random.fork_rng(devices=[]):
        train, test = (tuple(d[0][0].shape) for d in (dataset.train(), dataset.eval()))
    if train[0] != test[0] or (train != test and options.eval_transform is None):
        reason = f"it gives inputs of shape {train}, and test inputs have {test}"
        remedy = "give a matching eval_transform, or set image_size and channels"
        raise refusal("train_transform", reason, remedy)
    return test


def _class_ids(
    parts: Sequence[_Part],
    selections: Sequence[Selection],
    split: bool,
    options: Options,
    notes: list[str],
) -> list[list[int]]:
    """Number each part's classes. A class that a domain lacks is added to ``notes``."""
    if options.objective != "classification":
        if options.scenario == "domain":
            raise_any(_domain_problems(selections, options.objective))
        return [part.classes for part in parts]
    if options.scenario == "domain" and (earlier := options.earlier):
        known = {name: index for index, name in earlier.names.items()}
        new = [name for part in parts for name in part.class_names if name not in known]
        known |= {name: index for index, name in enumerate(new, earlier.following)}
        return [[known[name] for name in part.class_names] for part in parts]
    if options.scenario == "domain" and not split:
        shared = sorted_classes(name for part in parts for name in part.class_names)
        for selection in selections:
            if absent := [name for name in shared if name not in selection.classes]:
                name = selection.info.name
                notes.append(f"{name}: no {options.noun} of {listed(absent)}")
        return [[shared.index(name) for name in part.class_names] for part in parts]
    ids, start = [], options.earlier.following if options.earlier else 0
    for part in parts:
        ids.append(list(range(start, start + len(part.classes))))
        start += len(part.classes) if options.scenario == "class" else 0
    return ids


def _split_problems(selection: Selection, count: int) -> Iterator[Problem]:
    classes = len(selection.classes)
    if count > classes:
        reason = f"its {classes} classes cannot fill {count} experiences"
        yield Problem(selection.info.name, reason, f"ask for at most {classes}")


def _empty_problems(part: _Part, options: Options) -> Iterator[Problem]:
    for stream, portion in part.selection.portions.items():
        present = len(portion.rows) > 0
        if options.objective == "classification":
            present = bool(np.isin(portion.targets, part.classes).any())
        if not present:
            remedy = f"add {options.noun}s, or raise the limits"
            yield Problem(part.name, f"has no {stream} {options.noun}", remedy)


def _domain_problems(
    selections: Sequence[Selection], objective: str
) -> Iterator[Problem]:
    """Check that domains agree on their outputs. Masks may each lack some classes."""
    shared: dict[int, str] = {}
    for selection in selections:
        names = selection.names
        clash = any(shared.setdefault(i, name) != name for i, name in names.items())
        if clash or (objective != "segmentation" and names != selections[0].names):
            reason = (
                f"its outputs, {listed(selection.classes)}, are not the other domains'"
            )
            remedy = "give all sources the same outputs, or use scenario='task'"
            yield Problem(selection.info.name, reason, remedy)


def _parts(
    selection: Selection, count: int, variants: Sequence[str]
) -> Iterator[_Part]:
    groups = np.array_split(list(selection.names), count)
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
    tokenizer: Tokenizer | None,
) -> StreamDataset:
    portion = part.selection.portions[stream]
    rows, targets = portion.rows, portion.targets
    if options.objective == "classification":
        renumbered = np.full(len(part.selection.classes), -1, np.int64)
        renumbered[part.classes] = ids
        own = renumbered[targets] >= 0
        rows, targets = rows[own], renumbered[targets][own]
    task = options.earlier.label if options.earlier else 0
    task = int(options.first_label) + position if options.scenario == "task" else task
    if isinstance(portion.inputs, Pixels):
        renderer = _renderer(portion, part, recipe, options)
        own_rows = Rows(
            renderer if stream == "train" else renderer.plain(), rows, targets, task
        )
        dataset = StreamDataset.of(own_rows, options.objective)
    else:
        assert tokenizer is not None
        tokens = tokenizer.tokens(part.name, [portion.inputs[row] for row in rows])
        own_rows = Rows(tokens, np.arange(len(rows)), targets, task)
        dataset = StreamDataset.of(own_rows, options.objective, tokens.padding.join)
    return dataset if stream == "train" else dataset.eval()


def _renderer(
    portion: Portion, part: _Part, recipe: Stream, options: Options
) -> Renderer:
    assert isinstance(portion.inputs, Pixels)
    mean, deviation = _normalisation(recipe, options)
    renderer = Renderer(
        portion.originals or portion.inputs,
        *scaling(mean, deviation),
        options.form.stretches(portion.inputs.aspects) & (not options.transforms),
        augment=options.augment,
        masks=options.objective == "segmentation",
    )
    if part.variant == "permuted":
        random = RandomState([options.seed, 4, part.turn])
        order = random.permutation(math.prod(options.form.size))
        renderer = replace(renderer, permutation=order)
    elif part.variant == "inverted":
        scale, offset = scaling(1 - np.array(mean), -np.array(deviation))
        renderer = replace(renderer, scale=scale, offset=offset)
    elif part.variant == "rotated":
        renderer = replace(renderer, pixels=_rotated(portion.inputs, part.name))
    elif part.variant.startswith(TURNED):
        renderer = replace(renderer, angle=float(part.variant.removeprefix(TURNED)))
    return renderer


def _rotated(pixels: Pixels, title: str) -> Pixels:
    """Turn each image by its own angle, the same for every seed and epoch."""
    count, channels, height, width = pixels.array.shape
    angles = RandomState(0).uniform(0, 45, count)

    def samples() -> Iterator[tuple[Image.Image, str]]:
        for planes, angle in zip(pixels.array, angles, strict=True):
            image = Image.fromarray(planes[0] if channels == 1 else np.dstack(planes))
            yield image.rotate(angle, Image.Resampling.BILINEAR), ""

    split = Split(samples, count, digest("rotated", pixels.path.name))
    return decode(split, title, Format((height, width), channels)).pixels
