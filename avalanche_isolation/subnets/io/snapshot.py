"""A store as a tree of plain data and tensors, and back."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_isolation._errors import refusal
from avalanche_isolation.subnets.batches import Calling, map_tensors
from avalanche_isolation.subnets.heads import Head
from avalanche_isolation.subnets.io import files
from avalanche_isolation.subnets.layout import Layout
from avalanche_isolation.subnets.modules import named_tensors
from avalanche_isolation.subnets.store.ledger import FREE, Ledger, unowned
from avalanche_isolation.subnets.store.tasks import (
    Sharing,
    Subnetwork,
    TaskStore,
    compact,
    skeleton_of,
)
from avalanche_isolation.subnets.store.usage import Usage, retained_masks
from avalanche_isolation.subnets.weights import Change, unpack_bits

_MOST_DIFFERENCES = 5


def subnetwork_tree(subnetwork: Subnetwork) -> dict[str, Any]:
    """What one task left, as plain data and tensors."""
    changes = {
        name: [{"kind": change.kind.kind, "stored": change.stored} for change in chain]
        for name, chain in subnetwork.changes.items()
    }
    return vars(subnetwork) | {"changes": changes}


def store_tree(store: TaskStore, free_weights: bool = True) -> dict[str, Any]:
    """Everything in the store but the module. Owners follow from the masks.

    :param free_weights: Keep the values of entries that no task owns.
    """
    values: Mapping[str, Any] = store.ledger.values
    if not free_weights:
        values = {
            name: {
                "shape": tuple(v.shape),
                "owned": v[store.ledger.owners[name] != FREE],
            }
            for name, v in values.items()
        }
    return {
        "network": type(store.skeleton).__name__,
        "layout": asdict(store.layout),
        "sharing": asdict(store.sharing),
        "ledger": values,
        "spreads": store.ledger.spreads,
        "initial": store.initial,
        "seed": store.seed,
        "subnetworks": {i: subnetwork_tree(s) for i, s in store.subnetworks.items()},
        "retained": retained_masks(store),
        "next_id": store.next_id,
        "preprocessing": store.preprocessing,
    }


def _check_network(tree: Mapping[str, Any], module: nn.Module, place: str) -> None:
    saved, given = {**tree["ledger"], **tree["initial"]}, named_tensors(module)
    found = [f"the network lacks {name}" for name in saved if name not in given]
    found += [f"the network has an extra {name}" for name in given if name not in saved]
    for name in (name for name in saved if name in given):
        entry, new = saved[name], tuple(given[name].shape)
        old = tuple(entry.shape if isinstance(entry, Tensor) else entry["shape"])
        free = tree["layout"]["head"]["axes"].get(name)  # A head may have any width.
        if len(old) != len(new) or any(
            old[axis] != new[axis] for axis in range(len(old)) if axis != free
        ):
            found.append(f"{name} has shape {old} there and {new} in the network")
    if len(found) > _MOST_DIFFERENCES:
        found[_MOST_DIFFERENCES:] = [f"{len(found) - _MOST_DIFFERENCES} more differ"]
    if found:
        reason = f"it holds another architecture: {'; '.join(found)}"
        remedy = f"give a {tree['network']} built as it was for training"
        raise refusal(place, reason, remedy)


def _like(saved: Tensor, model: Tensor) -> Tensor:
    """A copy with the type, device and memory format of ``model``."""
    if saved.shape != model.shape:
        return saved.to(model.device, model.dtype, copy=True)
    return torch.empty_like(model, requires_grad=False).copy_(saved)


def _on_cpu(tree: Any) -> Any:
    return map_tensors(lambda tensor: tensor.to("cpu", copy=True), tree)


def _ledger(tree: Mapping[str, Any], given: Mapping[str, Tensor]) -> Ledger:
    saved = tree["ledger"]
    owners = {n: unowned(given[n], tree["sharing"].get("base", False)) for n in saved}
    masks = {i: s["masks"] for i, s in tree["subnetworks"].items() if s["owned"]}
    masks |= tree["retained"]
    for index in sorted(masks, reverse=True):  # An entry is its first user's.
        for name, bits in masks[index].items():
            owners[name].masked_fill_(unpack_bits(bits, owners[name]), index)
    values, missing = {}, {}
    for name, entry in saved.items():
        if not isinstance(entry, Tensor):
            owned = (owners[name] != FREE).cpu().contiguous()
            entry = (
                entry["owned"]
                .new_zeros(owned.shape)
                .masked_scatter(owned, entry["owned"])
            )
            missing[name] = owners[name] == FREE
        values[name] = _like(entry, given[name])
    ledger = Ledger(values, owners, tree["spreads"])
    redrawn = {name: free for name, free in missing.items() if free.any()}
    return ledger.release(redrawn, tree["seed"], tree["next_id"], -1)


def subnetwork_from_tree(
    saved: Mapping[str, Any], given: Mapping[str, Tensor], sharing: Sharing, place: str
) -> Subnetwork:
    """Undo :func:`subnetwork_tree`, for a network whose tensors are ``given``."""
    rebuilt = {
        "route": _on_cpu(saved["route"]),
        "masks": _on_cpu(saved["masks"]),
        "private": {
            name: compact(_like(tensor, given[name]), sharing)
            for name, tensor in saved["private"].items()
        },
        "changes": {
            name: tuple(Change.named(**change, place=place) for change in chain)
            for name, chain in saved["changes"].items()
        },
    }
    return Subnetwork(**{**saved, **rebuilt})


def store_from_tree(
    tree: Mapping[str, Any], module: nn.Module, place: str
) -> TaskStore:
    """Rebuild a store for ``module``, which is only read.

    :raises IsolationError: If the tree holds another architecture.
    """
    _check_network(tree, module, place)
    given, parts = named_tensors(module), tree["layout"]
    head = Head(**parts["head"])
    if head.width is None:
        head = replace(head, width=len(module.get_parameter(f"{head.paths[0]}.weight")))
    layout = Layout(**parts | {"head": head, "calling": Calling(**parts["calling"])})

    sharing = Sharing(**tree["sharing"])
    subnetworks = {
        index: subnetwork_from_tree(saved, given, sharing, place)
        for index, saved in tree["subnetworks"].items()
    }
    skeleton = skeleton_of(module)
    for name, parameter in skeleton.named_parameters():
        parameter.requires_grad_(name not in layout.frozen)
    return TaskStore(
        layout,
        sharing,
        skeleton,
        _ledger(tree, given),
        {name: _like(t, given[name]) for name, t in tree["initial"].items()},
        tree["seed"],
        subnetworks,
        tree["next_id"],
        tree["preprocessing"],
    )


def read_usage(path: str | os.PathLike[str]) -> Usage:
    """The size of a saved model or run, without its network."""
    tree = files.read(path)
    if "usage" not in tree:
        reason = "it holds a baseline's checkpoint, and no isolated model"
        raise refusal(os.fspath(path), reason, "give what IsolatedModel.save wrote")
    return Usage.from_dict(tree["usage"])
