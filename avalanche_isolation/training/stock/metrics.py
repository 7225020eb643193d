"""Corrections to Avalanche's metrics, and the refusal of those that cannot work.

``training/isolation/stock_metrics.py`` lists them for users.
"""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from avalanche.evaluation import GenericPluginMetric
from avalanche.evaluation import metrics as stock
from avalanche.evaluation.metrics.accuracy import AccuracyPluginMetric
from avalanche.evaluation.metrics.class_accuracy import ClassAccuracyPluginMetric
from avalanche.evaluation.metrics.mac import MACPluginMetric
from avalanche.evaluation.metrics.mean_scores import MeanScoresPluginMetricABC
from avalanche.evaluation.metrics.topk_acc import TopkAccuracyPluginMetric
from avalanche.logging import InteractiveLogger
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor

from avalanche_isolation._errors import Problem, raise_any
from avalanche_isolation.subnets.heads import ABSENT, pad_outputs, width_of
from avalanche_isolation.subnets.objectives import Objective
from avalanche_isolation.subnets.randomness import seeded
from avalanche_isolation.training.stock.history import metrics_of

_CUMULATIVE = (
    stock.CumulativeAccuracyPluginMetric,
    stock.CumulativeForgettingPluginMetric,
)
_BY_TASK_LABEL = (
    stock.AccuracyPerTaskPluginMetric,
    ClassAccuracyPluginMetric,
    stock.AMCAPluginMetric,
    stock.LabelsRepartitionPlugin,
)
_NEED_CLASSES = (
    *_CUMULATIVE,
    *_BY_TASK_LABEL,
    AccuracyPluginMetric,
    TopkAccuracyPluginMetric,
    MeanScoresPluginMetricABC,
    stock.AccuracyMatrixPluginMetric,
    stock.ExperienceForgetting,
    stock.StreamForgetting,
    stock.ExperienceForwardTransfer,
    stock.StreamForwardTransfer,
    stock.StreamConfusionMatrix,
    stock.WandBStreamConfusionMatrix,
)
_DEFAULT = [
    *(stock.EpochAccuracy, stock.ExperienceAccuracy, stock.StreamAccuracy),
    *(stock.EpochLoss, stock.ExperienceLoss, stock.StreamLoss),
]
_DETECTION = "avalanche.evaluation.metrics.detection"  # It needs extra packages.


class _ObjectiveScore(GenericPluginMetric):
    """The objective's score over an epoch, an experience or a stream.

    A stream's is the mean over its experiences, weighted by samples as Avalanche's
    accuracy is. One meter for all would mix outputs that mean different things.
    """

    def __init__(self, objective: Objective, span: str, suffix: str):
        mode = "train" if span == "epoch" else "eval"
        super().__init__(stock.Mean(), span, span, mode)
        self._objective = objective
        # "R²" becomes "R2", which any console can print.
        self._name = unicodedata.normalize("NFKC", f"{objective.metric}_{suffix}")
        self.reset()

    def __str__(self) -> str:
        return self._name

    def reset(self) -> None:
        super().reset()
        self._meter = self._objective.meter()

    def update(self, strategy: SupervisedTemplate) -> None:
        self._meter.update(strategy.mb_output, strategy.mb_y)

    def result(self) -> float:
        if self._meter.samples:
            self._metric.update(self._meter.compute(), self._meter.samples)
            self._meter = self._objective.meter()
        return super().result()

    def after_eval_exp(self, strategy: SupervisedTemplate) -> Any:
        if self._mode == "eval":
            self.result()
        return super().after_eval_exp(strategy)


class _MetricView:
    """A strategy as a metric sees it, with class ids and always with task labels."""

    def __init__(self, strategy: SupervisedTemplate):
        self._strategy, y = strategy, strategy.mb_y
        self.mb_y = y.argmax(1) if y.dim() == 2 else y
        self.mb_output = strategy.mb_output.detach()
        zeros = torch.zeros_like(self.mb_y)
        self.mb_task_id = strategy.mb_task_id if len(strategy.mbatch) > 2 else zeros

    def __getattr__(self, name: str) -> Any:
        return getattr(self._strategy, name)

    def answerable(self, width: int = 0) -> Tensor:
        """Pad the logits, and mark the samples whose subnetwork has their class."""
        width = max(width, int(self.mb_y.max()) + 1)
        self.mb_output = pad_outputs(self.mb_output, width)
        return self.true_logits() > ABSENT / 2

    def true_logits(self) -> Tensor:
        return self.mb_output.gather(1, self.mb_y.clamp(min=0)[:, None])[:, 0]


def _update_by_label(metric: Any, strategy: SupervisedTemplate) -> None:
    type(metric).update(metric, _MetricView(strategy))


def _update_mean_scores(metric: Any, strategy: SupervisedTemplate) -> None:
    batch = _MetricView(strategy)
    rows = batch.answerable()
    batch.mb_output, batch.mb_y = batch.mb_output[rows], batch.mb_y[rows]
    type(metric).update(metric, batch)


def _update_cumulative(metric: Any, strategy: SupervisedTemplate) -> None:
    batch = _MetricView(strategy)
    known = batch.answerable(max(metric.classes_seen_so_far, default=0) + 1)
    # A class that the subnetwork lacks must not win a tie with others that it lacks.
    true = batch.true_logits().masked_fill(~known, -math.inf)
    places = batch.mb_y.clamp(min=0)[:, None]
    batch.mb_output = batch.mb_output.scatter(1, places, true[:, None])
    type(metric).update(metric, batch)


