"""What a task is trained for: the head's width, the loss and the score."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from avalanche_isolation._errors import refusal, suggest
from avalanche_isolation.subnets.objectives.base import Meter, Objective
from avalanche_isolation.subnets.objectives.classes import Classification, Segmentation
from avalanche_isolation.subnets.objectives.sequences import Generation, Tagging
from avalanche_isolation.subnets.objectives.values import MultiLabel, Regression

__all__ = [
    "Classification",
    "Generation",
    "Meter",
    "MultiLabel",
    "Objective",
    "Regression",
    "Segmentation",
    "Tagging",
    "as_objective",
    "describe_objective",
    "stored_objective",
]

_BUILT_IN: dict[str, Any] = {
    "classification": Classification,
    "generation": Generation,
    "multilabel": MultiLabel,
    "regression": Regression,
    "segmentation": Segmentation,
    "tagging": Tagging,
}


def as_objective(given: str | Objective) -> Objective:
    """The objective that a user named or built."""
    if isinstance(given, Objective):
        return given
    if not isinstance(given, str) or given not in _BUILT_IN:
        remedy = f"{suggest(given, _BUILT_IN)}, or give an Objective object"
        raise refusal("objective", f"{given!r} is unknown", remedy)
    return _BUILT_IN[given]()


def describe_objective(objective: Objective) -> dict[str, Any]:
    """What a file says of an objective. Of a user's own it has only the class name."""
    for name, kind in _BUILT_IN.items():
        if type(objective) is kind:
            return {"name": name, "options": asdict(objective)}  # type: ignore[call-overload]
    return {"name": type(objective).__name__, "options": None}


def stored_objective(
    saved: Mapping[str, Any], given: Objective | None, place: str
) -> Objective:
    """The objective of a file, which ``given`` must match."""
    if given is None and saved["options"] is not None:
        return _BUILT_IN[saved["name"]](**saved["options"])
    if given is None or describe_objective(given)["name"] != saved["name"]:
        reason = f"it was trained with the objective {saved['name']}"
        raise refusal(place, reason, "give that as objective=")
    return given
