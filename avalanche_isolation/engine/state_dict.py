"""A model as the flat ``state_dict`` that PyTorch and early stopping work with."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from avalanche_isolation._errors import refusal
from avalanche_isolation.engine import state
from avalanche_isolation.engine.model import Engine
from avalanche_isolation.subnets.io import files, names
from avalanche_isolation.subnets.modules import named_tensors

_PREFIX, _HEADER, _PLACE = "isolation.", "header", "state_dict"


def entries(engine: Engine, prefix: str) -> dict[str, Tensor]:
    """The entries that a ``state_dict`` has beside those of the scratch module."""
    more: Any = {}
    if (task := engine.active) is not None:  # Early stopping rolls back to this.
        more["active"] = {
            "index": task.index,
            "masks": {name: (a.reuse, a.keep) for name, a in task.layers.items()},
            "gates": task.gates.state_dict(),
        }
    tree = state.model_tree(engine.finished, engine.module, **more)
    header, tensors = files.flatten(tree)
    text = bytearray(json.dumps(header).encode())
    tensors[_HEADER] = torch.frombuffer(text, dtype=torch.uint8)
    return {prefix + _PREFIX + k: tensor.contiguous() for k, tensor in tensors.items()}


def load_entries(
    engine: Engine,
    given: dict[str, Tensor],
    prefix: str,
    restore: Callable[[state.Tree, str], object],
) -> None:
    """Take our entries out of ``given``, and fit the rest to the scratch module.

    :param restore: Makes the tasks of a tree the model's own.
    """
    start, scratch = prefix + _PREFIX, f"{prefix}module."
    ours = {k[len(start) :]: given.pop(k) for k in list(given) if k.startswith(start)}
    if _HEADER not in ours:
        remedy = "load a plain network's weights into it before wrapping it"
        raise refusal(_PLACE, "it is not the state of an IsolatedModel", remedy)
    header = json.loads(ours[_HEADER].cpu().numpy().tobytes())
    tree = files.unflatten(header, ours, _PLACE)
    present = names.present_names(engine.module)
    if not _resume_active(engine, names.renamed(tree.get("active"), present)):
        restore(tree, _PLACE)
    for stored, name in present.items():
        if scratch + stored in given:
            given[scratch + name] = given.pop(scratch + stored)
    # The scratch head has the width of the task trained last, which nothing needs.
    for name, own in named_tensors(engine.module).items():
        if given.get(scratch + name, own).shape != own.shape:
            given[scratch + name] = own.detach()


def _resume_active(engine: Engine, saved: Mapping[str, Any] | None) -> bool:
    """Restore the masks and gates of the task in training, if ``saved`` is of it."""
    task = engine.active
    if task is None or saved is None or saved["index"] != task.index:
        return False
    if saved["gates"].keys() == task.gates.state_dict().keys():
        task.gates.load_state_dict(saved["gates"])
        for name, (reuse, keep) in saved["masks"].items():
            layer = task.layers[name]
            if not torch.equal(reuse := reuse.to(layer.reuse), layer.reuse):
                layer.set_reuse(reuse)
            layer.set_keep(keep.to(layer.keep))
    return True
