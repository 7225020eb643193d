"""Metric plugins for Avalanche's evaluator. Accuracies are fractions, as there."""

from __future__ import annotations

import copy
import csv
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import AlternativeValues, MetricValue
from avalanche.logging import BaseLogger
from avalanche.training.templates import SupervisedTemplate
from matplotlib.figure import Figure
from torch import Tensor

from avalanche_isolation._files import errors_naming, user_path
from avalanche_isolation.evaluation import plots, scores
from avalanche_isolation.evaluation.history import (
    ExperienceKey,
    History,
    whole_experience,
)
from avalanche_isolation.evaluation.size import strategy_size
from avalanche_isolation.evaluation.timeline import Timeline
from avalanche_isolation.models import IsolatedModel
from avalanche_isolation.subnets.objectives import Classification, Meter, Objective

__all__ = ["AccuracyMatrix", "Capacity", "MetricsCSVLogger", "RoutingAccuracy"]


class MatrixValue(AlternativeValues):
    """A matrix: text in a text logger, a figure in TensorBoard, and ``tensor``."""

    def __init__(self, tensor: Tensor, draw: Callable[[Any], Figure]):
        super().__init__(tensor)
        self.tensor, self._draw = tensor, draw

    def best_supported_value(self, *supported_types: type) -> Any:
        if Figure in supported_types:
            return self._draw(self.tensor.numpy())
        return super().best_supported_value(*supported_types)

    def __str__(self) -> str:
        return "\n" + np.array2string(self.tensor.numpy(), precision=4)


def _draw_scores(metric: str, matrix: np.ndarray) -> Figure:
    named = {f"{metric} (%)": (100 * matrix).tolist()}
    return plots.plot_accuracy_matrices(named, metric=metric)


def _objective(strategy: SupervisedTemplate) -> Objective:
    """What a strategy trains for. Avalanche's own train classifiers."""
    found = (getattr(part, "objective", None) for part in (strategy, strategy.model))
    return next((o for o in found if isinstance(o, Objective)), Classification())


def _emit(
    origin: Any, strategy: SupervisedTemplate, values: Mapping[str, Any], where: str
) -> list[MetricValue]:
    step = strategy.clock.train_iterations
    return [
        MetricValue(origin, f"{name}/{where}", value, step)
        for name, value in values.items()
        if value is not None
    ]


@dataclass
class _Row:
    """One stream's accuracies at one step of training.

    :param guessed: The experiences for which the model had no trained class.
    """

    step: int
    accuracies: dict[ExperienceKey, float] = field(default_factory=dict)
    guessed: set[ExperienceKey] = field(default_factory=set)


