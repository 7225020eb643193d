"""Numbering a source's classes or outputs, and gathering its targets."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .._errors import refusal
from .sources.cache import Pixels
from .sources.images import IGNORED
from .sources.source import Source, sorted_classes


@dataclass(frozen=True)
class Outputs:
    """A source's outputs, and the targets of each of its parts.

    :param names: The name of each output id.
    :param strata: For each row, the class whose share subsets and splits keep.
        Objectives other than classification have a single one.
    :param targets: For each row, its class or its vector. Masks stay with the pixels.
    """

    names: dict[int, str]
    strata: list[np.ndarray]
    targets: list[np.ndarray]


def class_outputs(labels: list[list[str]], order: Sequence[str]) -> Outputs:
    """Number the classes that are present, first those of ``order``."""
    present = {name for part in labels for name in part}
    ordered = dict.fromkeys([*order, *sorted_classes(present)])
    names = dict(enumerate(name for name in ordered if name in present))
    ids = {name: label for label, name in names.items()}
    strata = [np.array([ids[name] for name in part], np.int64) for part in labels]
    return Outputs(names, strata, strata)


def vector_outputs(source: Source, labels: list[list[str]]) -> Outputs:
    """Read the targets of regression or multi-label classification."""
    vectors = [[json.loads(label) for label in part] for part in labels]
    width, *others = sorted({len(vector) for part in vectors for vector in part})
    if others:
        reason = f"has targets of {width} and of {others[-1]} values"
        raise refusal(source.name, reason, "give every sample equally many")
    if source.classes and len(source.classes) != width:
        reason = f"has {len(source.classes)} names in classes for {width} output(s)"
        raise refusal(source.name, reason, "name each output, or none")
    return Outputs(
        dict(enumerate(source.classes or map(str, range(width)))),
        [np.zeros(len(part), np.int64) for part in vectors],
        [np.array(part, np.float32).reshape(-1, width) for part in vectors],
    )


def mask_outputs(source: Source, parts: list[Pixels]) -> Outputs:
    """Find the classes in the masks. They keep their ids."""
    ids = sorted(set().union(*(mask_classes(p, range(len(p.array))) for p in parts)))
    if len(ids) < 2:
        reason = f"its masks hold fewer than two classes, since {IGNORED} is ignored"
        remedy = "number the classes 0, 1, ...: in a black and white mask, white is 1"
        raise refusal(source.name, reason, remedy)
    given = dict(enumerate(source.classes))
    strata = [np.zeros(len(part.array), np.int64) for part in parts]
    return Outputs({i: given.get(i, str(i)) for i in ids}, strata, strata)


def mask_classes(pixels: Pixels, rows: Sequence[int] | np.ndarray) -> set[int]:
    """Collect the class ids in the masks of some rows."""
    present = np.zeros(IGNORED + 1, bool)
    for row in rows:
        present[pixels.array[row, -1]] = True
    return set(np.flatnonzero(present[:IGNORED]).tolist())
