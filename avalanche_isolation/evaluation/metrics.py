"""Metric plugins for Avalanche's evaluator. Accuracies are fractions, as there."""

from __future__ import annotations

import csv
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import AlternativeValues, MetricValue
from avalanche.logging import BaseLogger
from avalanche.training.templates import SupervisedTemplate
from matplotlib.figure import Figure
from torch import Tensor

from avalanche_isolation.evaluation import plots, scores
from avalanche_isolation.evaluation.size import model_size
from avalanche_isolation.models import IsolatedModel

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


def _draw_accuracies(matrix: np.ndarray) -> Figure:
    return plots.plot_accuracy_matrices({"accuracy (%)": (100 * matrix).tolist()})


def _emit(
    origin: Any, strategy: SupervisedTemplate, values: Mapping[str, Any], where: str
) -> list[MetricValue]:
    step = strategy.clock.train_iterations
    return [
        MetricValue(origin, f"{name}/{where}", value, step)
        for name, value in values.items()
        if value is not None
    ]


class AccuracyMatrix(PluginMetric[Tensor]):
    """The accuracy matrix, with ACC, BWT and FWT, for each evaluated stream.

    Train the experiences in order and evaluate after each. The latest evaluation
    since an experience began gives its row, so ``eval_every`` works too. FWT also
    needs an evaluation before any training, and is left out where an unseen
    experience has a new task label or only new classes.
    """

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        """Forget every measurement."""
        self._entries: dict[str, dict[tuple[int, int], float]] = defaultdict(dict)
        self._trained: set[tuple[int, int]] = set()
        self._row = -1

    def result(self, stream: str = "test") -> Tensor:
        """Return a row for each trained experience, NaN where nothing was measured."""
        entries = self._entries[stream]
        width = max((column + 1 for _, column in entries), default=0)
        matrix = torch.full((self._row + 1, width), torch.nan, dtype=torch.float64)
        for (row, column), accuracy in entries.items():
            if row >= 0:
                matrix[row, column] = accuracy
        return matrix

    def before_training_exp(self, strategy: SupervisedTemplate) -> None:
        self._row = strategy.clock.train_exp_counter
        self._trained |= _tasks_and_classes(strategy.experience)

    def before_eval(self, strategy: SupervisedTemplate) -> None:
        self._row = max(self._row, strategy.clock.train_exp_counter - 1)  # Restored.
        self._streams: dict[str, None] = {}

    def before_eval_exp(self, strategy: SupervisedTemplate) -> None:
        self._right: Any = 0
        self._seen = 0

    def after_eval_iteration(self, strategy: SupervisedTemplate) -> None:
        self._right += (strategy.mb_output.argmax(1) == strategy.mb_y).sum()
        self._seen += len(strategy.mb_y)

    def after_eval_exp(self, strategy: SupervisedTemplate) -> None:
        experience = strategy.experience
        stream, column = experience.origin_stream.name, experience.current_experience
        self._streams[stream] = None
        unseen = 0 <= self._row < column
        answerable = self._trained & _tasks_and_classes(experience) and not getattr(
            strategy, "told_experience", False
        )
        if self._seen and (answerable or not unseen):
            self._entries[stream][self._row, column] = int(self._right) / self._seen

    def after_eval(self, strategy: SupervisedTemplate) -> list[MetricValue]:
        emitted = []
        for stream in self._streams if self._row >= 0 else ():
            entries, count = self._entries[stream], self._row + 1
            untrained, *matrix = (
                [entries.get((row, column)) for column in range(count)]
                for row in range(-1, count)
            )
            tensor = self.result(stream)
            values = {
                "ACC": scores.average_accuracy(matrix),
                "BWT": scores.backward_transfer(matrix),
                "FWT": scores.forward_transfer(matrix, untrained),
            }
            where = f"eval_phase/{stream}_stream"
            emitted += _emit(self, strategy, values, where)
            if tensor.numel():
                drawn = {"Accuracy_Matrix": MatrixValue(tensor, _draw_accuracies)}
                emitted += _emit(self, strategy, drawn, where)
        return emitted


def _tasks_and_classes(experience: Any) -> set[tuple[int, int]]:
    tasks = getattr(experience, "task_labels", [0])
    classes = getattr(experience, "classes_in_this_experience", [0])
    return {(int(task), int(label)) for task in tasks for label in classes}


