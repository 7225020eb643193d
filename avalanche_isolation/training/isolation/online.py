"""Driving tasks through an online stream, whose boundaries are told or detected."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn

from avalanche_isolation._errors import raise_any, refusal
from avalanche_isolation.allocation import AllocationPolicy
from avalanche_isolation.engine import routes
from avalanche_isolation.engine.model import Dispatcher
from avalanche_isolation.engine.online.detector import ChangeDetector
from avalanche_isolation.engine.online.open_task import NOMINAL_SAMPLES, OpenTask
from avalanche_isolation.engine.online.returning import recognise
from avalanche_isolation.engine.online.window import Batch, Window
from avalanche_isolation.engine.trainer import TaskTrainer
from avalanche_isolation.reuse import ReusePolicy
from avalanche_isolation.routing.base import Network, features_of
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.randomness import seeded
from avalanche_isolation.subnets.records import TaskRecord
from avalanche_isolation.training.isolation import checks, preparing
from avalanche_isolation.training.isolation.data import Samples, described, labels_of

#: So many samples wait, untrained, until it is clear whose they are.
UNDECIDED = 128

_MIXED = 0.2  # A task that opens on this share of familiar samples is still changing.
_BATCH = 64
_CHECKED, _OVERFITTING = 128, 0.15

#: The features of some samples, if any were computed, and the classes of all.
Evidence = tuple[Tensor | None, list[int]]


class OnlineDriver:
    """Keeps one task open across experiences, and decides when it ends.

    At any time samples go to the open task, or wait in ``pending``. They wait after an
    alarm, and while no task is open because the stream shows a finished one again.

    :ivar boundaries: The number of samples seen when each change was confirmed.
    """

    def __init__(
        self,
        strategy: SupervisedTemplate,
        policies: tuple[ReusePolicy, AllocationPolicy],
        budget: float,
        records: list[TaskRecord],
    ):
        self.strategy, self.policies, self.budget = strategy, policies, budget
        self.dispatcher: Dispatcher = strategy.model.dispatcher
        self.records = records
        self.open: OpenTask | None = None
        self.pending = Window(strategy.device)
        self.detector = ChangeDetector()
        self.boundaries: list[int] = []
        self.label: int | None = None
        self.seen = self._alarm = 0
        self._returned: int | None = None  # The finished task that the stream shows.
        self._described: tuple[dict[int, str], Any] = {}, None
        self._features: nn.Module | None = None
        self._usual_criterion = self._trains = self._told = False

    @property
    def trainer(self) -> TaskTrainer | None:
        """The open task's trainer, if the present experience trains it."""
        return self.open.trainer if self.open and self._trains else None

    def take(self, arguments: Mapping[str, Any]) -> None:
        """Read the strategy's experience, and close or open tasks as it demands."""
        experience, dispatcher = self.strategy.experience, self.dispatcher
        labels, told = labels_of(experience), experience.access_task_boundaries
        if self.open is None or told != self._told:
            raise_any(checks.online_problems(self.strategy, self.policies[1], told))
        self._resume()
        if labels[:1] not in ([], [self.label]) or (
            told and experience.is_first_subexp
        ):
            self.finish()
            if self.label is not None:
                self.boundaries.append(self.seen)
        if self.open is None or len(labels) > 1 or not len(experience.dataset):
            sharing = self.policies[1].sharing
            raise_any(checks.experience_problems(experience, dispatcher, sharing))
        self.label, self._told = labels[0], told
        names, preprocessing = described(experience)
        self._described = self._described[0] | (names or {}), preprocessing
        collating = {k: v for k, v in arguments.items() if k == "collate_fn" and v}
        data = experience.dataset.eval()
        with torch.random.fork_rng(devices=[]):  # It shuffles.
            parts = list(
                Samples(data, _BATCH, dispatcher.objective, options=collating)()
            )
        self.seen += len(data)
        self._trains = self._admit(parts)

    def _admit(self, parts: list[Batch]) -> bool:
        """Give samples to the open task, or let them wait. Say if it trains on them."""
        if self.open is None and not self._must_wait():
            self._begin(parts, drifting=False)
            return True
        if self.open is not None and not self.pending:
            evidence = self._evidence(parts, sparing=True)
            self._alarm = 0 if evidence is None else self.detector.alarm(*evidence)
            if not self._alarm:
                self._add(parts, evidence)
                return True
        for part in parts:
            self.pending.add(part)
        if len(self.pending) >= UNDECIDED:
            self._decide()
        return False

    def _must_wait(self) -> bool:
        may_return = self.label in self.dispatcher.finished.labels
        return bool(self.pending) or may_return or self.policies[0].holds_out

    def _evidence(self, parts: list[Batch], sparing: bool = False) -> Evidence | None:
        """What the detector reads of samples, unless boundaries are told.

        :param sparing: Compute the features of only as many as it asks for.
        """
        if self._told:
            return None
        listed = [self.dispatcher.objective.classes(y) for _, y in parts]
        classes = [c for own in listed if own is not None for c in own.tolist()]
        inputs = []
        for x, y in parts:  # They are shuffled.
            if count := self.detector.wanted(len(y)) if sparing else len(y):
                inputs.append(batches.select(x, torch.arange(count)))
        return self._features_of(inputs) if inputs else None, classes

    def _features_of(self, inputs: list[batches.Inputs]) -> Tensor:
        router: Any = self.dispatcher.router
        store, device = self.dispatcher.store, self.strategy.device
        if self._features is None:
            kind = routes.input_kind(router, store, batches.move(inputs[0], device))
            self._features = router.quick_features(kind, Network(store)).eval()
        where = device if self._features.is_network else torch.device("cpu")
        blocks = (features_of(self._features, batches.move(x, where)) for x in inputs)
        return torch.cat([torch.cat(block, 1).cpu() for block in blocks])

    def _add(self, parts: list[Batch], evidence: Evidence | None) -> None:
        assert self.open is not None
        before = self.open.task.classes
        for part in parts:
            self.open.add(part)
        self.open.names, self.open.preprocessing = self._described
        if self.open.task.classes != before:
            self._note_parameters()
        if evidence is not None:
            self.detector.add(*evidence, sum(len(y) for _, y in parts))

    def _note_parameters(self) -> None:
        """Tell Avalanche that the optimizer holds the resized head already."""
        self.strategy.optimized_param_id = dict(self.strategy.model.named_parameters())

    def _decide(self) -> None:
        """Find out whose the waiting samples are."""
        pending, self.pending = self.pending, Window(self.strategy.device)
        assert self.label is not None
        changed = self.open is not None
        if self.open is not None:
            evidence = self._evidence(list(pending.parts))
            error = self.open.error_on(pending)
            differ = evidence is not None and self.detector.confirms(*evidence, error)
            if differ and self.detector.drifting and self._are_its_own(pending):
                self.detector.restart()  # The change that opened it is still going on.
                differ = False
            if not differ:
                self._add(list(pending.parts), evidence)
                self.detector.forget_errors()
                self.open.catch_up(pending)
                return
            self._close(self._alarm)
        scores = {
            r.subnetwork: r.base_accuracy for r in self.records if r.base_accuracy
        }
        finished, watched = self.dispatcher.finished, self._returned is not None
        share, found = recognise(self.dispatcher, finished, self.label, pending, scores)
        if watched and found != self._returned:
            changed = True
            pending.drop(len(pending), newest=False)  # They may be the old task's.
        if changed and not self._told:
            self.boundaries.append(self.seen)
        self._returned = found
        if found is None:
            drifting = share >= _MIXED or (watched and share > 0)
            self._begin(list(pending.parts), drifting).catch_up(pending)

    def _are_its_own(self, samples: Window) -> bool:
        """Whether the open task would recognise the samples, if it were finished."""
        assert self.open is not None and self.label is not None
        index, error = self.open.task.index, self.detector.usual_error()
        scores = {} if error is None else {index: 1 - error}
        found = recognise(
            self.dispatcher, self.open.preview(), self.label, samples, scores
        )
        return found.subnetwork == index

    def _begin(self, parts: list[Batch], drifting: bool) -> OpenTask:
        strategy, objective = self.strategy, self.dispatcher.objective
        raise_any(checks.optimizer_problems(self.dispatcher.module, strategy.optimizer))
        outputs = objective.outputs(y for _, y in parts)
        with seeded("preflight"):
            classes, criterion = preparing.rehearse(
                strategy,
                self.policies[1].sharing,
                batches.move(parts[0], strategy.device),
                None if outputs is None else sorted(outputs),
            )
        self._usual_criterion = criterion is not strategy._criterion.criterion
        self.detector = ChangeDetector(drifting)
        size = min(strategy.train_mb_size, max(8, *(len(y) for _, y in parts)))
        evidence, task = self._evidence(parts), self._start(classes, parts, size)
        self._add(parts, evidence)
        return task

    def _start(self, classes: list[int], first: list[Batch], size: int) -> OpenTask:
        """Open a task, whose policies may look at the samples ``first``."""
        strategy, window = self.strategy, Window(self.strategy.device)
        for part in first:
            window.add(part)
        criterion = strategy._criterion.criterion
        assert self.label is not None
        task, setup = preparing.begin(
            strategy,
            self.label,
            classes,
            train=partial(window.batches, size),
            plain=partial(window.batches, _BATCH),
            held_out=None,
            samples=NOMINAL_SAMPLES,
            steps=NOMINAL_SAMPLES // size + 1,
            criterion=strategy.model.objective.criterion()
            if self._usual_criterion
            else criterion,
            budget=self.budget,
            streaming=True,
        )
        ranks, retrains = preparing.ranks_of(strategy), self.policies[1].retraining > 0
        trainer = TaskTrainer(
            self.dispatcher, task, self.policies, setup, ranks, retrains
        )
        trainer.start()
        window.clear()  # They come back when they are counted.
        self.open = OpenTask(trainer, window, size)
        self.dispatcher.preview = self.open.preview
        return self.open

    def _resume(self) -> None:
        if self.open is None:
            return
        if self.dispatcher.preview is None:
            reason = "it was converted or loaded while a task was open, which is lost"
            raise refusal(
                "model", reason, "call finish first; now train that task again"
            )
        self.dispatcher.resume(self.open.task)

    def hold_out(self) -> None:
        """Nothing is held out of an online stream."""

    def start(self) -> None:
        """Skip the strategy's own steps if the samples wait."""
        self.strategy._stop_training = not self._trains

    def start_epoch(self) -> None:
        """An epoch of a small experience is no phase of its task."""

    def step(self) -> None:
        """Called before each step of the strategy's optimizer."""
        strategy, objective = self.strategy, self.dispatcher.objective
        assert self.open is not None
        score = partial(objective.score, strategy.mb_output, strategy.mb_y)
        if not strategy.clock.train_exp_epochs:
            self.detector.add_error(1 - float(score()), len(strategy.mb_y))
        count = len(strategy.mb_y) * self.open.setup.stepping.accumulate
        self.open.step(count, strategy.loss, score)

    def end_epoch(self) -> None:
        """Checks wait until the task is closed, since each makes a GPU wait."""

    def end_experience(self) -> None:
        """Leave the task open, unless the stream says that it ends here."""
        if self._told and self.strategy.experience.is_last_subexp:
            self.finish()
        self.dispatcher.pause()

    def _close(self, foreign: int = 0) -> None:
        assert self.open is not None
        record, error = self.open.setup.record, self.detector.usual_error()
        record.base_accuracy = None if error is None else 1 - error
        self.open.close(foreign)
        if self.open.window:  # A short task's errors are mostly from before it learned.
            fitted = 1 - self.open.error_on(self.open.window, _CHECKED) - _OVERFITTING
            record.base_accuracy = max(record.base_accuracy or 0.0, fitted)
        self.records.append(record)
        self.abandon()

    def abandon(self) -> None:
        """Let go of the open task. If it was not frozen, nothing of it stays."""
        self.open, self._trains = None, False
        self._note_parameters()
        self.dispatcher.rest()

    def recover(self) -> None:
        """After a failure, keep the open task if it can go on."""
        task = self.open
        if task is None:
            return
        if task.task.index in self.dispatcher.store.subnetworks:
            self.records[:] = [r for r in self.records if r is not task.setup.record]
            self.records.append(task.setup.record)
        elif self.dispatcher.preview and not task.trainer.pruned and task.is_finite():
            self.dispatcher.pause()
            return
        self.abandon()

    def finish(self) -> None:
        """Decide about the samples that wait, and freeze the open task."""
        self._resume()
        if self.open is not None and len(self.pending) < UNDECIDED // 4:
            self.pending.clear()  # Too few to tell, and they raised an alarm.
        if self.pending and (
            self._returned is None or len(self.pending) >= UNDECIDED // 2
        ):
            self._decide()
        if self.open is not None:
            self._close()
        self.pending.clear()
        self._returned, self._described = None, ({}, None)

    def state_dict(self) -> dict[str, Any]:
        """Everything but the samples of the window and those that wait."""
        task = self.open and {
            "classes": list(self.open.task.classes),
            "size": self.open.size,
            "state": self.open.state_dict(),
        }
        names = "boundaries", "label", "seen", "_returned", "_usual_criterion", "_told"
        own = {name: getattr(self, name) for name in names}
        return {"own": own, "task": task, "detector": self.detector.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take up what :meth:`state_dict` gave, once the model is restored."""
        vars(self).update(state["own"])
        self.detector.load_state_dict(state["detector"])
        if (saved := state["task"]) is not None:
            task = self._start(saved["classes"], [], saved["size"])
            task.load_state_dict(saved["state"])
            self._described = task.names, task.preprocessing
            self.dispatcher.pause()
