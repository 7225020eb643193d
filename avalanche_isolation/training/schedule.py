"""A learning rate that starts afresh with every experience."""

from __future__ import annotations

from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.training.templates import SupervisedTemplate

from avalanche_isolation.training.loop import step_options


class LinearDecayPlugin(SupervisedPlugin):
    """Lower the learning rate linearly towards 0 within each experience.

    Step ``i`` of ``n`` uses ``lr * (1 - i / n)`` in every parameter group. The
    optimizer holds the lowered rate only for the step itself, so whatever copies or
    saves it, and a run that is interrupted between steps, sees the full one.
    """

    def before_update(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        clock, stepping = strategy.clock, step_options(strategy)
        step = clock.train_epoch_iterations // stepping.accumulate
        within = step / stepping.steps(len(strategy.dataloader))
        left = 1 - (clock.train_exp_epochs + within) / strategy.train_epochs
        self._full_lrs = [group["lr"] for group in strategy.optimizer.param_groups]
        for group in strategy.optimizer.param_groups:
            group["lr"] = group["lr"] * max(left, 0.0)

    def after_update(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        groups = strategy.optimizer.param_groups
        for group, lr in zip(groups, self._full_lrs, strict=True):
            group["lr"] = lr