class Capacity(PluginMetric[dict[str, float]]):
    """What the model uses, after each experience, and its keep ratios, each epoch.

    Any model gives ``Used_Params`` and ``Stored_Bytes``. An isolated one adds
    ``Used_Fraction``, ``Router_Bytes``, ``Keep_Ratio/LAYER``, the chosen
    ``Pruning_Rate``, and ``Reuse``: the share of older tasks' weights that the
    task reuses.
    """

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        """Forget the last measurement."""
        self._values: dict[str, Any] = {}

    def result(self) -> dict[str, float]:
        """Return the values after the last experience, by name."""
        return {name: v for name, v in self._values.items() if v is not None}

    def after_training_epoch(self, strategy: SupervisedTemplate) -> list[MetricValue]:
        if not isinstance(strategy.model, IsolatedModel):
            return []
        ratios = strategy.model.keep_ratios()
        values = {f"Keep_Ratio/{layer}": ratio for layer, ratio in ratios.items()}
        return _emit(self, strategy, values, "train_phase/train_stream")

    def after_training_exp(self, strategy: SupervisedTemplate) -> list[MetricValue]:
        size = model_size(strategy.model)
        self._values = {
            "Used_Params": size.used_params,
            "Stored_Bytes": size.stored_bytes,
        }
        if isinstance(strategy.model, IsolatedModel):
            *older, task = strategy.model.usage().tasks
            frozen = sum(earlier.owned for earlier in older)
            records = [r for p in strategy.plugins for r in getattr(p, "records", ())]
            self._values |= {
                "Used_Fraction": size.used_fraction,
                "Router_Bytes": size.router_bytes,
                "Reuse": task.reused / frozen if frozen else None,
                "Pruning_Rate": records[-1].rate if records else None,
            }
        return _emit(self, strategy, self._values, "train_phase/train_stream")


class RoutingAccuracy(PluginMetric[Tensor]):
    """How often the router sends a sample to its own experience's subnetwork.

    Emits ``Routing_Acc``, averaged over the finished experiences that were
    evaluated, and ``Routing_Confusion``. It routes every evaluated batch once more,
    and is silent for a model that does not route.
    """

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        """Forget the last evaluation."""
        self._counts = torch.zeros(0, 0, dtype=torch.long)
        self._stream = ""

    def result(self) -> Tensor:
        """Return counts: a row for each experience, a column for each subnetwork."""
        return self._counts

    def before_eval(self, strategy: SupervisedTemplate) -> None:
        self.reset()
        if getattr(strategy.model, "routes", False):
            count = max(strategy.model.subnetworks, default=-1) + 1
            self._counts = torch.zeros(count, count, dtype=torch.long)

    def after_eval_iteration(self, strategy: SupervisedTemplate) -> None:
        index = strategy.experience.current_experience
        if len(self._counts) and index in strategy.model.subnetworks:
            self._stream = strategy.experience.origin_stream.name
            routes = strategy.model.route(strategy.mb_x).cpu()
            count = len(self._counts)
            self._counts[index] += routes.bincount(minlength=count)[:count]

    def after_eval(self, strategy: SupervisedTemplate) -> list[MetricValue]:
        if not self._counts.any():
            return []
        shares = self._counts.diagonal().double() / self._counts.sum(1)
        values = {
            "Routing_Acc": float(shares.nanmean()),
            "Routing_Confusion": MatrixValue(self._counts, plots.plot_routing),
        }
        return _emit(self, strategy, values, f"eval_phase/{self._stream}_stream")


class MetricsCSVLogger(BaseLogger):
    """Append every number to a file with the columns ``metric, step, value``.

    Avalanche's ``CSVLogger`` has fixed columns and drops any other metric. Here a
    matrix gives a line for each entry, named ``METRIC/ROW/COLUMN``.
    """

    def __init__(self, path: str | os.PathLike[str]):
        super().__init__()
        self._path = Path(path)
        self._path.parent.mkdir(parents=True, exist_ok=True)

    def log_single_metric(self, name: str, value: Any, x_plot: int) -> None:
        rows = [(name, x_plot, value)] if isinstance(value, int | float) else []
        if isinstance(value, MatrixValue):
            rows = [
                (f"{name}/{row}/{column}", x_plot, entry.item())
                for (row, column), entry in np.ndenumerate(value.tensor.numpy())
                if not np.isnan(entry)
            ]
        with self._path.open("a", newline="", encoding="utf-8") as file:
            header = [] if file.tell() else [("metric", "step", "value")]
            csv.writer(file, lineterminator="\n").writerows([*header, *rows])
