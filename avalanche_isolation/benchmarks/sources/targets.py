"""Checking targets against the objective, and numbering a source's outputs.

A reader yields ``(image, label)`` for every objective, where ``label`` is a string:
a class name, or a vector of targets as JSON. A mask travels with its image instead.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..._errors import IsolationError, refusal
from ...subnets import objectives
from ...subnets.objectives import Objective
from .images import IGNORED, Masked
from .source import Source, class_name, sorted_classes

#: The name of each output id, and for each split the targets of its rows.
Outputs = tuple[dict[int, str], list[np.ndarray]]
_LARGEST = 1e38  # Targets become float32, which holds little more.


def name_of(objective: Objective) -> str:
    """What the user calls an objective."""
    return objectives.describe_objective(objective)["name"]


def labelled(
    place: str, objective: Objective, image: Any, target: Any, names: Sequence[str] = ()
) -> tuple[Any, str]:
    """Pair an image with its checked target.

    :param names: The name of each class id, for classification.
    """
    if objective.has_classes and isinstance(target, str):
        return image, class_name(target)
    values = np.asarray(target)
    if objective.per_pixel:
        if values.ndim < 2:
            raise _unsuited(place, objective, values[None])
        return Masked(image, values), ""
    check_targets(place, objective, values[None])
    if not objective.has_classes:
        return image, json.dumps(values.astype(float).ravel().tolist())
    label = values.item()
    if isinstance(label, bytes):
        label = label.decode(errors="backslashreplace")
    if not isinstance(label, str):
        label = names[int(label)] if 0 <= label < len(names) else int(label)
    return image, class_name(label)


def check_targets(place: str, objective: Objective, targets: np.ndarray) -> None:
    """Refuse targets, one in each row, that do not suit the objective."""
    if targets.dtype.kind == "f" and not (abs(targets.astype(float)) < _LARGEST).all():
        reason = "has a target that is NaN or infinite"
        raise refusal(place, reason, "correct or remove those samples")
    likeliest = _likeliest_objective(targets)
    if likeliest is None or likeliest.per_pixel != objective.per_pixel:
        suits = False
    elif objective.targets_are_class_ids:
        suits = likeliest.targets_are_class_ids
    else:
        numbers = targets.dtype.kind in "biuf"
        suits = numbers and (objective.outputs_are_values or _binary(targets))
    if not suits:
        raise _unsuited(place, objective, targets)


def _unsuited(place: str, objective: Objective, targets: np.ndarray) -> IsolationError:
    """Build the refusal of ``targets``, with the objective that would suit them."""
    likeliest = _likeliest_objective(targets) or objective
    if targets.dtype.kind not in "biuf":
        found = "are not numbers"
    elif targets.size != len(targets):
        found = f"have the shape {targets.shape[1:]}"
    else:
        found = (
            "are single whole numbers" if _whole(targets) else "are not whole numbers"
        )
    if objective.has_classes:
        needed = "one whole number or name"
        if likeliest != objective and not likeliest.per_pixel and _binary(targets):
            needed += " (argmax turns one-hot rows into that)"
    elif objective.per_pixel:
        needed = f"an HxW mask of class ids, with {IGNORED} for ignored pixels"
    elif objective.outputs_are_values:
        needed = "one number or a vector of numbers"
    else:
        needed = "a vector of zeros and ones"
    other = f"pass objective={name_of(likeliest)!r}, or " * (likeliest != objective)
    reason = f"its targets {found}, unfit for {name_of(objective)}"
    return refusal(place, reason, f"{other}give each sample {needed}")


def _likeliest_objective(targets: np.ndarray) -> Objective | None:
    first = np.asarray(targets[0])
    if targets.dtype.kind in "SU" and first.size == 1:
        return objectives.Classification()
    if targets.dtype.kind not in "biuf" or first.size == 0:
        return None
    if first.squeeze().ndim >= 2:
        return objectives.Segmentation()
    if first.size > 1:
        return objectives.MultiLabel() if _binary(targets) else objectives.Regression()
    return objectives.Classification() if _whole(targets) else objectives.Regression()


def _whole(targets: np.ndarray) -> bool:
    return targets.dtype.kind != "f" or bool((targets == np.trunc(targets)).all())


def _binary(targets: np.ndarray) -> bool:
    return bool(((targets == 0) | (targets == 1)).all())


def class_outputs(labels: list[list[str]], order: Sequence[str]) -> Outputs:
    """Number the classes that are present, first those of ``order``."""
    present = {name for split in labels for name in split}
    ordered = dict.fromkeys([*order, *sorted_classes(present)])
    names = dict(enumerate(name for name in ordered if name in present))
    ids = {name: label for label, name in names.items()}
    return names, [
        np.array([ids[name] for name in split], np.int64) for split in labels
    ]


def vector_outputs(source: Source, labels: list[list[str]]) -> Outputs:
    """Read the targets of regression or multi-label classification."""
    vectors = [[json.loads(label) for label in split] for split in labels]
    width, *others = sorted({len(vector) for split in vectors for vector in split})
    if others:
        reason = f"has targets of {width} and of {others[-1]} values"
        raise refusal(source.name, reason, "give every sample equally many")
    if source.classes and len(source.classes) != width:
        reason = f"has {len(source.classes)} names in classes for {width} output(s)"
        raise refusal(source.name, reason, "name each output, or none")
    names = dict(enumerate(source.classes or map(str, range(width))))
    return names, [np.array(split, np.float32).reshape(-1, width) for split in vectors]


def mask_outputs(source: Source, masks: list[np.ndarray]) -> Outputs:
    """Find the classes in the masks, which keep their ids and stay with the pixels."""
    every = (mask for split in masks for mask in split)
    ids = sorted(count_outputs(objectives.Segmentation(), every).keys() - {IGNORED})
    if len(ids) < 2:
        reason = f"its masks hold fewer than two classes, since {IGNORED} is ignored"
        remedy = "number the classes 0, 1, ...: in a black and white mask, white is 1"
        raise refusal(source.name, reason, remedy)
    given = dict(enumerate(source.classes))
    names = {i: given.get(i, str(i)) for i in ids}
    return names, [np.zeros(len(split), np.int64) for split in masks]


def count_outputs(objective: Objective, targets: Iterable[Any]) -> Counter[int]:
    """Count the samples that have each class, or a value for each output."""
    if objective.has_classes:
        return Counter(map(int, targets))
    counts = Counter[int]()
    for target in map(np.asarray, targets):
        if objective.per_token:
            counts.update(np.unique(target[target >= 0]).tolist())
            continue
        present = np.bincount(target.ravel()) if objective.per_pixel else target
        counts.update(
            np.flatnonzero((present != 0) | objective.outputs_are_values).tolist()
        )
    return counts
