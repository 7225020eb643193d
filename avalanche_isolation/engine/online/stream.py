"""Deciding, as samples arrive, which task they belong to and when a task ends."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from avalanche_isolation._errors import refusal
from avalanche_isolation.engine import routes
from avalanche_isolation.engine.model import Engine
from avalanche_isolation.engine.online.detector import ChangeDetector
from avalanche_isolation.engine.online.open_task import (
    NOMINAL_SAMPLES,
    PLAIN_BATCH,
    OpenTask,
)
from avalanche_isolation.engine.online.returning import recognise
from avalanche_isolation.engine.online.window import Window
from avalanche_isolation.engine.trainer import Method, TaskTrainer
from avalanche_isolation.routing.base import Network, features_of
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.active.setup import Batch
from avalanche_isolation.subnets.records import TaskRecord

#: So many samples wait, untrained, until it is clear whose they are.
UNDECIDED = 128
_MIXED = 0.2  # A task that opens on this share of familiar samples is still changing.
_LEAST_BATCH = 8  # Steps on the window need a few samples for the norms' statistics.
# A short task's errors are mostly from before it learned. So its usual score is at
# least its score on so many training samples, less this allowance for overfitting.
_CHECKED, _OVERFITTING = 128, 0.15

#: The features of some samples, if any were computed, and the classes of all.
Observed = tuple[Tensor | None, list[int]]


class Loop(Protocol):
    """What tasks need from the loop that trains them."""

    engine: Engine
    method: Method
    device: torch.device
    batch_size: int
    default_criterion: bool

    def rehearse(self, batch: Batch, classes: list[int] | None) -> list[int]:
        """Try a batch, and return the head's outputs that its task needs."""

    def begin(self, label: int, classes: list[int], **data: Any) -> TaskTrainer:
        """Start a task with the fields of its set-up that depend on the data."""

    def note_parameters(self) -> None:
        """Called when the head has new parameters, which the optimizer holds."""


