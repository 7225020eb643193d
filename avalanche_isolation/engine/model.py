"""Which subnetwork answers a sample: the rule for labels, and mixed batches."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from avalanche_isolation._errors import refusal
from avalanche_isolation.routing.base import (
    Network,
    Reader,
    Reading,
    Router,
    working_device,
)
from avalanche_isolation.routing.blending import Blend
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.active.task import ActiveTask
from avalanche_isolation.subnets.batches import Calling, Inputs
from avalanche_isolation.subnets.head_search import HeadPaths, guess_head
from avalanche_isolation.subnets.layout import analyse
from avalanche_isolation.subnets.modules import named_tensors, overwrite
from avalanche_isolation.subnets.objectives import Objective
from avalanche_isolation.subnets.precision import full_precision
from avalanche_isolation.subnets.randomness import seeded
from avalanche_isolation.subnets.store.cache import ModuleCache
from avalanche_isolation.subnets.store.copies import answered_classes
from avalanche_isolation.subnets.store.tasks import Sharing, TaskStore

_UNSEEN = -1  # In place of an id, for a label that no subnetwork has.
_BLENDED = -2  # And for a sample that several subnetworks answer together.


class Answer(NamedTuple):
    """One subnetwork's part of a batch.

    :param rows: The samples that it took, or ``None`` for all.
    :param output: All that the network returned for them.
    :param classes: The outputs that it has, or ``None`` for an untrained head.
    :param learns: Whether it is the task in training.
    :param subnetwork: Its id, if it is a finished one.
    """

    rows: Tensor | None
    output: Any
    classes: tuple[int, ...] | None
    learns: bool
    subnetwork: int | None = None


@dataclass
class Context:
    """What a strategy tells the model about the calls that it makes.

    :param evaluating: Avalanche is evaluating, where unseen labels are expected.
    :param pinned: The task in training answers for its label, though others share it.
    :param x: The present batch. A call with it and no labels gets ``labels``.
    :param answers: The model puts the parts of its first answer to ``x`` here.
    """

    evaluating: bool = False
    pinned: bool = False
    x: Inputs = None
    labels: Tensor | int | None = None
    answers: list[Answer] = field(default_factory=list)

    def __reduce__(self) -> tuple[type[Context], tuple[()]]:
        return Context, ()  # A copy of the model, such as LwF's teacher, has no batch.


def _label_tensor(labels: Any, count: int) -> Tensor:
    remedy = "give one whole number, or one for each sample"
    try:
        tensor = torch.as_tensor(labels)
    except (TypeError, ValueError, RuntimeError) as error:
        raise refusal("task label", f"{labels!r} is no number", remedy) from error
    if tensor.is_floating_point() or (tensor.dim() and tensor.shape != (count,)):
        reason = f"{count} samples came with {batches.describe(tensor)}"
        raise refusal("task label", reason, remedy)
    return tensor


class Finished(ModuleCache):
    """A store with what is built from it: copies, scorers and its labels."""

    def __init__(self, store: TaskStore):
        super().__init__(store)
        self.labels: dict[int, list[int]] = {}
        for index, subnetwork in store.subnetworks.items():
            self.labels.setdefault(subnetwork.label, []).append(index)
        self._readers: dict[Any, tuple[Reader, Blend | None]] = {}

    def reader(
        self, router: Router | None, among: list[int], device: Any
    ) -> tuple[Reader, Blend | None]:
        """What scores ``among`` on ``device``, and what joins their answers."""
        subnetworks = [self.store.subnetworks[index] for index in among]
        routes: Any = [subnetwork.route for subnetwork in subnetworks]
        if router is None or None in routes:
            raise refusal(
                "router",
                f"subnetworks {among} could answer, and the model has no router",
                "give a task label that names one of them, or train with router=True",
            )
        if (key := (device, *among)) not in self._readers:
            with torch.inference_mode(False), full_precision(torch.device("cpu")):
                reader, blend = router.reader(routes, Network(self.store)), None
                reader.to(working_device(device, reader.features))
                if reader.classes is not None:
                    classes = [subnetwork.classes for subnetwork in subnetworks]
                    labels = [subnetwork.label for subnetwork in subnetworks]
                    blend = Blend(classes, reader.classes, labels).to(device)
            self._readers[key] = reader, blend
        return self._readers[key]

    def pairs(
        self, x: Inputs, among: list[int], blend: Blend, reading: Reading
    ) -> tuple[list[Tensor], torch.dtype]:
        """Run each sample's shortlist. Return :meth:`Blend.pairs`, and their type."""
        assert reading.classes is not None
        listed, dtype = blend.shortlist(reading.tasks), reading.tasks.dtype
        logits: list[Tensor | None] = [None] * len(among)
        for place in listed.any(0).nonzero()[:, 0].tolist():
            rows = listed[:, place].nonzero()[:, 0]
            own = batches.main_output(self.run(among[place], batches.select(x, rows)))
            zeros, dtype = own.new_zeros(len(listed), own.shape[1]), own.dtype
            logits[place] = zeros.index_copy(0, rows, own)
        return blend.pairs(reading.tasks, reading.classes, logits), dtype