def _update_top_k(metric: Any, strategy: SupervisedTemplate) -> None:
    newest = getattr(metric, "_current_experience", math.inf)
    if strategy.experience.current_experience <= newest:
        batch = _MetricView(strategy)
        known = batch.answerable()
        ahead = (batch.mb_output > batch.true_logits()[:, None]).sum(1)
        hits = known & (ahead < metric._metric.top_k)
        for label, hit in zip(batch.mb_task_id.tolist(), hits.tolist(), strict=True):
            metric._metric._topk_acc_dict[label].update(hit)


def _class_order(
    metric: Any, matrix: Tensor, strategy: SupervisedTemplate
) -> list[int]:
    """The benchmark's order, with each class once, if an evaluated head has it."""
    order = type(metric)._get_display_class_order(metric, matrix, strategy)
    return list(dict.fromkeys(int(each) for each in order if each < len(matrix)))


def _padded_result(metric: Any) -> Any:
    width = max(map(width_of, metric.outputs))
    metric.outputs = [pad_outputs(output, width) for output in metric.outputs]
    return type(metric).result(metric)


# The kinds of metric, the method that is wrong for them, and what takes its place.
_MENDED: list[tuple[Any, str, Callable[..., Any]]] = [
    (_BY_TASK_LABEL, "update", _update_by_label),
    (MeanScoresPluginMetricABC, "update", _update_mean_scores),
    (_CUMULATIVE, "update", _update_cumulative),
    (TopkAccuracyPluginMetric, "update", _update_top_k),
    (stock.StreamConfusionMatrix, "_get_display_class_order", _class_order),
    (stock.WandBStreamConfusionMatrix, "result", _padded_result),
]


def mend(strategy: SupervisedTemplate, count_mac: Callable[..., None]) -> None:
    """Replace the metrics' wrong methods, unless a user's subclass has its own.

    :param count_mac: Takes the place of ``update`` in the metrics that count MACs.
    """
    for metric in metrics_of(strategy):
        for kinds, name, mended in *_MENDED, (MACPluginMetric, "update", count_mac):
            method = getattr(type(metric), name, None)
            if isinstance(metric, kinds) and method.__module__.startswith("avalanche."):
                setattr(metric, name, partial(mended, metric))


def _is_default(evaluator: EvaluationPlugin) -> bool:
    # A stock strategy keeps no sign of whether it was given its evaluator.
    return [type(metric) for metric in evaluator.metrics] == _DEFAULT and all(
        type(logger) is InteractiveLogger for logger in evaluator.loggers
    )


def suit_objective(strategy: SupervisedTemplate, objective: Objective) -> None:
    """Where samples have no class, report the objective's score and not accuracy.

    :raises IsolationError: With every metric of the user's that needs classes.
    """
    if objective.has_classes:
        return
    if _is_default(strategy.evaluator):
        spans = {"epoch": "Epoch", "experience": "Exp", "stream": "Stream"}
        scores = [_ObjectiveScore(objective, *span) for span in spans.items()]
        strategy.evaluator.metrics[:3] = scores
    reason = f"it needs a class for each sample, which {type(objective).__name__} lacks"
    remedy = "leave it out; the default evaluator reports the objective's own score"
    unfit = (m for m in metrics_of(strategy) if isinstance(m, _NEED_CLASSES))
    raise_any(dict.fromkeys(Problem(type(m).__name__, reason, remedy) for m in unfit))


def strategy_problems(
    strategy: SupervisedTemplate, evaluating: bool
) -> Iterator[Problem]:
    """The metrics that can give no meaningful value in this strategy."""
    for metric in metrics_of(strategy):
        problem = partial(Problem, type(metric).__name__)
        if any(kind.__module__ == _DETECTION for kind in type(metric).__mro__):
            reason = "an isolated model gives one tensor, and no boxes"
            yield problem(reason, "leave it out")
        transfer = isinstance(metric, stock.GenericExperienceForwardTransfer)
        if transfer and strategy.eval_every < 0:
            remedy = "give eval_every=0, and the test stream in train's eval_streams"
            yield problem("it needs an evaluation before training", remedy)
        matrix = isinstance(metric, stock.AccuracyMatrixPluginMetric)
        if matrix and evaluating and metric.num_training_steps is None:
            remedy = "train first, or use this package's AccuracyMatrix"
            yield problem("it has no row before training", remedy)


def experience_problems(strategy: SupervisedTemplate) -> Iterator[Problem]:
    """The metrics that cannot work on the strategy's present experience."""
    experience = strategy.experience
    listed = hasattr(experience, "classes_in_this_experience")
    for metric in metrics_of(strategy):
        problem = partial(Problem, type(metric).__name__)
        if isinstance(metric, (*_CUMULATIVE, MeanScoresPluginMetricABC)) and not listed:
            remedy = "pass the benchmark through Avalanche's with_classes_timeline"
            yield problem("the experience does not list its classes", remedy)
        if isinstance(metric, stock.ImagesSamplePlugin) and len(experience.dataset):
            with seeded("preflight"):
                x, *rest = experience.dataset[0]
            if len(rest) != 2 or not isinstance(x, Tensor) or x.dim() != 3:
                reason = "it needs samples of an image, a class and a task label"
                yield problem(reason, "leave it out")
