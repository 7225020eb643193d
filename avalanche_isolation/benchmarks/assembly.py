"""Cutting sources into experiences, and numbering their classes."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import RandomState

from .._errors import Problem, raise_any, refusal
from ..models.backbones import load_tokenizer
from ..models.sequences.formats import PromptFormat, WordFormat
from .catalog import TURNED
from .datasets import Rows, StreamDataset
from .info import Benchmark, BenchmarkInfo
from .options import Options
from .preparation import alteration, image_preprocessing, scaling
from .rendering import Renderer, rotated
from .selection import Selection, select
from .sequences import Sequences, answer_notes, tag_ids
from .sources.source import listed, sorted_classes
from .tokens import Tokenizer, Tokens, as_tokenizer

_MAX_SAMPLES = 200_000_000  # Each takes about 30 bytes of row numbers and labels.
_PERMUTING = 4  # Names its random numbers. Those of 0 to 3 choose the rows.
_Reader = Tokenizer | PromptFormat | WordFormat


class _Experience(NamedTuple):
    """The ``turn``-th experience of a source: one variant of some of its classes."""

    name: str
    selection: Selection
    classes: dict[int, str]
    variant: str
    turn: int


def assemble(options: Options, problems: Sequence[Problem] = ()) -> Benchmark:
    """Check the options, beside any known ``problems``, and make the benchmark."""
    selections = select(options, [*problems, *options.problems()])
    experiences = _experiences(selections, options)
    notes = [note for selection in selections for note in selection.notes]
    ids = _class_ids(experiences, options)
    if options.scenario == "domain" and not options.goal.per_token:
        notes += _compare_domains(selections, options)
    tokenizer, preprocessing = _preprocessing(selections, options)

    datasets: dict[str, list[StreamDataset]] = {s: [] for s in selections[0].portions}
    for position, (experience, own) in enumerate(zip(experiences, ids, strict=True)):
        task = options.earlier.label
        if options.scenario == "task":
            task = int(options.first_label) + position
        for stream, (contents, *_) in experience.selection.portions.items():
            rows, targets = _own_rows(experience, stream, own, options)
            if tokenizer:
                inputs: Any = _tokens(tokenizer, experience, stream, rows, own)
                rows = np.arange(len(rows))
            else:
                inputs = _renderer(contents.inputs, experience, preprocessing, options)
            samples, training = Rows(inputs, rows, targets, task), stream == "train"
            datasets[stream].append(StreamDataset.of(samples, options.goal, training))
        newest = [made[-1] for made in datasets.values()]
        if count := sum(map(altered, newest)):
            said = alteration(count, sum(map(len, newest)), preprocessing)
            notes.append(f"{experience.name}: {said}")
        if options.goal.per_token:
            parts: Any = [dataset.direct.renderer for dataset in newest]  # type: ignore[union-attr]
            notes += [f"{experience.name}: {note}" for note in answer_notes(parts)]
    for note in notes:
        warnings.warn(note, stacklevel=3)
    first = datasets["train"][0]
    info = BenchmarkInfo(
        scenario=options.scenario,
        names=tuple(experience.name for experience in experiences),
        class_names=tuple(
            dict(sorted(zip(own, experience.classes.values(), strict=True)))
            for own, experience in zip(ids, experiences, strict=True)
        ),
        preprocessing=preprocessing,
        input_shape=(preprocessing["max_length"],)
        if tokenizer
        else _shape(first, options),
        sources=tuple(selection.info for selection in selections),
        notes=tuple(notes),
        objective=options.objective,
    )
    return Benchmark(info, datasets)


def _tokens(
    tokenizer: _Reader, experience: _Experience, stream: str, rows: Any, ids: list[int]
) -> Tokens | Sequences:
    contents = experience.selection.portions[stream].contents
    texts = [contents.inputs[row] for row in rows]
    if isinstance(tokenizer, Tokenizer):
        return tokenizer.tokens(experience.name, texts)
    tags = dict(zip(experience.classes.values(), ids, strict=True))
    return Sequences.of(tokenizer, texts, (contents.labels[row] for row in rows), tags)


def altered(dataset: Any) -> int:
    """How many of an experience's texts were cut, or images stretched."""
    return int(dataset.direct.renderer.altered[dataset.direct.rows].sum())


