"""Finished tasks as a tree of plain data and tensors, and back.

Every stored key is written out here, so renaming a field changes no file.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_isolation._errors import IsolationError, refusal
from avalanche_isolation.engine.predictor import Predictor
from avalanche_isolation.routing import ClassStatistics, InputStatistics, Router
from avalanche_isolation.subnets.batches import Calling, map_tensors
from avalanche_isolation.subnets.heads import Head
from avalanche_isolation.subnets.io import files, names
from avalanche_isolation.subnets.layout import Layout, analyse
from avalanche_isolation.subnets.modules import named_tensors
from avalanche_isolation.subnets.objectives import (
    Objective,
    describe_objective,
    stored_objective,
)
from avalanche_isolation.subnets.store.ledger import FREE, Ledger
from avalanche_isolation.subnets.store.sharing import Sharing
from avalanche_isolation.subnets.store.subnetwork import Subnetwork
from avalanche_isolation.subnets.store.tasks import TaskStore, skeleton_of
from avalanche_isolation.subnets.store.usage import Usage, measure, retained_masks
from avalanche_isolation.subnets.weights import Change, unpack_bits

Tree = dict[str, Any]
#: The routers that a file can name without code of the user's.
ROUTERS = {router.name: router for router in (ClassStatistics(), InputStatistics())}
_MOST_DIFFERENCES = 5  # An error lists no more.


def head_tree(head: Head) -> Tree:
    """What a file says of a head."""
    return {
        "paths": head.paths,
        "width": head.width,
        "axes": head.axes,
        "by_bias": head.by_bias,
        "direct": head.direct,
    }


def head_from_tree(saved: Tree, width: int) -> Head:
    """Undo :func:`head_tree`."""
    return Head(saved["paths"], width, saved["axes"], saved["by_bias"], saved["direct"])


def _calling_tree(calling: Calling) -> Tree:
    return {
        "arguments": calling.arguments,
        "inputs": calling.inputs,
        "output": calling.output,
        "by_attribute": calling.by_attribute,
        "axis": calling.axis,
    }


def _calling(saved: Tree) -> Calling:
    keys = "arguments", "inputs", "output", "by_attribute", "axis"
    return Calling(*(saved[key] for key in keys))


def _subnetwork_tree(own: Subnetwork) -> Tree:
    return {
        "label": own.label,
        "classes": own.classes,
        "masks": own.masks,
        "private": own.private,
        "changes": {
            name: [{"kind": each.kind.kind, "stored": each.stored} for each in chain]
            for name, chain in own.changes.items()
        },
        "owned": own.owned,
        "reused": own.reused,
        "route": own.route,
        "class_names": own.class_names,
    } | ({"growth": own.growth} if own.growth else {})


def _subnetwork(
    saved: Tree, given: Mapping[str, Tensor], sharing: Sharing, place: str
) -> Subnetwork:
    return Subnetwork(
        label=saved["label"],
        classes=saved["classes"],
        masks=_on_cpu(saved["masks"]),
        private={
            name: sharing.compact(_like(tensor, given[name]))
            for name, tensor in saved["private"].items()
        },
        changes={
            name: tuple(Change.named(c["kind"], c["stored"], place) for c in chain)
            for name, chain in saved["changes"].items()
        },
        owned=saved["owned"],
        reused=saved["reused"],
        route=_on_cpu(saved["route"]),
        class_names=saved["class_names"],
        growth=_on_cpu(saved.get("growth")),
    )


def _for_file(tree: Tree, module: nn.Module) -> Tree:
    tree = tree | {"library": names.library_release(module)}
    return names.renamed(tree, names.stored_names(module))


def model_tree(
    predictor: Predictor, module: nn.Module, free_weights: bool = True, **more: Any
) -> Tree:
    """All of a model but its network. The weights' owners follow from the masks.

    :param free_weights: Keep the values of entries that no task owns.
    :param more: Further entries.
    """
    store, layout = predictor.store, predictor.store.layout
    values: Mapping[str, Any] = store.ledger.values
    if not free_weights:
        owners = store.ledger.owners
        values = {
            name: {"shape": tuple(value.shape), "owned": value[owners[name] != FREE]}
            for name, value in values.items()
        }
    model = {
        "network": type(store.skeleton).__name__,
        "layout": {
            "shared": layout.shared,
            "private": layout.private,
            "frozen": layout.frozen,
            "head": head_tree(layout.head),
            "calling": _calling_tree(layout.calling),
        },
        "sharing": store.sharing.stored(),
        "ledger": values,
        "spreads": store.ledger.spreads,
        "initial": store.initial,
        "seed": store.seed,
        "subnetworks": {i: _subnetwork_tree(s) for i, s in store.subnetworks.items()},
        "retained": retained_masks(store),
        "next_id": store.next_id,
        "preprocessing": store.preprocessing,
    }
    tree = {
        "model": model,
        "router": predictor.router and predictor.router.name,
        "objective": describe_objective(predictor.objective),
    }
    return _for_file(tree | more, module)


def save(
    path: str | os.PathLike[str],
    predictor: Predictor,
    module: nn.Module,
    free_weights: bool = True,
    **more: Any,
) -> None:
    """Write a model, with its usage for readers that have no network."""
    usage = measure(predictor.store).to_dict()
    files.write(path, model_tree(predictor, module, free_weights, usage=usage, **more))


def for_network(tree: Tree, module: nn.Module) -> Tree:
    """A stored tree, with its tensors named as ``module`` names them."""
    return names.renamed(tree, names.present_names(module))


def load_model(
    tree: Tree,
    module: nn.Module,
    router: Router | None,
    objective: Objective | None,
    place: str,
) -> Predictor:
    """Undo :func:`model_tree`, after :func:`for_network`. ``module`` is only read.

    :param router: A user's own is needed again if the tasks were trained with it, and
        so is ``objective``.
    :raises IsolationError: If the tree holds no model, or another architecture.
    """
    if "model" not in tree:
        raise _no_model(tree, place)
    if router is None or (router.name in ROUTERS and router.name != tree["router"]):
        router = ROUTERS.get(tree["router"])
    if tree["router"] not in (None, router and router.name):
        reason = f"it was trained with the router {tree['router']}"
        raise refusal(place, reason, "give that as router=")
    objective = stored_objective(tree["objective"], objective, place)
    _check_network(tree, module, place)
    model, given = tree["model"], named_tensors(module)
    saved, sharing = model["layout"], Sharing.from_stored(model["sharing"])
    width = saved["head"]["width"]
    if width is None:  # Version 1 did not store that of a tied head.
        width = len(module.get_parameter(f"{saved['head']['paths'][0]}.weight"))
    roles = saved["shared"], saved["private"], saved["frozen"]
    layout = Layout(
        *roles, head_from_tree(saved["head"], width), _calling(saved["calling"])
    )
    skeleton = skeleton_of(module)
    for name, parameter in skeleton.named_parameters():
        parameter.requires_grad_(name not in layout.frozen)
    store = TaskStore(
        layout,
        sharing,
        skeleton,
        _ledger(model, given, sharing),
        {name: _like(tensor, given[name]) for name, tensor in model["initial"].items()},
        model["seed"],
        {
            index: _subnetwork(own, given, sharing, place)
            for index, own in model["subnetworks"].items()
        },
        model["next_id"],
        model["preprocessing"],
    )
    return Predictor(store, router if tree["router"] else None, objective)


def task_tree(predictor: Predictor, index: int, module: nn.Module) -> Tree:
    """One classifier on a base that never changes, without that base.

    Its class names and any statistics for growing are left to the caller.
    """
    store = predictor.store
    own = replace(store.get(index), label=0, class_names=None, growth=None)
    tree = {
        "head": head_tree(store.layout.head),
        "calling": _calling_tree(store.layout.calling),
        "sharing": store.sharing.stored(),
        "router": predictor.router and predictor.router.name,
        "subnetwork": _subnetwork_tree(own),
    }
    return _for_file(tree, module)


def load_tasks(
    trees: Sequence[tuple[str, int, Tree]], base: nn.Module, objective: Objective
) -> Predictor:
    """Put what :func:`task_tree` gave on its base, whose tensors they share.

    :param trees: Each subnetwork's file name, task label and tree, in order of id.
    """
    given, present = named_tensors(base), names.present_names(base)
    trees = [(file, label, names.renamed(t, present)) for file, label, t in trees]
    for file, _, tree in trees:
        own = tree["subnetwork"]
        needed = [*tree["head"]["axes"], *own["private"], *own["changes"]]
        if missing := [name for name in needed if name not in given]:
            reason = f"the backbone, as it is built here, has no {missing[0]}"
            release = tree.get("library") or "the release of transformers or timm"
            raise refusal(file, reason, f"install {release}, which learned the task")
    first = trees[0][2]
    widths = (given[name].shape[axis] for name, axis in first["head"]["axes"].items())
    head = head_from_tree(first["head"], next(widths, first["head"]["width"]))
    layout = analyse(base, head, _calling(first["calling"]))
    sharing = Sharing.from_stored(first["sharing"])
    store = replace(
        TaskStore.of_base(base, layout, sharing),
        subnetworks={
            index: _subnetwork(t["subnetwork"] | {"label": label}, given, sharing, file)
            for index, (file, label, t) in enumerate(trees)
        },
        next_id=len(trees),
    )
    return Predictor(store, ROUTERS.get(first["router"]), objective)


def read_usage(path: str | os.PathLike[str]) -> Usage:
    """The size of a saved model or run, without its network."""
    tree = files.read(path)
    if "usage" not in tree:
        raise _no_model(tree, os.fspath(path))
    return Usage.from_dict(tree["usage"])


def _no_model(tree: Tree, place: str) -> IsolationError:
    if "baseline" in tree:
        reason = "it holds a baseline's checkpoint, and no isolated model"
        return refusal(place, reason, "open it with that baseline's restore")
    reason = "it is one file of a model folder, and no whole model"
    return refusal(place, reason, "give that folder to Learner, or to a command")


def _check_network(whole: Tree, module: nn.Module, place: str) -> None:
    tree = whole["model"]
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
        remedy += f", then with {whole['library']}" if whole.get("library") else ""
        raise refusal(place, reason, remedy)


def _like(saved: Tensor, model: Tensor) -> Tensor:
    """A copy with the type, device and memory format of ``model``."""
    if saved.shape != model.shape:
        return saved.to(model.device, model.dtype, copy=True)
    return torch.empty_like(model, requires_grad=False).copy_(saved)


def _on_cpu(tree: Any) -> Any:
    return map_tensors(lambda tensor: tensor.to("cpu", copy=True), tree)


def _ledger(tree: Tree, given: Mapping[str, Tensor], sharing: Sharing) -> Ledger:
    saved = tree["ledger"]
    owners = {name: sharing.unowned(given[name]) for name in saved}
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
