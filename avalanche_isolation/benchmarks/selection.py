"""Choosing a source's classes, and its rows for training, validation and test."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import RandomState

from .._errors import Problem, raise_any, refusal
from .info import SourceInfo
from .options import Options
from .sources.cache import Pixels, decode
from .sources.sampling import limit, split_off
from .sources.source import Source, digest, listed, sorted_classes


@dataclass(frozen=True)
class Portion:
    """Some rows of a pixel file, and each one's index into the source's classes."""

    pixels: Pixels
    rows: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True)
class Selection:
    """A decoded source, with a portion for each of its streams."""

    classes: tuple[str, ...]
    portions: dict[str, Portion]
    info: SourceInfo
    notes: tuple[str, ...]


def select(source: Source, wanted: Sequence[str] | None, options: Options) -> Selection:
    """Decode the ``wanted`` classes of a source and draw its portions."""
    splits = [split for split in (source.train, source.test) if split]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # For a dataset's random transforms.
        decoded = [
            decode(split, source.name, options.image_size, options.channels, wanted)
            for split in splits
        ]
    unreadable = {path: why for d in decoded for path, why in d.unreadable.items()}
    if not options.skip_unreadable:
        remedy = "repair, shrink or remove it, or pass skip_unreadable=True"
        raise_any(Problem(path, why, remedy) for path, why in unreadable.items())
    present = {name for part in decoded for name in part.labels}
    if not present:
        raise refusal(
            source.name, "has no readable image", "check its files and classes"
        )
    ordered = dict.fromkeys([*(wanted or source.classes), *sorted_classes(present)])
    classes = tuple(name for name in ordered if name in present)
    ids = {name: label for label, name in enumerate(classes)}
    labels = [np.array([ids[n] for n in part.labels], np.int64) for part in decoded]

    rows = _draw(source, labels[0], labels[-1], options)
    portions = {}
    for stream, chosen in rows.items():
        side = -1 if stream == "test" else 0
        portions[stream] = Portion(decoded[side].pixels, chosen, labels[side][chosen])
    notes = list(source.notes)
    if unreadable:
        notes.append(f"skipped {len(unreadable)} unreadable file(s)")
    for stream, portion in portions.items():
        if absent := sorted(set(ids.values()) - set(portion.labels.tolist())):
            notes.append(f"no {stream} image of {listed([classes[i] for i in absent])}")
    info = SourceInfo(
        source.name,
        source.file,
        source.sha256 or digest([(d.pixels.path.stem, d.labels) for d in decoded]),
        train=len(rows["train"]),
        valid=len(rows.get("valid", ())),
        test=len(rows["test"]),
        skipped=tuple(unreadable),
    )
    return Selection(
        classes, portions, info, tuple(f"{source.name}: {n}" for n in notes)
    )


def _draw(
    source: Source, train_labels: np.ndarray, test_labels: np.ndarray, options: Options
) -> dict[str, np.ndarray]:
    # A stream of random numbers for each choice, so that no option moves another.
    cut, train_draw, test_draw, valid_draw = (
        RandomState([options.seed, choice]) for choice in range(4)
    )
    train, test = np.arange(len(train_labels)), np.arange(len(test_labels))
    if source.test is None:
        train, test = split_off(train, train_labels, options.test_fraction, cut)
    raise_any(
        _too_low(source.name, "train_limit", options.train_limit, train_labels[train]),
        _too_low(source.name, "test_limit", options.test_limit, test_labels[test]),
    )
    rows = {
        "train": limit(train, train_labels, options.train_limit, train_draw),
        "test": limit(test, test_labels, options.test_limit, test_draw),
    }
    if options.validation:
        rows["train"], rows["valid"] = split_off(
            rows["train"], train_labels, options.validation, valid_draw
        )
    return rows


def _too_low(
    place: str, option: str, count: int | None, labels: np.ndarray
) -> Iterator[Problem]:
    classes = len(np.unique(labels))
    if count is not None and count < classes:
        reason = f"{option}={count} cannot hold its {classes} classes"
        yield Problem(place, reason, "raise the limit, or choose fewer classes")
