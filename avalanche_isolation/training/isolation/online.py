"""Driving the engine's online tasks by the small experiences of an online stream."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from avalanche_isolation._errors import Problem, raise_any
from avalanche_isolation.engine.online.open_task import PLAIN_BATCH
from avalanche_isolation.engine.online.stream import OnlineTasks
from avalanche_isolation.engine.trainer import TaskTrainer
from avalanche_isolation.routing import ClassStatistics
from avalanche_isolation.subnets.records import TaskRecord
from avalanche_isolation.training.isolation import checks
from avalanche_isolation.training.isolation.starting import StrategyLoop
from avalanche_isolation.training.stock.experiences import (
    Samples,
    collating,
    described,
    labels_of,
)


class OnlineDriver:
    """Gives each experience to the open task, and tells it of the strategy's steps.

    Nothing is held out, and the checks of an epoch wait until the task is closed.
    """

    def __init__(self, loop: StrategyLoop, records: list[TaskRecord]):
        self.loop, self.strategy = loop, loop.strategy
        self.tasks = OnlineTasks(loop, records)

    @property
    def trainer(self) -> TaskTrainer | None:
        """The open task's trainer, if the present experience trains it."""
        return self.tasks.trainer

    def take(self, arguments: Mapping[str, Any]) -> None:
        """Read the strategy's experience, and close or open tasks as it demands."""
        experience, tasks = self.strategy.experience, self.tasks
        labels, told = labels_of(experience), experience.access_task_boundaries
        if tasks.open is None or told != tasks.told:
            raise_any(self._problems(told))
        tasks.announce(next(iter(labels), None), told and experience.is_first_subexp)
        if tasks.open is None or len(labels) > 1 or not len(experience.dataset):
            raise_any(checks.experience_problems(experience, self.loop))
        data, objective = experience.dataset.eval(), self.strategy.model.objective
        samples = Samples(data, PLAIN_BATCH, objective, options=collating(arguments))
        with torch.random.fork_rng(devices=[]):  # It shuffles.
            parts = list(samples())
        tasks.take(parts, labels[0], told, *described(experience))

    def _problems(self, told: bool) -> list[Problem]:
        found, allocation = [], self.loop.method.allocation
        router = self.loop.engine.finished.router
        if not allocation.online:
            reason = f"it is online, and {type(allocation).__name__} needs whole tasks"
            remedy = "use GRAPAPlus, RoutedAdaptCL or Graft, or whole experiences"
            found.append(Problem("experience", reason, remedy))
        elif not told and not isinstance(router, ClassStatistics):
            reason = "only the built-in router finds the boundaries that it hides"
            remedy = "give router=True, or split it with access_task_boundaries=True"
            found.append(Problem("router", reason, remedy))
        if self.strategy.model.objective.per_token:
            reason = "it is online, and targets that are sequences need whole tasks"
            found.append(Problem("experience", reason, "train on whole experiences"))
        if self.loop.ranks.count > 1:
            reason = "an online stream is trained by one process"
            found.append(Problem("distributed", reason, "leave it out"))
        return found

    def start(self) -> None:
        """Skip the strategy's own steps if the samples wait."""
        self.strategy._stop_training = self.trainer is None

    def step(self) -> None:
        """Called before each step of the strategy's optimizer."""
        strategy, tasks, y = self.strategy, self.tasks, self.strategy.mb_y
        assert tasks.open is not None
        score = partial(strategy.model.objective.score, strategy.mb_output, y)
        if not strategy.clock.train_exp_epochs:
            tasks.detector.add_error(1 - float(score()), len(y))
        tasks.open.step(len(y) * self.loop.options.accumulate, strategy.loss, score)

    def end_experience(self) -> None:
        """Leave the task open, unless the stream says that it ends here."""
        if self.tasks.told and self.strategy.experience.is_last_subexp:
            self.tasks.finish()
        self.loop.engine.pause()