class Dispatcher:
    """The state of an isolated model, apart from what Avalanche needs of it.

    Each call reads ``finished`` and ``active`` once, so another thread's call is right
    at whatever moment a task begins or ends.

    :ivar active: The task in training, if there is one. Only its own thread calls it.
    :ivar preview: While a task of an online stream is open, gives the finished tasks
        with a copy of that one.
    :ivar untouched: Whether the module still holds the user's values.
    """

    def __init__(
        self,
        module: nn.Module,
        head: HeadPaths,
        router: Router | None,
        objective: Objective,
        arguments: tuple[int, ...],
    ):
        self.module, self.head = module, head
        self.router, self.objective = router, objective
        layout = analyse(module, guess_head(module, head), Calling(arguments))
        self.store = TaskStore.open(module, layout, Sharing(), torch.initial_seed())
        self.untouched = True
        self.active: ActiveTask | None = None
        self.preview: Callable[[], Finished] | None = None
        self.context = Context()
        self._thread = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"preview": None}  # It leads to the strategy.

    @property
    def answering(self) -> Finished:
        """The tasks that predict: the finished ones, and on its thread an open one."""
        preview = self.preview if self._thread == threading.get_ident() else None
        return self.finished if preview is None else preview()

    @property
    def store(self) -> TaskStore:
        """What the finished tasks have left."""
        return self.finished.store

    @store.setter
    def store(self, store: TaskStore) -> None:
        self.finished = Finished(store)

    def begin(self, label: int, classes: list[int]) -> ActiveTask:
        """Start a task on this thread."""
        self.untouched = False
        self.resume(task := ActiveTask(self.module, self.store, label, classes))
        return task

    def resume(self, task: ActiveTask) -> None:
        """Train a task on this thread."""
        self.active, self._thread = task, threading.get_ident()

    def pause(self) -> None:
        """Leave an open task as it is, between two of its experiences."""
        self.active, self.context = None, Context()

    def free_memory(self) -> None:
        """Drop the cached copies of finished tasks."""
        self.store = self.store

    def rest(self) -> None:
        """End any training, and reset the scratch module to the initial values.

        Nothing of a failed or forgotten task then lingers in a ``state_dict``.
        """
        self.active, self.preview, self.context = None, None, Context()
        if self.untouched:
            return
        store, present = self.store, named_tensors(self.module)
        state, head = {**store.ledger.values, **store.initial}, store.layout.head
        if store.next_id:
            state |= {name: torch.zeros_like(present[name]) for name in head.axes}
        else:  # The user gets the network back as it was.
            with seeded("head"):
                head.resize(self.module, head.width, store.initial)
        overwrite(self.module, state)
        self.untouched = not store.next_id

    def _candidates(
        self,
        finished: Finished,
        active: ActiveTask | None,
        label: int | None,
        training: bool,
    ) -> list[int]:
        """The subnetworks that may answer a label, or any label for ``None``."""
        store = finished.store
        if store.sharing.head:  # One network answers everything.
            newest = max(store.subnetworks, default=_UNSEEN)
            return [newest if active is None else active.index]
        known = store.subnetworks if label is None else finished.labels.get(label)
        own = active is not None and label in (None, active.label)
        if (
            active is not None
            and own
            and (training or self.context.pinned or not known)
        ):
            return [active.index]
        if known:
            return list(known)
        if finished.labels and not self.context.evaluating and active is None:
            warnings.warn(
                f"No subnetwork has the task label {label}, so an untrained head "
                f"answers. The trained labels are {sorted(finished.labels)}.",
                stacklevel=2,
            )
        return [_UNSEEN]

    def reader(
        self, x: Inputs, among: list[int], finished: Finished
    ) -> tuple[Reader, Blend | None]:
        """Like :meth:`Finished.reader`, once ``x`` is known to suit the router."""
        found = finished.reader(self.router, among, batches.main_input(x).device)
        route: Any = finished.store.subnetworks[among[0]].route
        if self.router is not None and not self.router.accepts(route["kind"], x):
            reason = f"a batch of {batches.describe(x)} is unlike the training inputs"
            raise refusal("input", reason, "give a batch, prepared as in training")
        return found

    def choose(
        self, x: Inputs, among: list[int], finished: Finished, blends: bool = False
    ) -> tuple[Tensor, Answer | None]:
        """The id of the subnetwork that takes each sample.

        :param blends: Samples on which the router is in doubt get no id, and an answer.
        """
        samples = batches.main_input(x)
        ids = torch.tensor(among, device=samples.device)
        if len(among) == 1 or not len(samples):
            return ids[:1].repeat(len(samples)), None
        reader, blend = self.reader(x, among, finished)
        scores, evidence = reader.read(x)
        chosen = ids[scores.argmax(1)]
        if not (blends and blend and blend.shares_labels and evidence is not None):
            return chosen, None
        scores = blend.rivals(scores)
        if not len(rows := blend.in_doubt(scores).nonzero()[:, 0]):
            return chosen, None
        reading = Reading(scores[rows], evidence[rows])
        pairs, dtype = finished.pairs(batches.select(x, rows), among, blend, reading)
        output = blend.by_class(pairs).to(dtype)
        return chosen.index_fill(0, rows, _BLENDED), Answer(
            rows, output, blend.union, False
        )

    def answers(self, x: Inputs, labels: Any, training: bool) -> list[Answer]:
        """Answer a batch with one label, a label for each sample, or ``None``."""
        finished, count = self.finished, batches.count(x)
        active = self.active if self._thread == threading.get_ident() else None
        if self.preview is not None and not (training and active is not None):
            finished, active = self.answering, None
        replayed = training and active is not None

        def run(index: int, rows: Tensor | None = None) -> Answer:
            part = x if rows is None else batches.select(x, rows)
            if active is not None and index == active.index:
                return Answer(rows, active(part), active.classes, True)
            with torch.set_grad_enabled(torch.is_grad_enabled() and not replayed):
                output = finished.run(None if index == _UNSEEN else index, part)
            seen = index != _UNSEEN
            classes = answered_classes(finished.store, index) if seen else None
            return Answer(rows, output, classes, False, index if seen else None)

        values: list[int | None] = [labels]
        if labels is not None and not isinstance(labels, int):
            labels = _label_tensor(labels, count)
            values = labels.unique().tolist() or [None]
        among = [self._candidates(finished, active, v, training) for v in values]
        if len(among) == 1 and (len(among[0]) == 1 or not count):
            return [run(among[0][0])]
        chosen = batches.main_input(x).new_empty(count, dtype=torch.long)
        every, blended = torch.arange(count, device=chosen.device), []
        for value, candidates in zip(values, among, strict=True):
            rows = every[(labels == value).to(every.device)] if among[1:] else every
            part = batches.select(x, rows) if among[1:] else x
            with torch.set_grad_enabled(torch.is_grad_enabled() and not replayed):
                chosen[rows], answer = self.choose(part, candidates, finished, True)
            blended += [answer._replace(rows=rows[answer.rows])] if answer else []
        ids = (index for index in chosen.unique().tolist() if index != _BLENDED)
        return [*(run(i, (chosen == i).nonzero()[:, 0]) for i in ids), *blended]

    def joined(self, answers: list[Answer]) -> Tensor:
        """The main outputs of ``answers``, in the order of their batch."""
        parts = [batches.main_output(answer.output) for answer in answers]
        rows = [answer.rows for answer in answers if answer.rows is not None]
        return self.objective.join(parts, rows) if len(parts) > 1 else parts[0]