class AccuracyMatrix(PluginMetric[Tensor]):
    """The accuracy matrix, with ACC, BWT and FWT, for each evaluated stream.

    Evaluate after each experience. The metric then emits ``ACC``, ``BWT``, ``FWT`` and
    ``Accuracy_Matrix``, and leaves out any score for which an accuracy was not
    measured. FWT also needs an evaluation before any training, and is left out where an
    unseen experience has a new task label or only new classes. Under an objective other
    than classification, its score takes the place of accuracy. An accuracy is NaN if
    the outputs were NaN or infinite.

    - The latest evaluation since an experience began gives its row, so ``eval_every``
      works too. The parts of an online stream share the row of the experience that they
      were cut from, and :meth:`timeline` keeps every evaluation.
    - Experiences may be trained in any order. One that is trained again gets another
      row. Its BWT then starts from its last training, and its FWT from its first.
    - A second benchmark's columns follow the first's. Evaluate both test streams to get
      ACC.
    - After ``restore``, the earlier experiences are taken to be the first of the
      stream, and their rows are empty.

    A test experience belongs to the training experience at the same position of the
    same benchmark. If the streams name no benchmark, experiences with the same position
    and task label are paired in the order in which they were first seen.
    """

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        """Forget every measurement."""
        self._history = History()
        # By stream, and by the number of visits that had begun.
        self._rows: dict[str, dict[int, _Row]] = defaultdict(dict)
        self._trained: set[tuple[int, int]] = set()
        # By stream, and by the number of samples that had been seen.
        self._points: dict[str, dict[int, _Row]] = defaultdict(dict)
        self._samples, self._starts = 0, list[int]()
        self._detected: list[int] = []
        self._boundaries_taken = 0

    def result(self, stream: str = "test") -> Tensor:
        """Return the matrix, with NaN where nothing was measured.

        Rows are in the order of training. Columns are in the stream's order, and a
        second benchmark's follow the first's.
        """
        _, *rows = self._table(stream)
        columns = self._history.numbered(key for row in rows for key in row)
        matrix = np.full((len(rows), max(columns.values(), default=-1) + 1), np.nan)
        for index, row in enumerate(rows):
            for key, accuracy in row.items():
                matrix[index, columns[key]] = accuracy
        return torch.from_numpy(matrix)

    def timeline(self, stream: str = "test") -> Timeline:
        """Return every evaluation by the samples seen, with the stream's boundaries.

        It is in percent, for ``plots.plot_timelines``. Samples count from when this
        metric began to watch, and a true boundary is where a visit's first part began.
        """
        points = self._points[stream]
        columns = self._history.numbered(
            p for r in points.values() for p in r.accuracies
        )
        rows: list[list[float | None]] = []
        for row in points.values():
            rows.append([None] * (max(columns.values()) + 1))
            for key in row.accuracies.keys() - row.guessed:
                rows[-1][columns[key]] = 100 * row.accuracies[key]
        return Timeline(list(points), rows, self._starts[1:], list(self._detected))

    def _note_boundaries(self, strategy: SupervisedTemplate) -> None:
        """Take over the strategy's new boundaries, which count online samples only."""
        for plugin in (p for p in strategy.plugins if hasattr(p, "online_samples")):
            found, shift = plugin.boundaries, self._samples - plugin.online_samples
            new = found[self._boundaries_taken :]
            self._detected += [b + shift for b in new if b > -shift]
            self._boundaries_taken = len(found)

    def before_training_exp(self, strategy: SupervisedTemplate) -> None:
        kept = self._history.begin(strategy)
        if len(self._history.visits) > kept or not self._starts:
            self._starts.append(self._samples)
        self._samples += len(strategy.experience.dataset)
        self._note_boundaries(strategy)
        for rows in self._rows.values():
            for undone in [visits for visits in rows if visits > kept]:
                del rows[undone]
        self._trained |= _tasks_and_classes(strategy.experience)

    def before_eval(self, strategy: SupervisedTemplate) -> None:
        self._history.update(strategy)
        self._note_boundaries(strategy)
        self._meters: dict[tuple[str, ExperienceKey], Meter] = {}

    def before_eval_exp(self, strategy: SupervisedTemplate) -> None:
        experience = strategy.experience
        self._tested = experience.origin_stream.name, ExperienceKey.of(experience)

    def after_eval_iteration(self, strategy: SupervisedTemplate) -> None:
        if self._tested not in self._meters:
            self._meters[self._tested] = _objective(strategy).meter()
        self._meters[self._tested].update(strategy.mb_output, strategy.mb_y)

    def after_eval_exp(self, strategy: SupervisedTemplate) -> None:
        if self._tested not in self._meters:
            return
        (stream, key), meter = self._tested, self._meters[self._tested]
        rows, visits = self._rows[stream], len(self._history.visits)
        step = strategy.clock.train_iterations
        points = self._points[stream]
        if visits not in rows or rows[visits].step != step:
            rows[visits] = _Row(step)
        elif self._samples not in points:  # Samples came, and waited without a step.
            rows[visits] = copy.deepcopy(rows[visits])
        score = meter.compute(precise=True) if meter.finite else np.nan
        rows[visits].accuracies[key] = score
        told = getattr(strategy, "told_experience", False)
        if told or not self._trained & _tasks_and_classes(strategy.experience):
            rows[visits].guessed.add(key)
        points[self._samples] = rows[visits]

    def after_eval(self, strategy: SupervisedTemplate) -> list[MetricValue]:
        emitted = []
        streams = dict.fromkeys(stream for stream, _ in self._meters)
        for stream in streams if self._history.visits else ():
            values: dict[str, Any] = self._scores(stream)
            if (tensor := self.result(stream)).numel():
                draw = partial(_draw_scores, _objective(strategy).metric)
                values["Accuracy_Matrix"] = MatrixValue(tensor, draw)
            emitted += _emit(self, strategy, values, f"eval_phase/{stream}_stream")
        return emitted

    def _table(self, stream: str) -> list[dict[ExperienceKey, float]]:
        """The accuracies before training and in each visit, by trained experience."""
        visits, table = self._history.visits, []
        for count in range(len(visits) + 1):
            row = self._rows[stream].get(count, _Row(0))
            matched = self._history.match(row.accuracies, count)
            # An experience that is not trained yet goes with the rest of its stream.
            sources = {key.source: match.source for key, match in matched.items()}
            seen, named = set(visits[:count]), {}
            for key, accuracy in row.accuracies.items():
                source = sources.get(key.source, key.source)
                match = matched.get(key) or replace(key, source=source)
                trained = key in matched and match in seen
                if trained or not count or key not in row.guessed:
                    named[match if trained or match not in seen else key] = accuracy
            table.append(named)
        return table

    def _scores(self, stream: str) -> dict[str, float | None]:
        table, visits = self._table(stream), self._history.visits
        first = {key: visits.index(key) for key in visits}
        last = {key: count for count, key in enumerate(visits, 1)}
        latest = sorted(last, key=last.__getitem__)
        learned = [[table[last[row]].get(p) for p in latest] for row in latest]
        untrained, *before = ([table[i].get(p) for p in first] for i in first.values())
        return {
            "ACC": scores.average_accuracy(learned),
            "BWT": scores.backward_transfer(learned),
            "FWT": scores.forward_transfer([*before, []], untrained),
        }


