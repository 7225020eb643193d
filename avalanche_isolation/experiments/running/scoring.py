"""Measuring a strategy through its own evaluation loop, leaving it as it was."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.training.templates import SupervisedTemplate

from avalanche_isolation.experiments.results import Accuracies


class Examiner(SupervisedPlugin):
    """Counts right answers and routes, on a test or validation stream."""

    def __init__(self, stream: Any):
        super().__init__()
        self._stream = list(stream)
        self._batch_statistics = False
        self._norms: list[Any] = []
        self._right: Any = 0
        self._seen = 0
        self._routes: torch.Tensor | None = None
        self.routing: list[list[int]] = []

    def accuracies(
        self,
        strategy: SupervisedTemplate,
        columns: Iterable[int],
        *,
        batch_statistics: bool = False,
        route: bool = False,
    ) -> Accuracies:
        """Return a row of accuracies in percent, ``None`` outside ``columns``.

        :param batch_statistics: Normalise each batch, of the size used in training,
            by its own statistics.
        :param route: Also fill ``routing`` with each experience's routes.
        """
        count = len(self._stream)
        row: Accuracies = [None] * count
        self.routing = []
        self._batch_statistics = batch_statistics
        size = strategy.eval_mb_size
        if batch_statistics:
            strategy.eval_mb_size = strategy.train_mb_size
        for column in columns:
            self._right = self._seen = 0
            self._routes = torch.zeros(count, dtype=torch.long) if route else None
            with torch.random.fork_rng(devices=[]):  # Loaders draw a seed.
                strategy.eval(self._stream[column])
            row[column] = round(100 * int(self._right) / self._seen, 4)
            if self._routes is not None:
                self.routing.append(self._routes.tolist())
        strategy.eval_mb_size = size
        return row

    def before_eval_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        modules = strategy.model.modules() if self._batch_statistics else ()
        self._norms = [m for m in modules if getattr(m, "track_running_stats", False)]
        for norm in self._norms:
            norm.training, norm.track_running_stats = True, False

    def after_eval_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        for norm in self._norms:
            norm.training, norm.track_running_stats = False, True

    def after_eval_iteration(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._right += (strategy.mb_output.argmax(1) == strategy.mb_y).sum()
        self._seen += len(strategy.mb_y)
        if self._routes is not None:
            routes = strategy.model.route(strategy.mb_x).cpu()
            self._routes += routes.bincount(minlength=len(self._routes))
