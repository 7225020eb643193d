"""Keeping the user's optimizer and other plugins right across tasks."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from avalanche.benchmarks.utils.data_loader import ReplayDataLoader
from avalanche.training.plugins import (
    EarlyStoppingPlugin,
    LRSchedulerPlugin,
    ReplayPlugin,
)
from avalanche.training.templates import SupervisedTemplate
from torch import nn


def _of_kind(strategy: SupervisedTemplate, kind: type) -> list[Any]:
    return [plugin for plugin in strategy.plugins if isinstance(plugin, kind)]


def restart_early_stopping(strategy: SupervisedTemplate, label: int) -> None:
    """Make early stopping watch this task, and forget every state and value so far.

    Its best state could otherwise be from before pruning, and its best value from
    another task.
    """
    metrics = strategy.evaluator.last_metric_results
    for plugin in _of_kind(strategy, EarlyStoppingPlugin):
        plugin.best_state = plugin.best_val = plugin.best_step = None
        stem = f"{plugin.metric_name}/eval_phase/{plugin.val_stream_name}"
        for key in [key for key in metrics if key.startswith(stem)]:
            del metrics[key]
        labelled = hasattr(strategy.experience, "task_labels")
        if plugin.metric_name.endswith("_Exp") and labelled:
            plugin.metric_key = f"{stem}/Task{label:03}"


def train_on(
    strategy: SupervisedTemplate, dataset: Any, arguments: dict[str, Any]
) -> None:
    """Change the data in the middle of an experience, if the loader can be rebuilt.

    A loader that an unknown plugin put in place stays, with the data that it has.
    """
    before = strategy.adapted_dataset, strategy.dataloader
    made = getattr(strategy, "_train_loader", before[1])
    if made is not before[1] and not isinstance(before[1], ReplayDataLoader):
        return
    strategy.adapted_dataset = dataset
    strategy.make_train_dataloader(**arguments)
    for plugin in _of_kind(strategy, ReplayPlugin):
        plugin.before_training_exp(strategy, **arguments)
    if type(strategy.dataloader) is not type(before[1]):
        strategy.adapted_dataset, strategy.dataloader = before


def swap_network(strategy: SupervisedTemplate, old: nn.Module, new: nn.Module) -> None:
    """Give the optimizer's first group a new network's parameters for the old one's."""
    groups, gone = strategy.optimizer.param_groups, set(old.parameters())
    for group in groups:
        group["params"] = [p for p in group["params"] if p not in gone]
    groups[0]["params"] += new.parameters()
    strategy.optimized_param_id = None


def schedule_state(strategy: SupervisedTemplate) -> dict[str, Any]:
    """The settings of the optimizer's groups and the state of every scheduler."""
    groups = [
        {key: value for key, value in group.items() if not key.startswith("param")}
        for group in strategy.optimizer.param_groups
    ]
    plugins = _of_kind(strategy, LRSchedulerPlugin)
    schedulers = [_plain(plugin.scheduler.state_dict()) for plugin in plugins]
    return copy.deepcopy({"groups": groups, "schedulers": schedulers})


@contextmanager
def keeping_edits(
    strategy: SupervisedTemplate, before: list[dict[str, Any]]
) -> Iterator[None]:
    """Keep through an undoing what the user has set in the groups meanwhile."""
    groups = strategy.optimizer.param_groups
    edits = [
        {key: value for key, value in now.items() if value is not then.get(key)}
        for now, then in zip(groups, before, strict=False)
    ]
    yield
    for group, edit in zip(groups, edits, strict=False):
        group.update(edit)


def _plain(state: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if not callable(value)}


def set_schedule_state(strategy: SupervisedTemplate, state: dict[str, Any]) -> None:
    """Put back what :func:`schedule_state` gave."""
    state = copy.deepcopy(state)
    plugins = _of_kind(strategy, LRSchedulerPlugin)
    for plugin, saved in zip(plugins, state["schedulers"], strict=True):
        plugin.scheduler.load_state_dict(saved)
    for group, saved in zip(
        strategy.optimizer.param_groups, state["groups"], strict=True
    ):
        group.update(saved)