def _tasks_and_classes(experience: Any) -> set[tuple[int, int]]:
    experience = whole_experience(experience)
    tasks = getattr(experience, "task_labels", [0])
    classes = getattr(experience, "classes_in_this_experience", [0])
    return {(int(task), int(label)) for task in tasks for label in classes}


class Capacity(PluginMetric[dict[str, float]]):
    """Reports how many weights and bytes the model uses.

    After each experience, any model gives ``Used_Params`` and ``Stored_Bytes``. The
    latter includes a replay buffer, at one byte for each value of an image.

    An isolated model also gives ``Used_Fraction`` and ``Router_Bytes``. If the
    experience finished a task, it gives that task's ``Pruning_Rate`` and ``Reuse``,
    which is the share of older tasks' weights that it reuses. After each epoch it gives
    ``Keep_Ratio/LAYER``: the share of that layer that the task in training uses, reused
    weights included.
    """

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        """Forget the last measurement."""
        self._values: dict[str, Any] = {}
        self._finished: set[int] = set()

    def result(self) -> dict[str, float]:
        """Return the values after the last experience, by name."""
        return {name: v for name, v in self._values.items() if v is not None}

    def after_training_epoch(self, strategy: SupervisedTemplate) -> list[MetricValue]:
        if not isinstance(strategy.model, IsolatedModel):
            return []
        ratios = strategy.model.keep_ratios()
        values = {f"Keep_Ratio/{layer}": ratio for layer, ratio in ratios.items()}
        return _emit(self, strategy, values, "train_phase/train_stream")

    def before_training(self, strategy: SupervisedTemplate) -> None:
        self._finished = set(getattr(strategy.model, "subnetworks", ()))

    def after_training_exp(self, strategy: SupervisedTemplate) -> list[MetricValue]:
        size = strategy_size(strategy)
        self._values = {
            "Used_Params": size.used_params,
            "Stored_Bytes": size.stored_bytes,
        }
        if isinstance(strategy.model, IsolatedModel):
            self._values["Used_Fraction"] = size.used_fraction
            self._values["Router_Bytes"] = size.router_bytes
            if strategy.model.subnetworks.keys() - self._finished:
                self._values |= _newest_task_values(strategy)
            self._finished = set(strategy.model.subnetworks)
        return _emit(self, strategy, self._values, "train_phase/train_stream")


