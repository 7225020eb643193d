"""An isolated model's state as a tree for files, and as a flat ``state_dict``."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from avalanche_isolation._errors import refusal
from avalanche_isolation.subnets import storage
from avalanche_isolation.subnets.bank import Bank
from avalanche_isolation.subnets.core import Core
from avalanche_isolation.subnets.modules import named_tensors
from avalanche_isolation.subnets.snapshot import bank_from_tree, bank_tree
from avalanche_isolation.subnets.usage import measure

_PREFIX = "isolation."
_HEADER = "header"


def model_tree(core: Core) -> dict[str, Any]:
    """The finished tasks, with their usage for readers that have no network."""
    bank = core.bank
    usage = measure(bank).to_dict()
    return {"model": bank_tree(bank), "router": core.router, "usage": usage}


def adopt(core: Core, bank: Bank, router: bool) -> None:
    """Make a loaded bank the model's own."""
    for name, parameter in core.module.named_parameters():
        parameter.requires_grad_(name not in bank.layout.frozen)
    core.draft, core.untouched = None, False
    core.head, core.router, core.bank = bank.layout.head, router, bank


def flat_state(core: Core, prefix: str) -> dict[str, Tensor]:
    """The entries that a ``state_dict`` has beside those of the scratch module."""
    tree = {"model": bank_tree(core.bank), "router": core.router}
    if core.draft is not None:  # Early stopping rolls back to such a state.
        layers = core.draft.layers.items()
        tree["draft"] = {
            "index": core.draft.index,
            "masks": {name: (layer.reuse, layer.keep) for name, layer in layers},
            "gates": core.draft.gates.state_dict(),
        }
    header, tensors = storage.flatten(tree)
    text = bytearray(json.dumps(header).encode())
    tensors[_HEADER] = torch.frombuffer(text, dtype=torch.uint8)
    return {prefix + _PREFIX + key: tensor for key, tensor in tensors.items()}


def _roll_back(core: Core, saved: Mapping[str, Any] | None) -> bool:
    """Restore the masks and gates of the task in training, if ``saved`` is of it."""
    draft = core.draft
    if draft is None or saved is None or saved["index"] != draft.index:
        return False
    if saved["gates"].keys() == draft.gates.state_dict().keys():
        draft.gates.load_state_dict(saved["gates"])
        for name, (reuse, keep) in saved["masks"].items():
            layer = draft.layers[name]
            layer.set_reuse(reuse.to(layer.reuse), layer.factors)
            layer.set_keep(keep.to(layer.keep))
    return True


def load_flat_state(core: Core, state: dict[str, Tensor], prefix: str) -> None:
    """Take our entries out of ``state``, and fit the rest to the scratch module."""
    start, place = prefix + _PREFIX, "state_dict"
    ours = {k[len(start) :]: state.pop(k) for k in list(state) if k.startswith(start)}
    if _HEADER not in ours:
        remedy = "load a plain network's weights into it before wrapping it"
        raise refusal(place, "it is not the state of an IsolatedModel", remedy)
    header = json.loads(ours[_HEADER].cpu().numpy().tobytes())
    tree = storage.unflatten(header, ours, place)
    if not _roll_back(core, tree.get("draft")):
        adopt(core, bank_from_tree(tree["model"], core.module, place), tree["router"])
    # The scratch head has the width of the task trained last, which nothing needs.
    for name, own in named_tensors(core.module).items():
        key = f"{prefix}module.{name}"
        if key in state and state[key].shape != own.shape:
            state[key] = own.detach()