class OnlineTasks:
    """Keeps one task open while samples come, and decides when it ends.

    At any time samples go to the open task, or wait in ``pending``. They wait after an
    alarm, and while no task is open because the stream shows a finished one again.

    :ivar told: Whether the stream tells its boundaries.
    :ivar boundaries: The number of samples seen when each change was confirmed.
    """

    def __init__(self, loop: Loop, records: list[TaskRecord]):
        self.loop, self.engine, self.records = loop, loop.engine, records
        self.open: OpenTask | None = None
        self.pending = Window(loop.device)
        self.detector = ChangeDetector()
        self.boundaries: list[int] = []
        self.label: int | None = None
        self.seen = self._alarm = 0
        self._returned: int | None = None  # The finished task that the stream shows.
        self._described: tuple[dict[int, str], Any] = {}, None
        self._features: nn.Module | None = None
        self.told = self._trains = False

    @property
    def trainer(self) -> TaskTrainer | None:
        """The open task's trainer, if the newest samples are to train it."""
        return self.open.trainer if self.open and self._trains else None

    def announce(self, label: int | None, first: bool) -> None:
        """Say whose the next samples are. A new label or a told boundary ends a task.

        :param first: They are the first of a task, if the stream tells that.
        """
        self._resume()
        if label not in (None, self.label) or first:
            self.finish()
            if self.label is not None:
                self.boundaries.append(self.seen)

    def take(
        self,
        parts: list[Batch],
        label: int,
        told: bool,
        names: Mapping[int, str] | None,
        preprocessing: Any,
    ) -> None:
        """Take the announced samples, in shuffled batches on the CPU."""
        self.label, self.told = label, told
        self._described = {**self._described[0], **(names or {})}, preprocessing
        self.seen += sum(len(y) for _, y in parts)
        self._trains = self._admit(parts)

    def _admit(self, parts: list[Batch]) -> bool:
        """Give samples to the open task, or let them wait. Say if it trains on them."""
        if self.open is None and not self._must_wait():
            self._begin(parts, drifting=False)
            return True
        if self.open is not None and not self.pending:
            observed = self._observe(parts, sparing=True)
            self._alarm = 0 if observed is None else self.detector.alarm(*observed)
            if not self._alarm:
                self._add(parts, observed)
                return True
        for part in parts:
            self.pending.add(part)
        if len(self.pending) >= UNDECIDED:
            self._decide()
        return False

    def _must_wait(self) -> bool:
        may_return = self.label in self.engine.store.labels
        return bool(self.pending) or may_return or self.loop.method.reuse.holds_out

    def _observe(self, parts: list[Batch], sparing: bool = False) -> Observed | None:
        """What the detector reads of samples, unless boundaries are told.

        :param sparing: Compute the features of only as many as it asks for.
        """
        if self.told:
            return None
        listed = [self.engine.finished.objective.classes(y) for _, y in parts]
        classes = [c for own in listed if own is not None for c in own.tolist()]
        inputs = []
        for x, y in parts:  # They are shuffled.
            if count := self.detector.wanted(len(y)) if sparing else len(y):
                inputs.append(batches.select(x, torch.arange(count)))
        return self._features_of(inputs) if inputs else None, classes

    def _features_of(self, inputs: list[batches.Inputs]) -> Tensor:
        router: Any = self.engine.finished.router
        store, device = self.engine.store, self.loop.device
        if self._features is None:
            kind = routes.input_kind(router, store, batches.move(inputs[0], device))
            self._features = router.quick_features(kind, Network(store)).eval()
        where = device if self._features.is_network else torch.device("cpu")
        blocks = (features_of(self._features, batches.move(x, where)) for x in inputs)
        return torch.cat([torch.cat(block, 1).cpu() for block in blocks])

    def _add(self, parts: list[Batch], observed: Observed | None) -> None:
        assert self.open is not None
        before = self.open.task.classes
        for part in parts:
            self.open.add(part)
        self.open.names, self.open.preprocessing = self._described
        if self.open.task.classes != before:
            self.loop.note_parameters()
        if observed is not None:
            self.detector.add(*observed, sum(len(y) for _, y in parts))

    def _decide(self) -> None:
        """Find out whose the waiting samples are."""
        pending, self.pending = self.pending, Window(self.loop.device)
        assert self.label is not None
        changed = self.open is not None
        if self.open is not None:
            observed = self._observe(list(pending.parts))
            error = self.open.error_on(pending)
            differ = observed is not None and self.detector.confirms(*observed, error)
            if differ and self.detector.drifting and self._recognises(pending):
                self.detector.restart()  # The change that opened it is still going on.
                differ = False
            if not differ:
                self._add(list(pending.parts), observed)
                self.detector.forget_errors()
                self.open.catch_up(pending)
                return
            self._close(self._alarm)
        scores = {
            r.subnetwork: r.base_accuracy for r in self.records if r.base_accuracy
        }
        finished, watched = self.engine.finished, self._returned is not None
        share, found = recognise(finished, self.label, pending, scores)
        if watched and found != self._returned:
            changed = True
            pending.drop(len(pending), newest=False)  # They may be the old task's.
        if changed and not self.told:
            self.boundaries.append(self.seen)
        self._returned = found
        if found is None:
            drifting = share >= _MIXED or (watched and share > 0)
            self._begin(list(pending.parts), drifting).catch_up(pending)

    def _recognises(self, samples: Window) -> bool:
        """Whether the open task would recognise the samples, if it were finished."""
        assert self.open is not None and self.label is not None
        index, error = self.open.task.index, self.detector.usual_error()
        scores = {} if error is None else {index: 1 - error}
        found = recognise(self.open.preview(), self.label, samples, scores)
        return found.subnetwork == index

    def _begin(self, parts: list[Batch], drifting: bool) -> OpenTask:
        outputs = self.engine.finished.objective.outputs(y for _, y in parts)
        first = batches.move(parts[0], self.loop.device)
        classes = self.loop.rehearse(
            first, None if outputs is None else sorted(outputs)
        )
        self.detector = ChangeDetector(drifting)
        size = min(self.loop.batch_size, max(_LEAST_BATCH, *(len(y) for _, y in parts)))
        observed, task = self._observe(parts), self._start(classes, parts, size)
        self._add(parts, observed)
        return task

    def _start(self, classes: list[int], first: list[Batch], size: int) -> OpenTask:
        """Open a task, whose policies may look at the samples ``first``."""
        window = Window(self.loop.device)
        for part in first:
            window.add(part)
        assert self.label is not None
        trainer = self.loop.begin(
            self.label,
            classes,
            train=partial(window.batches, size),
            plain=partial(window.batches, PLAIN_BATCH),
            held_out=None,
            samples=NOMINAL_SAMPLES,
            steps=NOMINAL_SAMPLES // size + 1,
            streaming=True,
        )
        window.clear()  # They come back when they are counted.
        self.open = OpenTask(trainer, window, size)
        self.engine.preview = self.open.preview
        return self.open

    def _resume(self) -> None:
        if self.open is None:
            return
        if self.engine.preview is None:
            reason = "it was converted or loaded while a task was open, which is lost"
            raise refusal(
                "model", reason, "call finish first; now train that task again"
            )
        self.engine.resume(self.open.task)

    def _close(self, foreign: int = 0) -> None:
        assert self.open is not None
        record, error = self.open.setup.record, self.detector.usual_error()
        record.base_accuracy = None if error is None else 1 - error
        self.open.close(foreign)
        if self.open.window:
            fitted = 1 - self.open.error_on(self.open.window, _CHECKED) - _OVERFITTING
            record.base_accuracy = max(record.base_accuracy or 0.0, fitted)
        self.records.append(record)
        self._abandon()

    def _abandon(self) -> None:
        """Let go of the open task. If it was not frozen, nothing of it stays."""
        self.open, self._trains = None, False
        self.loop.note_parameters()
        self.engine.roll_back()

    def recover(self) -> None:
        """After a failure, keep the open task if it can go on."""
        task = self.open
        if task is None:
            return
        if task.task.index in self.engine.store.subnetworks:
            self.records[:] = [r for r in self.records if r is not task.setup.record]
            self.records.append(task.setup.record)
        elif self.engine.preview and not task.trainer.pruned and task.is_finite():
            self.engine.pause()
            return
        self._abandon()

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
        own = {
            "boundaries": self.boundaries,
            "label": self.label,
            "seen": self.seen,
            "_returned": self._returned,
            "_usual_criterion": self.loop.default_criterion,
            "_told": self.told,
        }
        return {"own": own, "task": task, "detector": self.detector.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take up what :meth:`state_dict` gave, once the model is restored."""
        own = state["own"]
        self.boundaries, self.label = own["boundaries"], own["label"]
        self.seen, self.told = own["seen"], own["_told"]
        self._returned = own["_returned"]
        self.loop.default_criterion = own["_usual_criterion"]
        self.detector.load_state_dict(state["detector"])
        if (saved := state["task"]) is not None:
            task = self._start(saved["classes"], [], saved["size"])
            task.load_state_dict(saved["state"])
            self._described = task.names, task.preprocessing
            self.engine.pause()