def _newest_task_values(strategy: SupervisedTemplate) -> dict[str, float | None]:
    *older, task = strategy.model.usage().tasks
    frozen = sum(earlier.owned for earlier in older)
    records = [r for p in strategy.plugins for r in getattr(p, "records", ())]
    return {
        "Reuse": task.reused / frozen if frozen else None,
        "Pruning_Rate": {r.subnetwork: r.rate for r in records}.get(task.subnetwork),
    }


class RoutingAccuracy(PluginMetric[Tensor]):
    """How often the router sends a sample to a subnetwork of its own experience.

    Emits ``Routing_Acc``, averaged over the finished experiences that were
    evaluated, and ``Routing_Confusion``. It routes every evaluated batch once more,
    and is silent for a model that does not route.
    """

    def __init__(self) -> None:
        super().__init__()
        self._history = History()
        self.reset()

    def reset(self) -> None:
        """Forget the last evaluation."""
        self._counts = torch.zeros(0, 0, dtype=torch.long, device="cpu")

    def result(self) -> Tensor:
        """Return counts: a row for each experience, a column for each subnetwork."""
        return self._counts

    def before_training_exp(self, strategy: SupervisedTemplate) -> None:
        self._history.begin(strategy)

    def before_eval(self, strategy: SupervisedTemplate) -> None:
        self.reset()
        self._history.update(strategy)
        self._routes: dict[str, dict[ExperienceKey, Counter[int]]] = defaultdict(dict)

    def before_eval_exp(self, strategy: SupervisedTemplate) -> None:
        key = ExperienceKey.of(strategy.experience)
        routes = self._routes[strategy.experience.origin_stream.name]
        self._found = routes.setdefault(key, Counter())
        self._routed = getattr(strategy.model, "routes", False) and any(
            owner == key or owner.resembles(key)
            for owner in self._history.owners.values()
        )

    def after_eval_iteration(self, strategy: SupervisedTemplate) -> None:
        if self._routed:
            self._found.update(strategy.model.route(strategy.mb_x).tolist())

    def after_eval(self, strategy: SupervisedTemplate) -> list[MetricValue]:
        history, emitted = self._history, []
        owners, rows = history.owners, history.numbered(history.owners.values())
        for stream, routes in self._routes.items():
            shape = max(rows.values(), default=-1) + 1, max(owners, default=-1) + 1
            counts, shares = np.zeros(shape, np.int64), []
            for key, match in history.match(routes, len(history.visits)).items():
                if match in rows and (found := routes[key]):
                    counts[rows[match]] = [found[i] for i in range(shape[1])]
                    own = sum(found[i] for i, owner in owners.items() if owner == match)
                    shares.append(own / found.total())
            if shares:
                self._counts = torch.from_numpy(counts)
                values = {
                    "Routing_Acc": float(np.mean(shares)),
                    "Routing_Confusion": MatrixValue(self._counts, plots.plot_routing),
                }
                emitted += _emit(self, strategy, values, f"eval_phase/{stream}_stream")
        return emitted


class MetricsCSVLogger(BaseLogger):
    """Append every number to a file with the columns ``metric, step, value``.

    Avalanche's ``CSVLogger`` has fixed columns and drops any other metric. Here a
    matrix gives a line for each entry, named ``METRIC/ROW/COLUMN``.
    """

    def __init__(self, path: str | os.PathLike[str]):
        super().__init__()
        self._path = user_path(path)
        self._path.parent.mkdir(parents=True, exist_ok=True)

    def log_single_metric(self, name: str, value: Any, x_plot: int) -> None:
        if isinstance(value, Tensor) and not value.dim():
            value = value.item()
        rows = [(name, x_plot, value)] if isinstance(value, int | float) else []
        if isinstance(value, MatrixValue):
            rows = [
                (f"{name}/{row}/{column}", x_plot, entry.item())
                for (row, column), entry in np.ndenumerate(value.tensor.numpy())
                if not np.isnan(entry)
            ]
        with (
            errors_naming(self._path),
            self._path.open("a", newline="", encoding="utf-8") as file,
        ):
            header = [] if file.tell() else [("metric", "step", "value")]
            csv.writer(file, lineterminator="\n").writerows([*header, *rows])
