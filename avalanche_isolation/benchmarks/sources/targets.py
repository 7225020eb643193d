"""Checking a sample's target against the objective, and keeping it with its image.

A reader yields ``(image, label)`` for every objective, where ``label`` is a string:
a class name, or a vector of targets as JSON. A mask travels with its image instead.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._errors import IsolationError, refusal
from .images import IGNORED, Masked
from .source import class_name

_NEEDS = {
    "classification": "one whole number or name",
    "regression": "one number or a vector of numbers",
    "multilabel": "a vector of zeros and ones",
    "segmentation": f"an HxW mask of class ids, with {IGNORED} for ignored pixels",
}


def labelled(
    place: str, objective: str, image: Any, target: Any, names: Sequence[str] = ()
) -> tuple[Any, str]:
    """Pair an image with its checked target.

    :param names: The name of each class id, for classification.
    """
    if objective == "classification" and isinstance(target, str):
        return image, class_name(target)
    values = np.asarray(target)
    if objective == "segmentation":
        if values.ndim < 2:
            raise unsuited(place, objective, values[None])
        return Masked(image, values), ""
    check_targets(place, objective, values[None])
    if objective != "classification":
        return image, json.dumps(values.astype(float).ravel().tolist())
    label = values.item()
    if isinstance(label, bytes):
        label = label.decode(errors="backslashreplace")
    if not isinstance(label, str):
        label = names[int(label)] if 0 <= label < len(names) else int(label)
    return image, class_name(label)


def check_targets(place: str, objective: str, targets: np.ndarray) -> None:
    """Refuse targets, one in each row, that do not suit the objective."""
    numbers = targets.dtype.kind in "biuf"
    if targets.dtype.kind == "f" and not (np.abs(targets.astype(float)) < 1e38).all():
        reason = "has a target that is NaN or infinite"
        raise refusal(place, reason, "correct or remove those samples")
    vectors = numbers and _suiting(targets) not in (None, "segmentation")
    if objective == "regression":
        suits = vectors
    elif objective == "multilabel":
        suits = vectors and _binary(targets)
    else:
        suits = _suiting(targets) == objective
    if not suits:
        raise unsuited(place, objective, targets)


def unsuited(place: str, objective: str, targets: np.ndarray) -> IsolationError:
    """Build the refusal of ``targets``, with the objective that would suit them."""
    suiting = _suiting(targets)
    if targets.dtype.kind not in "biuf":
        found = "are not numbers"
    elif targets.size != len(targets):
        found = f"have the shape {targets.shape[1:]}"
    elif suiting == "regression":
        found = "are not whole numbers"
    else:
        found = "are single whole numbers"
    remedy = f"give each sample {_NEEDS[objective]}"
    if suiting not in (None, objective):
        remedy = f"pass objective={suiting!r}, or {remedy}"
    if (suiting, objective) == ("multilabel", "classification"):
        remedy += " (argmax turns one-hot rows into that)"
    return refusal(place, f"its targets {found}, unfit for {objective}", remedy)


def _suiting(targets: np.ndarray) -> str | None:
    first = np.asarray(targets[0])
    if targets.dtype.kind in "SU" and first.size == 1:
        return "classification"
    if targets.dtype.kind not in "biuf" or first.size == 0:
        return None
    if first.squeeze().ndim >= 2:
        return "segmentation"
    if first.size > 1:
        return "multilabel" if _binary(targets) else "regression"
    whole = targets.dtype.kind != "f" or (targets == np.trunc(targets)).all()
    return "classification" if whole else "regression"


def _binary(targets: np.ndarray) -> bool:
    return bool(((targets == 0) | (targets == 1)).all())
