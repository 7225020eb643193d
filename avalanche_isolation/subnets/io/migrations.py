"""Bringing the trees of older format versions up to the present one."""

from __future__ import annotations

from typing import Any

from avalanche_isolation.subnets.io.records import records_tree
from avalanche_isolation.subnets.records import TaskRecord


def upgrade(tree: dict[str, Any], version: int) -> dict[str, Any]:
    """Change a tree of ``version`` into one of the present version."""
    for migrate in (_from_version_1, _from_version_2)[version - 1 :]:
        tree = migrate(tree)
    return tree


def _from_version_2(tree: dict[str, Any]) -> dict[str, Any]:
    """Its outputs lay on axis 1. The tensors' names are left to ``names.py``."""
    layout = tree["model"]["layout"] if "model" in tree else tree
    if "calling" in layout:
        layout["calling"]["axis"] = 1
    return tree


def _from_version_1(tree: dict[str, Any]) -> dict[str, Any]:
    """It had one plain head, one objective and one router, and records as JSON."""
    model = tree["model"]
    layout, tensors = model["layout"], model["ledger"] | model["initial"]
    path, axes = layout["head"], dict.fromkeys(layout.pop("resized"), 0)
    own = [t for name, t in tensors.items() if f".{name}".startswith(f".{path}.")]
    layout["calling"] = {
        "arguments": layout.pop("arguments"),
        "inputs": (),
        "output": None,
        "by_attribute": False,
    }
    layout["head"] = {
        "paths": (path,),
        # A head that is tied to another layer is stored under that layer's name.
        "width": max((len(t) for t in own if t.dim()), default=None),
        "axes": axes,
        "by_bias": True,
        "direct": True,
    }
    for subnetwork in model["subnetworks"].values():
        subnetwork["changes"] = {
            name: [{"kind": "factors", "stored": {"u": u, "v": v}}]
            for name, (u, v) in subnetwork.pop("factors").items()
        }
    tree["router"] = "InputStatistics" if tree["router"] else None
    tree["objective"] = {"name": "classification", "options": {}}
    if "draft" in tree:
        tree["active"] = tree.pop("draft")
    if "run" in tree:
        method = tree["run"]["method"]  # It names the policies' classes.
        tree["run"]["method"] = method.replace("SteeredThresh", "ScheduledThresh")
        records = map(TaskRecord.from_dict, tree["run"]["records"])
        tree["run"]["records"] = records_tree(records)
    return tree
