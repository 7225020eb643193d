"""Measuring a strategy through its own evaluation loop, leaving it as it was."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.training.templates import SupervisedTemplate
from sklearn.metrics import roc_auc_score
from torchmetrics.functional.classification import binary_calibration_error

from avalanche_isolation._errors import refusal
from avalanche_isolation.evaluation.tally import Tally
from avalanche_isolation.experiments.results import Accuracies
from avalanche_isolation.subnets import Objective, batches
from avalanche_isolation.subnets.objectives import Classification

_REMEDY = "lower lr, or the weight of the method's penalty"


def check_finite(model: torch.nn.Module, experience: int) -> None:
    """Refuse weights and running statistics that are NaN or infinite."""
    # Other buffers may hold infinities on purpose, as attention masks do.
    statistics = [pair for pair in model.named_buffers() if "running_" in pair[0]]
    for name, tensor in (*model.named_parameters(), *statistics):
        if not torch.nn.parameter.is_lazy(tensor) and not tensor.isfinite().all():
            reason = f"{name} is NaN or infinite after experience {experience}"
            raise refusal("the method diverged", reason, _REMEDY)


class Examiner(SupervisedPlugin):
    """Scores a strategy and counts its routes, on a test or validation stream."""

    def __init__(self, stream: Any, objective: Objective):
        super().__init__()
        self._stream, self._objective = list(stream), objective
        self._batch_statistics = False
        self._norms: list[Any] = []
        self._tally = Tally(objective)
        self._routes: torch.Tensor | None = None
        self._told: tuple[int, Tally] | None = None
        self._answers: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._familiarity: list[torch.Tensor] | None = None
        self.routing: list[list[int]] = []
        self.told_task: Accuracies = []

    def accuracies(
        self,
        strategy: SupervisedTemplate,
        columns: Iterable[int],
        *,
        batch_statistics: bool = False,
        route: bool = False,
        tell_task: bool = False,
    ) -> Accuracies:
        """Return a row of scores in percent, ``None`` outside ``columns``.

        :param batch_statistics: Normalise each batch, of the size used in training,
            by its own statistics.
        :param route: Also fill ``routing`` with each experience's routes.
        :param tell_task: Also fill ``told_task`` with the accuracy of each
            experience's own subnetwork.
        :raises IsolationError: If an output is NaN or infinite.
        """
        count = len(self._stream)
        row: Accuracies = [None] * count
        self.routing, self.told_task, self._answers = [], [], []
        self._batch_statistics = batch_statistics
        size = strategy.eval_mb_size
        if batch_statistics:
            strategy.eval_mb_size = strategy.train_mb_size
        for column in columns:
            self._tally = Tally(self._objective)
            self._routes = torch.zeros(count, dtype=torch.long) if route else None
            self._told = (column, Tally(self._objective)) if tell_task else None
            with torch.random.fork_rng(devices=[]):  # Loaders draw a seed.
                strategy.eval(self._stream[column])
            if not self._tally.finite:
                reason = f"its outputs for experience {column} are NaN or infinite"
                raise refusal("the method diverged", reason, _REMEDY)
            row[column] = round(100 * self._tally.score, 4)
            if self._routes is not None:
                self.routing.append(self._routes.tolist())
            if self._told is not None:
                self.told_task.append(round(100 * self._told[1].score, 4))
        strategy.eval_mb_size = size
        return row

    @property
    def calibration_error(self) -> float | None:
        """The expected calibration error of the last row, if it was of classes."""
        if not self._answers:
            return None
        sure, right = (torch.cat(p).cpu() for p in zip(*self._answers, strict=True))
        return round(float(binary_calibration_error(sure, right.long())), 4)

    def unknown_auroc(self, strategy: SupervisedTemplate, learned: int) -> float:
        """How well familiarity tells the first ``learned`` experiences from others."""
        parts = []
        for columns in range(learned), range(learned, len(self._stream)):
            self._familiarity = []
            self.accuracies(strategy, columns)
            parts.append(torch.cat(self._familiarity).cpu())
        self._familiarity = None
        known = torch.arange(sum(map(len, parts))) < len(parts[0])
        return round(float(roc_auc_score(known, torch.cat(parts).nan_to_num())), 4)

    def before_eval_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        modules = strategy.model.modules() if self._batch_statistics else ()
        self._norms = [m for m in modules if getattr(m, "track_running_stats", False)]
        for norm in self._norms:
            norm.training, norm.track_running_stats = True, False

    def after_eval_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        for norm in self._norms:
            norm.training, norm.track_running_stats = False, True

    def after_eval_iteration(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._tally.add(strategy.mb_output, strategy.mb_y)
        if type(self._objective) is Classification:
            sure, said = strategy.mb_output.float().softmax(1).max(1)
            self._answers.append((sure, said == self._objective.classes(strategy.mb_y)))
        if self._familiarity is not None:
            self._familiarity.append(strategy.model.familiarity(strategy.mb_x))
        if self._routes is not None:
            routes = strategy.model.route(strategy.mb_x).cpu()
            self._routes += routes.bincount(minlength=len(self._routes))
        if self._told is not None:
            subnetwork, tally = self._told
            output = strategy.model.dispatcher.finished.run(subnetwork, strategy.mb_x)
            tally.add(batches.main_output(output), strategy.mb_y)
