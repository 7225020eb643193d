"""Reading a baseline's checkpoint, of either format version."""

from __future__ import annotations

import json
import os
from typing import Any

from safetensors import SafetensorError, safe_open

from avalanche_isolation._errors import refusal
from avalanche_isolation._files import user_path
from avalanche_isolation.subnets.io import files
from avalanche_isolation.subnets.randomness import random_state

_VERSION_1 = "avalanche-isolation-baseline/1 "  # The strategy's class follows.


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return what ``save`` put under ``"baseline"`` in the file's tree."""
    if old := _read_version_1(path):
        return old
    tree = files.read(path)
    if "baseline" not in tree:
        remedy = "give a file of a baseline's save"
        raise refusal(os.fspath(path), "it holds an isolated model", remedy)
    return tree["baseline"]


def _read_version_1(path: str | os.PathLike[str]) -> dict[str, Any] | None:
    """It had a header of its own, one objective, and only the CPU's random stream."""
    try:
        with safe_open(user_path(path), "pt") as file:
            header = file.metadata() or {}
            if not header.get("format", "").startswith(_VERSION_1):
                return None
            # Copies, so that no memory map keeps the file open.
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError):  # The present reader names the cause.
        return None
    state = json.loads(header["state"])
    names = [key for key in tensors if key.startswith("model/")]
    return {
        "method": header["format"].removeprefix(_VERSION_1),
        "objective": "classification",
        "layout": {"head": None, "linear_heads": True, "widths": state["widths"]},
        "state": {key.removeprefix("model/"): tensors.pop(key) for key in names},
        "clock": state["clock"],
        "schedule": None,
        "random": random_state() | {"torch": tensors.pop("random")},
        "memory": tensors,
    }
