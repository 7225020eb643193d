"""What Avalanche's metrics remember of earlier experiences, as plain data.

Where an earlier measurement is missing, it becomes NaN, so that a metric such as
forgetting gives NaN and not 0.
"""

from __future__ import annotations

import copy
import math
import warnings
from collections import Counter
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import torch
from avalanche.evaluation import metrics as stock
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.templates import SupervisedTemplate

from avalanche_isolation.subnets.store.tasks import TaskStore
from avalanche_isolation.training.stock.experiences import position

_STARTED = "_history_started"  # Set on a metric whose history is accounted for.
# Each metric's attributes that hold its history. A file has them under these names.
_CLASSES = "classes_seen_so_far", "classes_splits"
_REMEMBERED: dict[type, tuple[str, ...]] = {
    stock.GenericExperienceForgetting: ("train_exp_id", "forgetting.initial"),
    stock.GenericExperienceForwardTransfer: (
        *("train_exp_id", "at_init"),
        *("forward_transfer.initial", "forward_transfer.previous"),
    ),
    stock.TrainedExperienceAccuracy: ("_current_experience",),
    stock.TrainedExperienceTopkAccuracy: ("_current_experience",),
    stock.AccuracyMatrixPluginMetric: ("matrix", "num_training_steps"),
    stock.CumulativeAccuracyPluginMetric: _CLASSES,
    stock.CumulativeForgettingPluginMetric: (*_CLASSES, "initial", "train_task_id"),
    stock.MeanScoresEvalPluginMetric: ("mean_scores.new_classes",),
    stock.AMCAPluginMetric: (),  # See _amca_state.
}


class _NaNIfMissing(dict[int, float]):
    def __missing__(self, key: int) -> float:
        return math.nan


def metrics_of(strategy: SupervisedTemplate) -> list[Any]:
    """The metrics of every evaluator among a strategy's plugins."""
    evaluators = (p for p in strategy.plugins if isinstance(p, EvaluationPlugin))
    return [metric for evaluator in evaluators for metric in evaluator.metrics]


def _remembering(strategy: SupervisedTemplate) -> dict[str, Any]:
    """The metrics that have a history, by the names that a file gives them."""
    found, seen = {}, Counter[str]()
    for metric in metrics_of(strategy):
        if isinstance(metric, tuple(_REMEMBERED)):
            seen[name := type(metric).__name__] += 1
            found[name if seen[name] == 1 else f"{name} {seen[name]}"] = metric
    return found


def _paths(metric: Any) -> tuple[str, ...]:
    return next(v for kind, v in _REMEMBERED.items() if isinstance(metric, kind))


def _to_plain(value: Any) -> Any:
    """Write sets of classes as tuples, which nothing else here is."""
    if isinstance(value, Mapping):
        return {int(key): _to_plain(each) for key, each in value.items()}
    return tuple(sorted(map(int, value))) if isinstance(value, set) else value


def _from_plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _from_plain(each) for key, each in value.items()}
    return set(value) if isinstance(value, tuple) else value


def _amca_state(metric: Any) -> dict[str, Any]:
    """Each stream's classes and its mean class accuracies so far, by task label."""
    streams = copy.deepcopy(metric._ms_amca)
    streams.finish_phase()
    return {
        name: [
            _to_plain(amca._class_accuracies.classes),
            dict(amca._prev_exps_accuracies),
        ]
        for name, amca in streams._amcas.items()
    }


def _set_amca_state(metric: Any, state: Mapping[str, Any]) -> None:
    streams = metric._ms_amca
    streams._amcas.clear()
    for name, (classes, accuracies) in state.items():
        streams.set_stream(name)
        if amca := streams._amcas.get(name):
            amca._class_accuracies.classes.update(_from_plain(classes))
            amca._class_accuracies.reset()
            amca._prev_exps_accuracies.update(accuracies)
    streams._streams_in_this_phase.clear()


def _set_state(metric: Any, state: Mapping[str, Any]) -> None:
    if isinstance(metric, stock.AMCAPluginMetric):
        _set_amca_state(metric, state)
    for path in _paths(metric):
        owner, _, name = path.rpartition(".")
        holder = attrgetter(owner)(metric) if owner else metric
        setattr(holder, name, _from_plain(state[path]))


def _unknown_past(store: TaskStore) -> dict[str, Any]:
    """The history of a model whose tasks were trained in order and never evaluated."""
    count, seen, splits = store.next_id, set[int](), {}
    for index, subnetwork in store.subnetworks.items():
        splits[index] = seen = seen | set(subnetwork.classes)
    newest = list(store.subnetworks.values())[-1:]
    unmeasured = dict.fromkeys(range(count - 1), math.nan)
    last = count - 1 if count else None
    return {
        **dict.fromkeys(["train_exp_id", "train_task_id", "num_training_steps"], last),
        "_current_experience": last or 0,
        "at_init": not count,
        "initial": unmeasured,
        "forgetting.initial": unmeasured,
        "forward_transfer.initial": {},
        "forward_transfer.previous": dict.fromkeys(range(1, count), math.nan),
        "matrix": torch.full((count, count), math.nan),
        "classes_seen_so_far": _to_plain(seen),
        "classes_splits": _to_plain(splits),
        "mean_scores.new_classes": newest[0].classes if newest else (),
    }


def start_history(
    strategy: SupervisedTemplate,
    store: TaskStore,
    saved: Mapping[str, Any] | None = None,
) -> None:
    """Account for the tasks that ``store`` had before a metric first saw it.

    :param saved: What :func:`history_state` gave, if a run is being restored.
    """
    late = []
    for name, metric in _remembering(strategy).items():
        if saved and name in saved:
            _set_state(metric, saved[name])
        elif saved is not None or (store.next_id and not hasattr(metric, _STARTED)):
            _set_state(metric, _unknown_past(store) if _paths(metric) else {})
            late.append(name)
        setattr(metric, _STARTED, True)
        if isinstance(metric, stock.GenericExperienceForwardTransfer):
            transfer = metric.forward_transfer
            transfer.initial = _NaNIfMissing(transfer.initial)
    if late and store.next_id:
        warnings.warn(
            f"The model's earlier tasks were not measured by {', '.join(late)}. "
            "Values that need those measurements are NaN, and AMCA starts again. To "
            "keep them, save and restore a strategy that has these metrics.",
            stacklevel=2,
        )


def close_experience(strategy: SupervisedTemplate) -> None:
    """Called as an experience starts, too late to measure the one before it."""
    for metric in metrics_of(strategy):
        if isinstance(metric, stock.GenericExperienceForgetting):
            initial, last = metric.forgetting.initial, metric.train_exp_id
        elif isinstance(metric, stock.CumulativeForgettingPluginMetric):
            initial, last = metric.initial, metric.train_task_id
        else:
            continue
        if last not in (None, position(strategy.experience)):
            initial.setdefault(last, math.nan)


def history_state(strategy: SupervisedTemplate, store: TaskStore) -> dict[str, Any]:
    """What the metrics remember, for a file."""
    start_history(strategy, store)
    return {
        name: _amca_state(metric)
        if isinstance(metric, stock.AMCAPluginMetric)
        else {path: _to_plain(attrgetter(path)(metric)) for path in _paths(metric)}
        for name, metric in _remembering(strategy).items()
    }
