"""Saving a strategy's run with its model, and restoring it."""

from __future__ import annotations

import os
import warnings
from typing import Any

from avalanche.training.templates import SupervisedTemplate

from avalanche_isolation._errors import refusal
from avalanche_isolation.engine import state
from avalanche_isolation.subnets.io import files
from avalanche_isolation.subnets.io.records import records_from_tree, records_tree
from avalanche_isolation.subnets.randomness import set_random_state
from avalanche_isolation.training.isolation.plugin import IsolationPlugin
from avalanche_isolation.training.stock import history, plugins

_AS_THEN = "build the strategy as it was built then"


def _method(strategy: SupervisedTemplate, plugin: IsolationPlugin) -> str:
    schedule = plugins.schedule_state(strategy)
    return (
        f"{plugin.reuse.stored_name}, {plugin.allocation.stored_name}, "
        f"{type(strategy.optimizer).__name__}, "
        f"{len(schedule['groups'])} parameter group(s) and "
        f"{len(schedule['schedulers'])} scheduler(s)"
    )


def save(
    path: str | os.PathLike[str], strategy: SupervisedTemplate, plugin: IsolationPlugin
) -> None:
    """Write a strategy's model and run to one file."""
    engine = strategy.model.engine
    if engine.active is not None:
        remedy = "save between calls of train, or in a plugin's after_training"
        raise refusal("save", "an experience is in training", remedy)
    for other in strategy.plugins:
        if hasattr(other, "storage_policy"):
            name = type(other).__name__
            warnings.warn(f"The samples in {name} are not saved.", stacklevel=3)
    run = plugin._state(strategy) | {
        "method": _method(strategy, plugin),
        "records": records_tree(plugin.records),
        "metrics": history.history_state(strategy, engine.store),
        "online": plugin._online and plugin._online.tasks.state_dict(),
    }
    state.save(path, engine.finished, engine.module, run=run)


def restore(
    path: str | os.PathLike[str], strategy: SupervisedTemplate, plugin: IsolationPlugin
) -> None:
    """Undo :func:`save`, or change nothing if the file does not fit."""
    place, tree, model = os.fspath(path), files.read(path), strategy.model
    if "run" not in tree:
        reason = "it holds a model and no run"
        raise refusal(place, reason, "open it with IsolatedModel.load")
    if (saved := tree["run"]["method"]) != (own := _method(strategy, plugin)):
        raise refusal(place, f"it was run with {saved}, not with {own}", _AS_THEN)
    network, before = model.module, model.objective
    module, tree, loaded = model._load(tree, place)
    if loaded.objective != before:
        reason = f"it was trained with the objective {loaded.objective}"
        raise refusal(place, reason, _AS_THEN)
    run: dict[str, Any] = tree["run"]
    plugin._set_state(strategy, run)
    plugin.records = records_from_tree(run["records"])
    model._adopt(module, loaded)
    if module is not network:
        plugins.swap_network(strategy, network, module)
    plugin._online = None
    if run.get("online"):
        plugin._online_driver(strategy).tasks.load_state_dict(run["online"])
    set_random_state(run["random"])
    history.start_history(strategy, loaded.store, run.get("metrics", {}))