def _experiences(selections: list[Selection], options: Options) -> list[_Experience]:
    """Share out each source's classes, once for each variant, in the stream's order."""
    made, problems, variants = [], [], options.recipe.variants
    counts = options.for_each_source("splits")
    for selection, count in zip(selections, counts, strict=True):
        names, title = selection.names, selection.info.name
        if count > max(len(names), 1):
            reason = f"its {len(names)} classes cannot fill {count} experiences"
            problems.append(Problem(title, reason, f"ask for at most {len(names)}"))
        views = list(product(variants, np.array_split(list(names), count)))
        for turn, (variant, group) in enumerate(views):
            name = title if variant == "plain" else f"{title} {variant}"
            name += f" {turn + 1}" if len(views) > len(set(variants)) else ""
            classes = {label: names[label] for label in group.tolist()}
            made.append(_Experience(name, selection, classes, variant, turn))
    raise_any(problems)
    if options.recipe.interleaved:
        made.sort(key=lambda experience: experience.turn)
    made = options.ordered(made)
    raise_any(*(_empty_problems(experience, options) for experience in made))
    portions = [p for selection in selections for p in selection.portions.values()]
    if (total := len(variants) * sum(len(p.rows) for p in portions)) > _MAX_SAMPLES:
        reason = f"would hold {total:,} samples, and the limit is {_MAX_SAMPLES:,}"
        raise refusal("the stream", reason, "lower n_experiences or train_limit")
    return made


def _empty_problems(experience: _Experience, options: Options) -> Iterator[Problem]:
    for stream in experience.selection.portions:
        if not len(_own_rows(experience, stream, [*experience.classes], options)[0]):
            reason = f"has no {stream} {options.modality}"
            remedy = f"add {options.modality}s, or raise the limits"
            yield Problem(experience.name, reason, remedy)


def _own_rows(
    experience: _Experience, stream: str, ids: list[int], options: Options
) -> tuple[np.ndarray, np.ndarray]:
    """An experience's rows, and their targets, with ``ids`` for its classes."""
    _, rows, targets = experience.selection.portions[stream]
    if not options.goal.has_classes:
        return rows, targets
    renumbered = np.full(len(experience.selection.names), -1, np.int64)
    renumbered[list(experience.classes)] = ids
    own = renumbered[targets] >= 0
    return rows[own], renumbered[targets[own]]


def _class_ids(experiences: list[_Experience], options: Options) -> list[list[int]]:
    """Number each experience's classes, as the scenario asks."""
    earlier, each = options.earlier, [experience.classes for experience in experiences]
    if options.goal.per_token:
        every = [name for own in each for name in own.values()]
        shared = options.scenario == "domain"
        numbered = [
            tag_ids(every if shared else own.values(), earlier.names) for own in each
        ]
        return [
            [ids[n] for n in own.values()]
            for ids, own in zip(numbered, each, strict=True)
        ]
    if not options.goal.has_classes:
        return [list(classes) for classes in each]
    split = max(options.for_each_source("splits")) > 1
    if options.scenario == "domain" and (earlier.following or not split):
        known = {name: label for label, name in earlier.names.items()}
        new = [name for own in each for name in own.values() if name not in known]
        in_order = new if earlier.following else sorted_classes(new)
        known |= {name: label for label, name in enumerate(in_order, earlier.following)}
        return [[known[name] for name in classes.values()] for classes in each]
    ids, start = [], earlier.following
    for classes in each:
        ids.append(list(range(start, start + len(classes))))
        start += len(classes) if options.scenario == "class" else 0
    return ids


