"""Making Avalanche's own metrics right for an isolated model, or refusing them.

Only the metric objects of one strategy are changed, and no class of Avalanche's.

- Accuracy, class accuracy, AMCA and label counts are unchanged. A stream without task
  labels counts as task 0.
- In the loss, a sample whose subnetwork lacks its class counts as 9.21, which is the
  cross-entropy at a probability of 1 in 10,000.
- Top-k accuracy, cumulative accuracy and confusion matrices work on heads of any width.
  A class that the subnetwork lacks is a miss, and tasks that share a class id share its
  row. Mean scores leave such samples out.
- Forgetting and backward transfer are NaN if an experience was not evaluated before the
  next was trained.
- Forward transfer is refused unless ``eval_every`` is 0 or more. Under a new task label
  it measures an untrained head.
- ``accuracy_matrix_metrics`` has a row for each call of ``train``, so an evaluation
  before the first is refused. Our ``AccuracyMatrix`` has neither limit.
- MAC counts the subnetwork that answers a batch's first sample, with its pruned weights
  and without the router.
- ``WeightCheckpoint`` holds a pickle of the whole ``IsolatedModel``.
- Time and memory metrics are unchanged. An epoch's figure leaves out votes and
  searches.
- Detection metrics are refused. So are sample images, unless each sample is an image, a
  class and a task label.

Under regression, multi-label and segmentation, every metric that needs a class for each
sample is refused, and the default evaluator reports ``R2``, ``F1`` or ``mIoU``. A
stream's score is then the mean over its experiences, weighted by their samples.

``strategy.save`` stores what these metrics remember of earlier experiences. If a loaded
model comes without that history, you get a warning, values that need it are NaN, and
AMCA starts again.

Baselines get the same default evaluator and the same refusals under those three
objectives. Otherwise their metrics are Avalanche's own, and their files hold no history
of them.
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
from torch import Tensor, nn

from avalanche_isolation._errors import Problem, raise_any
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.heads import ABSENT, pad_outputs, width_of
from avalanche_isolation.subnets.objectives import Objective
from avalanche_isolation.subnets.randomness import seeded
from avalanche_isolation.subnets.store.copies import build_copy
from avalanche_isolation.training.isolation import metric_history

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

_Why = Iterator[tuple[str, str]]  # Why a metric cannot work, and the remedy.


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
        self._meter: Any = None
        self._samples = 0

    def update(self, strategy: SupervisedTemplate) -> None:
        self._meter = self._meter or self._objective.meter()
        self._meter.update(strategy.mb_output, strategy.mb_y)
        self._samples += len(strategy.mb_y)

    def result(self) -> float:
        if self._samples:
            self._metric.update(self._meter.compute(), self._samples)
            self._meter, self._samples = None, 0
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


class _CountedModule(nn.Module):
    """Shows Avalanche the layers of ``module``, and runs them by ``run``."""

    def __init__(self, module: nn.Module, run: Callable[[Any], Any]):
        super().__init__()
        self.module, self.forward = module, run


@torch.no_grad()
def _update_mac(metric: Any, strategy: SupervisedTemplate) -> None:
    """Count on the subnetwork that answered the batch's first sample.

    Where several answered together, it is the one that the router ranks first.
    """
    model = strategy.model
    forward = getattr(strategy._criterion, "task_forward", None)
    if forward is None or not (answers := forward.answers):
        type(metric).update(metric, strategy)
        return
    active, sample = forward.engine.active, batches.select(strategy.mb_x, slice(1))
    first = next(a for a in answers if a.rows is None or a.rows[0] == 0)
    if first.learns and active is not None:
        caller = _CountedModule(active.module, active.evaluate)
    else:  # Masks do not change the count, so the ledger's own values will do.
        store, index = model.predictor.store, first.subnetwork
        if index is None and first.classes is not None:
            index = int(model.route(sample))
        copy = build_copy(store, index, store.ledger.values, alone=True)
        extra = store.layout.calling.arguments
        caller = _CountedModule(copy, partial(batches.call, copy, extra=extra))
    with seeded("dropout"):  # Some networks keep it on in evaluation.
        metric._metric.update(caller, sample)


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
    (MACPluginMetric, "update", _update_mac),
    (stock.StreamConfusionMatrix, "_get_display_class_order", _class_order),
    (stock.WandBStreamConfusionMatrix, "result", _padded_result),
]


def _mend(metric: Any) -> None:
    """Replace a wrong method on this object, unless the user's subclass has its own."""
    for kinds, name, mended in _MENDED:
        method = getattr(type(metric), name, None)
        if isinstance(metric, kinds) and method.__module__.startswith("avalanche."):
            setattr(metric, name, partial(mended, metric))


