"""A task of unknown length, which stays open across many small experiences."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from avalanche_isolation._errors import raise_any
from avalanche_isolation.engine import routes
from avalanche_isolation.engine.checks import width_problems
from avalanche_isolation.engine.fitting import TaskStep
from avalanche_isolation.engine.online.detector import common_classes
from avalanche_isolation.engine.online.window import Window
from avalanche_isolation.engine.predictor import Predictor
from avalanche_isolation.engine.step import StepResult
from avalanche_isolation.engine.trainer import TaskTrainer
from avalanche_isolation.routing.base import Route
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.active import resuming
from avalanche_isolation.subnets.active.setup import Batch
from avalanche_isolation.subnets.precision import all_finite
from avalanche_isolation.subnets.randomness import seeded

#: Policies plan as if a task had this many samples.
NOMINAL_SAMPLES = 2500

_PRUNED_AT = 0.8  # The progress at which gradual pruning has reached its size.
_LAST_PROGRESS = 0.9  # Below 1, at which gates would settle.
# A task ends with epochs on its window that add up to about so many samples.
_CLOSING_SAMPLES, _MOST_CLOSING_EPOCHS = 1024, 5
_STALE = 1 / 4  # The route is fitted again once its samples have grown by this share.
#: The size of the batches on which nothing is trained.
PLAIN_BATCH = 64


def progress(samples: float) -> float:
    """The progress that gates are told after so many samples.

    Pruning is over after 2,000. It then creeps on towards 0.9, so that gates keep
    learning for as long as the task lasts.
    """
    share = samples / NOMINAL_SAMPLES
    if share <= _PRUNED_AT:
        return share
    return _LAST_PROGRESS - (_LAST_PROGRESS - _PRUNED_AT) * _PRUNED_AT / share


class _CatchUpStep(TaskStep):
    """A step that the task's gates take part in, as they do in the strategy's loop."""

    def __init__(self, open_task: OpenTask):
        setup, options = open_task.setup, open_task.trainer.fitter.options
        super().__init__(open_task.task, setup, options, setup.optimizer)
        self.open_task = open_task

    @torch.enable_grad()
    def backward(self, result: StepResult) -> None:
        self.propagate(self.open_task.trainer.with_penalties(result.loss))

    def update(self, result: StepResult) -> None:
        y, output, loss = result
        score = partial(self.setup.objective.score, batches.main_output(output), y)
        self.open_task.step(len(y), loss, score)
        super().update(result)


class OpenTask:
    """A trainer whose task gains classes as they come, and can answer at any time.

    :param window: The task's newest samples, from which its route is fitted.
    :param size: The samples in a training batch.
    """

    def __init__(self, trainer: TaskTrainer, window: Window, size: int):
        self.trainer, self.window, self.size = trainer, window, size
        self.task, self.setup = trainer.task, trainer.setup
        self.counts: Counter[int] = Counter()
        self.names: dict[int, str] = {}
        self.preprocessing: Mapping[str, Any] | None = None
        self.trained = 0
        self._route: Route | None = None
        self._route_samples = self._since_route = 0
        self._preview: Predictor | None = None

    def outputs_in(self, y: Tensor) -> list[int]:
        """The head's outputs that each sample needs, or that the batch needs."""
        objective = self.setup.objective
        if (classes := objective.classes(y)) is not None:
            return classes.tolist()
        return list(objective.outputs([y]) or ())

    def add(self, batch: Batch) -> None:
        """Take samples as the task's own, before it trains on them."""
        self.window.add(batch)
        self.counts.update(self.outputs_in(batch[1]))
        self._since_route += len(batch[1])
        self._preview = None
        if not self.counts.keys() <= set(self.task.classes):
            self._set_classes()

    def _set_classes(self) -> None:
        classes = sorted(+self.counts)
        raise_any(width_problems(self.task.store.layout.head, classes))
        optimizers = [self.setup.optimizer, *(g.optimizer for g in self.task.gates)]
        self.task.set_classes(classes, [o for o in optimizers if o is not None])

    def step(self, count: int, loss: Tensor, score: Callable[[], Tensor]) -> None:
        """Called for each step on ``count`` samples, once its gradients are ready."""
        self.trained += count
        self._preview = None
        rates = [group["lr"] for group in self.setup.optimizer.param_groups]
        self.trainer.step(
            progress(self.trained / self.setup.epochs), rates, loss, score
        )

    def catch_up(self, missed: Window) -> None:
        """Train on samples that waited while their task was in doubt."""
        step = _CatchUpStep(self)
        self.task.module.train()
        for _ in range(self.setup.epochs):
            for batch in missed.batches(self.size):
                step([(batch, 1.0)])

    def is_finite(self) -> bool:
        """Whether no weight or gradient has become NaN or infinite."""
        parameters = [*self.task.module.parameters(), *self.task.gates.parameters()]
        return all_finite(
            [*parameters, *(p.grad for p in parameters if p.grad is not None)]
        )

    def error_on(self, samples: Window, most: int | None = None) -> float:
        """1 minus the task's score on samples, or on about ``most`` of them."""
        meter = self.setup.objective.meter()
        for x, y in islice(samples.batches(PLAIN_BATCH), most and most // PLAIN_BATCH):
            meter.update(self.task.evaluate(x), y)
        return 1 - meter.compute()

    def _usual_samples(self) -> Iterator[Batch]:
        """The window without the rare classes, which are likely to be strays."""
        objective = self.setup.objective
        listed = [objective.classes(y) for _, y in self.window.parts]
        counts = Counter(
            c for part in listed if part is not None for c in part.tolist()
        )
        common = torch.tensor(sorted(common_classes(counts)), device=self.window.device)
        for x, y in self.window.batches(PLAIN_BATCH):
            if (classes := objective.classes(y)) is None:
                yield x, y
            elif (rows := torch.isin(classes, common)).any():
                yield batches.select(x, rows), y[rows]

    def route(self, fresh: bool = False) -> Route | None:
        """The task's route as of late. After a restore it may be the saved one."""
        router, held = self.trainer.engine.finished.router, len(self.window)
        stale = fresh or self._since_route > _STALE * self._route_samples
        if router is not None and stale and held and 2 * held >= self._route_samples:
            with seeded(*self.task.store.next_seed, "route"):
                self._route = routes.fit_route(
                    router, self.task.store, self._usual_samples(), self.setup.objective
                )[0]
            self._route_samples, self._since_route = held, 0
        return self._route

    def _class_names(self) -> dict[int, str] | None:
        return {c: self.names[c] for c in self.task.classes if c in self.names} or None

    def preview(self) -> Predictor:
        """The finished tasks, with a copy of this one as it stands."""
        if self._preview is None:
            with torch.inference_mode(False):
                store = self.task.preview(route=self.route())
            self._preview = self.trainer.engine.finished.with_store(store)
        return self._preview

    def close(self, foreign: int = 0) -> None:
        """Prune the task, train it a little on its window, and freeze it.

        :param foreign: So many of the newest samples may belong to the next task.
        """
        trainer, window = self.trainer, self.window
        for _, y in window.drop(foreign):
            self.counts.subtract(self.outputs_in(y))
        if +self.counts and set(+self.counts) != set(self.task.classes):
            self._set_classes()
        trainer.end_epoch(torch.zeros((), device=window.device))
        steps = max(trainer.fitter.options.steps(-(-len(window) // self.size)), 1)
        trainer.prune(self.setup.train, steps, self.setup.plain)
        if trainer.retrains and 2 * len(window) >= max(self._route_samples, 1):
            trainer.retrain(
                min(max(_CLOSING_SAMPLES / len(window), 1), _MOST_CLOSING_EPOCHS)
            )
        self.setup.optimizer.state.clear()
        trainer.finish(self._class_names(), self.preprocessing, self.route(fresh=True))

    def state_dict(self) -> dict[str, Any]:
        """All that training needs to go on, but for the window."""
        return {
            "task": resuming.task_state(self.task, self.setup.optimizer),
            "route": (self.route(), self._route_samples),
            "steps": (self.trainer.steps, self.setup.record.extra_steps, self.trained),
            "counts": dict(self.counts),
            "described": (self.names, self.preprocessing),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take up what :meth:`state_dict` gave."""
        resuming.load_task_state(self.task, self.setup.optimizer, state["task"])
        self._route, self._route_samples = state["route"]
        self.trainer.steps, self.setup.record.extra_steps, self.trained = state["steps"]
        self.counts = Counter(state["counts"])
        self.names, self.preprocessing = state["described"]
