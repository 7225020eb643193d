"""An isolated model's state as a tree for files, and as a flat ``state_dict``."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from avalanche_isolation._errors import refusal
from avalanche_isolation.engine.model import Dispatcher
from avalanche_isolation.routing import ClassStatistics, InputStatistics, Router
from avalanche_isolation.subnets.io import files
from avalanche_isolation.subnets.io.snapshot import store_from_tree, store_tree
from avalanche_isolation.subnets.modules import named_tensors
from avalanche_isolation.subnets.objectives import (
    Objective,
    describe_objective,
    stored_objective,
)
from avalanche_isolation.subnets.store.tasks import TaskStore
from avalanche_isolation.subnets.store.usage import measure

_PREFIX = "isolation."
_HEADER = "header"

#: What a file gives a model: its tasks, its router and its objective.
Loaded = tuple[TaskStore, Router | None, Objective]


def _tree(dispatcher: Dispatcher, free_weights: bool = True) -> dict[str, Any]:
    return {
        "model": store_tree(dispatcher.store, free_weights),
        "router": dispatcher.router and dispatcher.router.name,
        "objective": describe_objective(dispatcher.objective),
    }


def model_tree(dispatcher: Dispatcher, free_weights: bool = True) -> dict[str, Any]:
    """The finished tasks, with their usage for readers that have no network."""
    usage = measure(dispatcher.store).to_dict()
    return _tree(dispatcher, free_weights) | {"usage": usage}


def from_tree(
    tree: Mapping[str, Any],
    module: torch.nn.Module,
    router: Router | None,
    objective: Objective | None,
    place: str,
) -> Loaded:
    """Rebuild what :func:`model_tree` gave, without changing ``module``.

    :param router: A user's own is needed again if the tasks were trained with it, and
        so is ``objective``.
    """
    if "model" not in tree:
        reason = "it holds a baseline's checkpoint, and no isolated model"
        raise refusal(place, reason, "open it with that baseline's restore")
    built_in = {each.name: each for each in (ClassStatistics(), InputStatistics())}
    if router is None or (router.name in built_in and router.name != tree["router"]):
        router = built_in.get(tree["router"])
    if tree["router"] not in (None, router and router.name):
        reason = f"it was trained with the router {tree['router']}"
        raise refusal(place, reason, "give that as router=")
    objective = stored_objective(tree["objective"], objective, place)
    store = store_from_tree(tree["model"], module, place)
    return store, router if tree["router"] else None, objective


def adopt(dispatcher: Dispatcher, loaded: Loaded) -> None:
    """Make loaded tasks the model's own."""
    for name, parameter in dispatcher.module.named_parameters():
        parameter.requires_grad_(name not in loaded[0].layout.frozen)
    dispatcher.active, dispatcher.preview, dispatcher.untouched = None, None, False
    dispatcher.store, dispatcher.router, dispatcher.objective = loaded


def load_into(dispatcher: Dispatcher, tree: Mapping[str, Any], place: str) -> Loaded:
    """Like :func:`from_tree`, for a model that was built as the stored one was."""
    built_in = tree.get("objective", {}).get("options") is not None
    objective = None if built_in else dispatcher.objective
    return from_tree(tree, dispatcher.module, dispatcher.router, objective, place)


def flat_state(dispatcher: Dispatcher, prefix: str) -> dict[str, Tensor]:
    """The entries that a ``state_dict`` has beside those of the scratch module."""
    tree = _tree(dispatcher)
    if (task := dispatcher.active) is not None:  # Early stopping rolls back to this.
        tree["active"] = {
            "index": task.index,
            "masks": {name: (a.reuse, a.keep) for name, a in task.layers.items()},
            "gates": task.gates.state_dict(),
        }
    header, tensors = files.flatten(tree)
    text = bytearray(json.dumps(header).encode())
    tensors[_HEADER] = torch.frombuffer(text, dtype=torch.uint8)
    return {prefix + _PREFIX + k: tensor.contiguous() for k, tensor in tensors.items()}


def _roll_back(dispatcher: Dispatcher, saved: Mapping[str, Any] | None) -> bool:
    """Restore the masks and gates of the task in training, if ``saved`` is of it."""
    task = dispatcher.active
    if task is None or saved is None or saved["index"] != task.index:
        return False
    if saved["gates"].keys() == task.gates.state_dict().keys():
        task.gates.load_state_dict(saved["gates"])
        for name, (reuse, keep) in saved["masks"].items():
            layer = task.layers[name]
            if not torch.equal(reuse := reuse.to(layer.reuse), layer.reuse):
                layer.set_reuse(reuse, layer.factors)
            layer.set_keep(keep.to(layer.keep))
    return True


def load_flat_state(
    dispatcher: Dispatcher, state: dict[str, Tensor], prefix: str
) -> None:
    """Take our entries out of ``state``, and fit the rest to the scratch module."""
    start, place = prefix + _PREFIX, "state_dict"
    ours = {k[len(start) :]: state.pop(k) for k in list(state) if k.startswith(start)}
    if _HEADER not in ours:
        remedy = "load a plain network's weights into it before wrapping it"
        raise refusal(place, "it is not the state of an IsolatedModel", remedy)
    header = json.loads(ours[_HEADER].cpu().numpy().tobytes())
    tree = files.unflatten(header, ours, place)
    if not _roll_back(dispatcher, tree.get("active")):
        adopt(dispatcher, load_into(dispatcher, tree, place))
    # The scratch head has the width of the task trained last, which nothing needs.
    for name, own in named_tensors(dispatcher.module).items():
        key = f"{prefix}module.{name}"
        if key in state and state[key].shape != own.shape:
            state[key] = own.detach()
