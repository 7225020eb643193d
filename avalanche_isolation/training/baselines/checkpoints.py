"""Saving a baseline's run, and restoring it from a file of any format version."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import nn

from avalanche_isolation._errors import refusal
from avalanche_isolation._files import user_path
from avalanche_isolation.models.backbones import network_for
from avalanche_isolation.subnets.io import files, names
from avalanche_isolation.subnets.objectives import describe_objective
from avalanche_isolation.subnets.randomness import random_state, set_random_state
from avalanche_isolation.training.baselines.per_task import PerTask
from avalanche_isolation.training.stock import plugins

_VERSION_1 = "avalanche-isolation-baseline/1 "  # The strategy's class follows.
_BUILD_ALIKE = "build the strategy as it was built then"


def save(path: str | os.PathLike[str], strategy: Any) -> None:
    """Write a baseline's model, clock, schedule and random streams to one file."""
    model = strategy.model
    saved = {
        "method": strategy._stored_name,
        "objective": describe_objective(strategy.objective)["name"],
        "layout": model._heads_state() if isinstance(model, PerTask) else None,
        "state": model.state_dict(),
        "clock": vars(strategy.clock),
        "schedule": plugins.schedule_state(strategy),
        "random": random_state(),
        "memory": strategy._extra_state(),
        "library": names.library_release(model),
    }
    files.write(path, {"baseline": _renamed(saved, model, names.stored_names)})


def restore(path: str | os.PathLike[str], strategy: Any) -> None:
    """Undo :func:`save`, in a new strategy."""
    place, saved = os.fspath(path), _read_version_1(path) or _read(path)
    own = strategy._stored_name, describe_objective(strategy.objective)["name"]
    if (saved["method"], saved["objective"]) != own:
        reason = f"it was saved by {saved['method']}, for {saved['objective']}"
        raise refusal(place, reason, _BUILD_ALIKE)
    if strategy.clock.train_exp_counter or getattr(strategy.model, "widths", None):
        raise refusal("restore", "this strategy has trained", "build a new one")
    try:
        _match_network(strategy, saved["state"])
        if isinstance(model := strategy.model, PerTask) and saved["layout"]:
            model._load_heads_state(saved["layout"])
        saved = _renamed(saved, model, names.present_names)
        model.load_state_dict(saved["state"])
        if saved["schedule"]:
            plugins.set_schedule_state(strategy, saved["schedule"])
    except (AttributeError, KeyError, RuntimeError, ValueError) as error:
        reason = f"it does not fit this network, optimizer or scheduler ({error})"
        release = f", with {saved['library']}" if saved.get("library") else ""
        raise refusal(place, reason, _BUILD_ALIKE + release) from error
    model.to(strategy.device)
    vars(strategy.clock).update(saved["clock"])
    strategy._load_extra_state(saved["memory"])
    set_random_state(saved["random"])


def _renamed(
    saved: dict[str, Any], model: nn.Module, naming: Callable[[nn.Module], Any]
) -> dict[str, Any]:
    """Rename the model's tensors, also where a key of the memory ends in one."""
    new = naming(model)
    memory = {
        "/".join(names.renamed(key.split("/"), new)): tensor
        for key, tensor in saved["memory"].items()
    }
    return saved | {"state": names.renamed(saved["state"], new), "memory": memory}


def _match_network(strategy: Any, keys: Iterable[str]) -> None:
    """Give the strategy the text classifier of 0.2.0, if the file was trained on it."""
    model, network = strategy.model, strategy._network
    paths = (f"{path}." for path, each in model.named_modules() if each is network)
    prefix = next(paths, "").lstrip(".")
    whole: AbstractContextManager[Any]
    whole = model._with_own_head() if isinstance(model, PerTask) else nullcontext()
    with whole:
        earlier = network_for(network, (key.removeprefix(prefix) for key in keys))
        if earlier is network:
            return
        plugins.swap_network(strategy, network, earlier)
    strategy._network, strategy.model = earlier, strategy._model_for(earlier)


def _read(path: str | os.PathLike[str]) -> dict[str, Any]:
    if "baseline" not in (tree := files.read(path)):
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
    keys = [key for key in tensors if key.startswith("model/")]
    return {
        "method": header["format"].removeprefix(_VERSION_1),
        "objective": "classification",
        "layout": {"head": None, "linear_heads": True, "widths": state["widths"]},
        "state": {key.removeprefix("model/"): tensors.pop(key) for key in keys},
        "clock": state["clock"],
        "schedule": None,
        "random": random_state() | {"torch": tensors.pop("random")},
        "memory": tensors,
    }