def _compare_domains(selections: list[Selection], options: Options) -> list[str]:
    """Note the classes that a domain lacks. Other outputs must be the same in all.

    Masks may each lack some classes, but must name them alike.
    """
    every = sorted_classes(name for s in selections for name in s.names.values())
    notes, problems, shared = [], [], dict[int, str]()
    for names, _, info, _ in selections:
        if options.goal.has_classes:
            absent = [name for name in every if name not in names.values()]
            if absent and max(options.for_each_source("splits")) == 1:
                notes.append(f"{info.name}: no {options.modality} of {listed(absent)}")
            continue
        clash = any(shared.setdefault(i, name) != name for i, name in names.items())
        if clash or not (options.goal.per_pixel or names == selections[0].names):
            outputs = listed(list(names.values()))
            reason = f"its outputs, {outputs}, are not the other domains'"
            remedy = "give all sources the same outputs, or use scenario='task'"
            problems.append(Problem(info.name, reason, remedy))
    raise_any(problems)
    return notes


def _preprocessing(
    selections: list[Selection], options: Options
) -> tuple[_Reader | None, dict[str, Any]]:
    """Any tokenizer, and how inputs are prepared. A trained model's way goes on."""
    stored, backbone = options.earlier.preprocessing, options.backbone
    tokenizer: _Reader | None = None
    if options.goal.per_token:
        tokenizer = _sequence_format(options)
        own = dict(tokenizer.rules)
    elif options.modality == "text":
        rules = stored or (vars(backbone) if backbone else {})
        tokenizer = as_tokenizer(options.tokenizer, options.max_length, rules)
        own = tokenizer.preprocessing
    else:
        scale: Any = options.recipe.normalisation
        if stored:
            scale = stored["mean"], stored["std"]
        elif backbone:
            scale = list(backbone.mean), list(backbone.std)
        own = image_preprocessing(options.form, *scale)
    depths = {selection.info.bit_depth or 8 for selection in selections} - {8}
    if depths := depths.union(stored.get("bit_depths", ())):
        own["bit_depths"] = sorted(depths)
    if (transform := options.eval_transform) is not None:
        name = getattr(transform, "__name__", None) or repr(transform)
        own["eval_transform"] = " ".join(name.split())
    if backbone:
        own |= {"backbone": backbone.name, "revision": backbone.revision}
    return tokenizer, {**stored, **own}


def _sequence_format(options: Options) -> PromptFormat | WordFormat:
    tokenizer, generates = options.tokenizer, options.goal.generates
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_tokenizer(os.path.expanduser(tokenizer))
    if stored := options.earlier.preprocessing:
        return (PromptFormat if generates else WordFormat)(tokenizer, stored)
    given = options.backbone, tokenizer, options.max_length
    if generates:
        return PromptFormat.of(*given, options.max_answer_length)
    return WordFormat.of(*given)


def _shape(dataset: StreamDataset, options: Options) -> tuple[int, ...]:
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


def _renderer(
    pixels: Any, experience: _Experience, rules: dict[str, Any], options: Options
) -> Renderer:
    form, variant = options.form, experience.variant
    mean, std = np.array(rules["mean"]), np.array(rules["std"])
    stretched = form.stretches(pixels.aspects) & (not options.transforms)
    permutation, angle = None, 0.0
    if variant == "permuted":
        random = RandomState([options.seed, _PERMUTING, experience.turn])
        permutation = random.permutation(math.prod(form.size))
    elif variant == "inverted":
        mean, std = 1 - mean, -std
    elif variant == "rotated":
        pixels = rotated(pixels, experience.name)
    elif variant.startswith(TURNED):
        angle = float(variant.removeprefix(TURNED))
    scale, offset = scaling(mean, std)
    changes = permutation, angle, options.augment, form.masks
    return Renderer(pixels, scale, offset, stretched, *changes)
