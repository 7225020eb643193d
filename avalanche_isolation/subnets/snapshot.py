"""A bank as a tree of plain data and tensors, and back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_isolation._errors import Problem, raise_any
from avalanche_isolation.subnets.bank import Bank, Sharing, Subnetwork, skeleton_of
from avalanche_isolation.subnets.features import InputKind
from avalanche_isolation.subnets.layout import Layout
from avalanche_isolation.subnets.ledger import FREE, Ledger, unpack
from avalanche_isolation.subnets.modules import named_tensors
from avalanche_isolation.subnets.routing import Route
from avalanche_isolation.subnets.usage import retained_masks

_MOST_DIFFERENCES = 5


def _subnetwork_tree(subnetwork: Subnetwork) -> dict[str, Any]:
    route = subnetwork.route
    saved = route and {"kind": asdict(route.kind), "blocks": route.blocks}
    return vars(subnetwork) | {"route": saved}


def bank_tree(bank: Bank) -> dict[str, Any]:
    """Everything in the bank but the module. Owners follow from the masks."""
    return {
        "network": type(bank.skeleton).__name__,
        "layout": asdict(bank.layout),
        "sharing": asdict(bank.sharing),
        "ledger": bank.ledger.values,
        "spreads": bank.ledger.spreads,
        "initial": bank.initial,
        "seed": bank.seed,
        "subnetworks": {i: _subnetwork_tree(s) for i, s in bank.subnetworks.items()},
        "retained": retained_masks(bank),
        "next_id": bank.next_id,
        "preprocessing": bank.preprocessing,
    }


def _check_network(tree: Mapping[str, Any], module: nn.Module, place: str) -> None:
    saved, given = {**tree["ledger"], **tree["initial"]}, named_tensors(module)
    found = [f"the network lacks {name}" for name in saved if name not in given]
    found += [f"the network has an extra {name}" for name in given if name not in saved]
    for name in (name for name in saved if name in given):
        free = int(name in tree["layout"]["resized"])  # A head may have any width.
        old, new = tuple(saved[name].shape), tuple(given[name].shape)
        if old[free:] != new[free:]:
            found.append(f"{name} has shape {old} there and {new} in the network")
    if len(found) > _MOST_DIFFERENCES:
        found[_MOST_DIFFERENCES:] = [f"{len(found) - _MOST_DIFFERENCES} more differ"]
    if found:
        reason = f"it holds another architecture: {'; '.join(found)}"
        remedy = f"give a {tree['network']} built as it was for training"
        raise_any([Problem(place, reason, remedy)])


def _like(saved: Tensor, model: Tensor) -> Tensor:
    """A copy with the type, device and memory format of ``model``."""
    if saved.shape != model.shape:
        return saved.to(model.device, model.dtype, copy=True)
    return torch.empty_like(model, requires_grad=False).copy_(saved)


def bank_from_tree(tree: Mapping[str, Any], module: nn.Module, place: str) -> Bank:
    """Rebuild a bank for ``module``, which is only read.

    :raises IsolationError: If the tree holds another architecture.
    """
    _check_network(tree, module, place)
    layout, given = Layout(**tree["layout"]), named_tensors(module)

    def each(saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: _like(tensor, given[name]) for name, tensor in saved.items()}

    subnetworks = {}
    for index, saved in tree["subnetworks"].items():
        route = saved["route"]
        rebuilt = {
            "route": route and Route(InputKind(**route["kind"]), _cpu(route["blocks"])),
            "masks": _cpu([saved["masks"]])[0],
            "private": each(saved["private"]),
            "factors": {
                name: tuple(_like(factor, given[name]) for factor in pair)
                for name, pair in saved["factors"].items()
            },
        }
        subnetworks[index] = Subnetwork(**saved | rebuilt)
    values = each(tree["ledger"])
    owners = {n: torch.full_like(v, FREE, dtype=torch.int16) for n, v in values.items()}
    masks = {i: s.masks for i, s in subnetworks.items()} | tree["retained"]
    for index in sorted(masks, reverse=True):  # An entry is its first user's.
        for name, bits in masks[index].items():
            owners[name].masked_fill_(unpack(bits, owners[name]), index)
    skeleton = skeleton_of(module)
    for name, parameter in skeleton.named_parameters():
        parameter.requires_grad_(name not in layout.frozen)
    return Bank(
        layout,
        Sharing(**tree["sharing"]),
        skeleton,
        Ledger(values, owners, tree["spreads"]),
        each(tree["initial"]),
        tree["seed"],
        subnetworks,
        tree["next_id"],
        tree["preprocessing"],
    )


def _cpu(groups: list[Mapping[str, Tensor]]) -> list[dict[str, Tensor]]:
    return [{k: t.to("cpu", copy=True) for k, t in group.items()} for group in groups]