def _has_classes(objective: Objective) -> bool:
    return type(objective).classes is not Objective.classes


def _is_default(evaluator: EvaluationPlugin) -> bool:
    # A stock strategy keeps no sign of whether it was given its evaluator.
    return [type(metric) for metric in evaluator.metrics] == _DEFAULT and all(
        type(logger) is InteractiveLogger for logger in evaluator.loggers
    )


def _needs_classes(metric: Any, objective: Objective) -> _Why:
    if isinstance(metric, _NEED_CLASSES):
        yield (
            f"it needs a class for each sample, which {type(objective).__name__} lacks",
            "leave it out; the default evaluator reports the objective's own score",
        )


def _unfit_for_strategy(metric: Any, strategy: SupervisedTemplate) -> _Why:
    if any(kind.__module__ == _DETECTION for kind in type(metric).__mro__):
        yield "an isolated model gives one tensor, and no boxes", "leave it out"
    transfer = isinstance(metric, stock.GenericExperienceForwardTransfer)
    if transfer and strategy.eval_every < 0:
        remedy = "give eval_every=0, and the test stream in train's eval_streams"
        yield "it needs an evaluation before training", remedy


def _unfit_for_experience(metric: Any, experience: Any) -> _Why:
    listed = hasattr(experience, "classes_in_this_experience")
    if isinstance(metric, (*_CUMULATIVE, MeanScoresPluginMetricABC)) and not listed:
        remedy = "pass the benchmark through Avalanche's with_classes_timeline"
        yield "the experience does not list its classes", remedy
    if isinstance(metric, stock.ImagesSamplePlugin) and len(experience.dataset):
        with seeded("preflight"):
            x, *rest = experience.dataset[0]
        if len(rest) != 2 or not isinstance(x, Tensor) or x.dim() != 3:
            reason = "it needs samples of an image, a class and a task label"
            yield reason, "leave it out"


def _has_no_row(metric: Any) -> _Why:
    matrix = isinstance(metric, stock.AccuracyMatrixPluginMetric)
    if matrix and metric.num_training_steps is None:
        remedy = "train first, or use this package's AccuracyMatrix"
        yield "it has no row before training", remedy


def _refuse(
    strategy: SupervisedTemplate, check: Callable[..., _Why], *given: Any
) -> None:
    """Raise one error for every kind of metric in which ``check`` finds a problem."""
    metrics = metric_history.metrics_of(strategy)
    found = {type(m).__name__: why for m in metrics for why in check(m, *given)}
    raise_any(Problem(name, *why) for name, why in found.items())


def suit_objective(strategy: SupervisedTemplate, objective: Objective) -> None:
    """Where samples have no class, report the objective's score and not accuracy.

    :raises IsolationError: With every metric of the user's that needs classes.
    """
    if _has_classes(objective):
        return
    if _is_default(strategy.evaluator):
        spans = {"epoch": "Epoch", "experience": "Exp", "stream": "Stream"}
        scores = [_ObjectiveScore(objective, *span) for span in spans.items()]
        strategy.evaluator.metrics[:3] = scores
    _refuse(strategy, _needs_classes, objective)


def prepare(strategy: SupervisedTemplate) -> None:
    """Called before training and evaluation.

    :raises IsolationError: With every metric that cannot give a meaningful value.
    """
    suit_objective(strategy, strategy.model.objective)
    _refuse(strategy, _unfit_for_strategy, strategy)
    for metric in metric_history.metrics_of(strategy):
        _mend(metric)
    metric_history.start_history(strategy)


def before_experience(strategy: SupervisedTemplate) -> None:
    """Called before each training experience."""
    _refuse(strategy, _unfit_for_experience, strategy.experience)
    metric_history.close_experience(strategy)


def before_eval(strategy: SupervisedTemplate) -> None:
    """Called before each evaluation."""
    prepare(strategy)
    _refuse(strategy, _has_no_row)
