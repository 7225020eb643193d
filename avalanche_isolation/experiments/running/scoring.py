"""Measuring a strategy through its own evaluation loop, leaving it as it was."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.training.templates import SupervisedTemplate
from sklearn.metrics import roc_auc_score
from torchmetrics.functional.classification import binary_calibration_error

from avalanche_isolation._errors import refusal
from avalanche_isolation.experiments.results import Accuracies, Result
from avalanche_isolation.subnets import Objective, batches
from avalanche_isolation.subnets.modules import running_norms
from avalanche_isolation.subnets.objectives import Meter

DECIMALS = 4  # Of a stored score: one sample in a million still shows.
_REMEDY = "lower lr, or the weight of the method's penalty"


def check_finite(model: torch.nn.Module, experience: int) -> None:
    """Refuse weights and running statistics that are NaN or infinite."""
    # Other buffers may hold infinities on purpose, as attention masks do.
    statistics = [pair for pair in model.named_buffers() if "running_" in pair[0]]
    for name, tensor in (*model.named_parameters(), *statistics):
        if not torch.nn.parameter.is_lazy(tensor) and not tensor.isfinite().all():
            reason = f"{name} is NaN or infinite after experience {experience}"
            raise refusal("the method diverged", reason, _REMEDY)


def _percent(meter: Meter) -> float:
    return round(100 * meter.compute(precise=True), DECIMALS)


class Scorer(SupervisedPlugin):
    """Scores a strategy and counts its routes, on a test or validation stream."""

    def __init__(self, stream: Any, objective: Objective):
        super().__init__()
        self._stream, self._objective = list(stream), objective
        self._after_batch: Callable[[], None] | None = None
        self._batch_statistics = False
        self._norms: list[Any] = []

    @property
    def metric(self) -> str:
        """The name of the score."""
        return self._objective.metric

    def measure(
        self,
        strategy: SupervisedTemplate,
        result: Result,
        columns: Iterable[int],
        route: bool = False,
    ) -> Accuracies:
        """Return a row with the scores, in percent, of the experiences ``columns``.

        The result's calibration error becomes that of these experiences.

        :param route: Also fill in the result's ``routing`` and ``told_task``.
        :raises IsolationError: If an output is NaN or infinite.
        """
        objective, count = self._objective, len(self._stream)
        row: Accuracies = [None] * count
        tell_task = route and result.scenario != "task"
        batch_statistics = result.cell.settings.batch_statistics
        sure, right = list[torch.Tensor](), list[torch.Tensor]()

        def add_batch() -> None:
            meter.update(strategy.mb_output, strategy.mb_y)
            if objective.exclusive_classes:
                probability, said = strategy.mb_output.float().softmax(1).max(1)
                sure.append(probability)
                right.append(said == objective.classes(strategy.mb_y))
            if route:
                routes.update(strategy.model.route(strategy.mb_x).tolist())
            if tell_task:
                output = strategy.model.predictor.run(column, strategy.mb_x)
                told.update(batches.main_output(output), strategy.mb_y)

        for column in columns:
            meter, told, routes = objective.meter(), objective.meter(), Counter[int]()
            self._evaluate(strategy, column, add_batch, batch_statistics)
            if not meter.finite:
                reason = f"its outputs for experience {column} are NaN or infinite"
                raise refusal("the method diverged", reason, _REMEDY)
            row[column] = _percent(meter)
            if route:
                result.routing.append([routes[index] for index in range(count)])
            if tell_task:
                result.told_task.append(_percent(told))
        if sure:
            pair = torch.cat(sure).cpu(), torch.cat(right).cpu().long()
            error = float(binary_calibration_error(*pair))
            result.calibration_error = round(error, DECIMALS)
        return row

    def unknown_auroc(self, strategy: SupervisedTemplate, learned: int) -> float:
        """How well familiarity tells the first ``learned`` experiences from others."""
        values, known = [], []

        def add_batch() -> None:
            values.append(strategy.model.familiarity(strategy.mb_x).cpu())
            known.extend([column < learned] * len(values[-1]))

        for column in range(len(self._stream)):
            self._evaluate(strategy, column, add_batch)
        auroc = float(roc_auc_score(known, torch.cat(values).nan_to_num()))
        return round(auroc, DECIMALS)

    def _evaluate(
        self,
        strategy: SupervisedTemplate,
        column: int,
        after_batch: Callable[[], None],
        batch_statistics: bool = False,
    ) -> None:
        """Batch statistics are those of batches of the size that was trained on."""
        self._after_batch, self._batch_statistics = after_batch, batch_statistics
        size = strategy.eval_mb_size
        strategy.eval_mb_size = strategy.train_mb_size if batch_statistics else size
        with torch.random.fork_rng(devices=[]):  # Loaders draw a seed.
            strategy.eval(self._stream[column])
        strategy.eval_mb_size, self._after_batch = size, None

    def before_eval_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._norms = running_norms(strategy.model) if self._batch_statistics else []
        for norm in self._norms:
            norm.training, norm.track_running_stats = True, False

    def after_eval_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        for norm in self._norms:
            norm.training, norm.track_running_stats = False, True

    def after_eval_iteration(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if self._after_batch is not None:
            self._after_batch()
