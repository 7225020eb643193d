"""Answering with finished tasks: route each sample, run its subnetwork, and blend."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from avalanche_isolation._errors import refusal
from avalanche_isolation.routing.base import (
    Network,
    Reader,
    Reading,
    Router,
    features_of,
    working_device,
)
from avalanche_isolation.routing.blending import Blend
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.heads import pad_outputs
from avalanche_isolation.subnets.objectives import Objective
from avalanche_isolation.subnets.precision import full_precision
from avalanche_isolation.subnets.store.cache import ModuleCache
from avalanche_isolation.subnets.store.copies import answered_classes, head_alone
from avalanche_isolation.subnets.store.tasks import TaskStore

#: ``predict`` runs the network on so many samples at once, which bounds its memory.
BATCH = 32
_BLENDED = -1  # In place of a subnetwork, for a sample that several answer together.

#: Gives a subnetwork's output for some rows of a batch, or for all of them.
Run = Callable[[Any, Tensor | None], Any]


class Answer(NamedTuple):
    """One subnetwork's part of a batch.

    :param rows: The samples that it took, or ``None`` for all.
    :param output: All that the network returned for them.
    :param classes: The outputs that it has, or ``None`` for an untrained head.
    :param learns: Whether it is the task in training.
    :param subnetwork: Its id, if it is one finished subnetwork.
    """

    rows: Tensor | None
    output: Any
    classes: tuple[int, ...] | None
    learns: bool = False
    subnetwork: int | None = None


class Predictions(NamedTuple):
    """Tensors on the CPU, with a row for each sample.

    :param tasks: The position of the task that answered.
    :param outputs: The class id within that task.
    :param probabilities: Of the class, and of the task too where there was a choice.
    :param familiarity: Below 0 for a sample that is unlike its task, if asked for.
    :param features: The router's, if it ran.
    """

    tasks: Tensor
    outputs: Tensor
    probabilities: Tensor
    familiarity: Tensor | None
    features: list[Tensor] | None


class TaskChoice(nn.Module):
    """Classification tasks to choose among, each of one or more subnetworks.

    :param subnetworks: The ids of each task's subnetworks.
    :param classes: The class ids of each task.
    :param any_task: A sample is familiar if any task knows it, not only its own.
    :ivar among: The ids of all the subnetworks.
    :ivar owners: The position of the task of each.
    """

    owners: Tensor
    lacking: Tensor

    def __init__(
        self,
        subnetworks: Sequence[Sequence[int]],
        classes: Sequence[Collection[int]],
        any_task: bool = False,
    ):
        super().__init__()
        self.any_task = any_task
        self.among = [index for own in subnetworks for index in own]
        owners = [task for task, own in enumerate(subnetworks) for _ in own]
        self.width = 1 + max((c for own in classes for c in own), default=0)
        lacking = torch.ones(len(classes), self.width, dtype=torch.bool)
        for task, own in enumerate(classes):
            lacking[task, list(own)] = False
        self.register_buffer("owners", torch.tensor(owners))
        self.register_buffer("lacking", lacking)

    def forward(self, output: Tensor, scores: Tensor | None) -> tuple[Tensor, ...]:
        """Each sample's task, class, probability, and probabilities of all classes.

        :param scores: The router's, if there are several subnetworks.
        """
        logits = pad_outputs(output.float(), self.width)[:, : self.width]
        scores = torch.zeros_like(logits[:, :1]) if scores is None else scores
        task = self.owners.index_select(0, scores.argmax(1))
        share = (scores.softmax(1) * (self.owners == task[:, None])).sum(1)
        lacking = self.lacking.index_select(0, task)
        within = logits.masked_fill(lacking, -math.inf).softmax(1)
        return task, within.argmax(1), share * within.amax(1), within

    def familiarity(self, each: Tensor, task: Tensor) -> Tensor:
        """Each sample's familiarity to its task, given that to each subnetwork."""
        others = self.owners != task[:, None]
        return (each if self.any_task else each.masked_fill(others, -math.inf)).amax(1)


class Predictor:
    """The finished tasks of a model, ready to answer from any thread.

    It never changes: finishing or forgetting a task makes a new one.
    """

    def __init__(self, store: TaskStore, router: Router | None, objective: Objective):
        self.store, self.router, self.objective = store, router, objective
        self._copies = ModuleCache(store)
        self._readers: dict[Any, tuple[Reader, Blend | None]] = {}
        self._heads: dict[int, nn.Module | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Predictor, (self.store, self.router, self.objective)

    def with_store(self, store: TaskStore) -> Predictor:
        """A predictor of other tasks, with the same router and objective."""
        return Predictor(store, self.router, self.objective)

    @property
    def routes(self) -> bool:
        """Whether a router chooses among the subnetworks."""
        return self.router is not None and not self.store.sharing.shared_head

    def among(self, label: int | None = None) -> list[int]:
        """The subnetworks that may answer a task label, or any label."""
        every = list(self.store.subnetworks)
        if self.store.sharing.shared_head:  # The newest one answers everything.
            return every[-1:]
        return every if label is None else self.store.labels.get(label, [])

    def run(self, index: int | None, x: Inputs) -> Any:
        """The whole output of a subnetwork, or of an untrained head for ``None``."""
        return self._copies.run(index, x)

    def using(self, index: int) -> AbstractContextManager[nn.Module]:
        """A subnetwork's module, which holds its weights until the block ends."""
        return self._copies.using(index)

    def reader(self, among: Sequence[int], device: Any) -> tuple[Reader, Blend | None]:
        """What scores ``among`` on ``device``, and what blends those of one label."""
        if (key := (device, *among)) in self._readers:
            return self._readers[key]
        subnetworks = [self.store.subnetworks[index] for index in among]
        routes: Any = [subnetwork.route for subnetwork in subnetworks]
        if self.router is None or None in routes:
            raise refusal(
                "router",
                f"subnetworks {list(among)} could answer, and the model has no router",
                "give a task label that names one of them, or train with router=True",
            )
        labels = [subnetwork.label for subnetwork in subnetworks]
        with torch.inference_mode(False), full_precision(torch.device("cpu")):
            reader, blend = self.router.reader(routes, Network(self.store)), None
            reader.to(working_device(device, reader.features))
            if reader.classes is not None and len(set(labels)) < len(labels):
                classes = [subnetwork.classes for subnetwork in subnetworks]
                blend = Blend(classes, reader.classes, labels).to(device)
        self._readers[key] = reader, blend
        return reader, blend

    def reader_for(self, x: Inputs, among: Sequence[int]) -> tuple[Reader, Any]:
        """Like :meth:`reader`, once ``x`` is known to suit the router."""
        found = self.reader(among, batches.main_input(x).device)
        route: Any = self.store.subnetworks[among[0]].route
        if self.router is not None and not self.router.accepts(route["kind"], x):
            reason = f"a batch of {batches.describe(x)} is unlike the training inputs"
            raise refusal("input", reason, "give a batch, prepared as in training")
        return found

    def scores(self, x: Inputs, among: Sequence[int]) -> Tensor:
        """The router's log scores, as samples by ``among``."""
        return self.reader_for(x, among)[0].read(x).tasks

    @torch.no_grad()
    def familiarity(self, x: Inputs, among: Sequence[int]) -> Tensor:
        """How usual each sample is for each of ``among``. Below 0 it is unknown."""
        reader, _ = self.reader_for(x, among)
        features = features_of(reader.features, x)
        with full_precision(features[0].device):
            return reader.familiarity(features).to(batches.main_input(x).device)

    def answers(
        self,
        x: Inputs,
        among: Sequence[int],
        reading: Reading | None = None,
        run: Run | None = None,
    ) -> list[Answer]:
        """Answer a batch with the subnetworks ``among``, or else an untrained head.

        :param reading: The router's reading of ``x``, if that is known already.
        :param run: What runs a subnetwork, in place of :meth:`run`.
        """
        run = run or (lambda index, rows: self.run(index, batches.select(x, rows)))

        def answer(index: int | None, rows: Tensor | None) -> Answer:
            classes = None if index is None else answered_classes(self.store, index)
            return Answer(rows, run(index, rows), classes, subnetwork=index)

        if len(among) < 2 or not batches.count(x):
            return [answer(among[0] if among else None, None)]
        reader, blend = self.reader_for(x, among)
        scores, evidence = reading or reader.read(x)
        places, blended = scores.argmax(1), []
        if blend is not None and evidence is not None:
            scores = blend.rivals(scores)
            if len(rows := blend.in_doubt(scores).nonzero()[:, 0]):
                output = _blend(blend, scores[rows], evidence[rows], among, rows, run)
                blended = [Answer(rows, output, blend.union)]
                places = places.index_fill(0, rows, _BLENDED)
        return [
            answer(among[place], (places == place).nonzero()[:, 0])
            for place in places.unique().tolist()
            if place != _BLENDED
        ] + blended

    def joined(self, answers: Sequence[Answer]) -> Tensor:
        """The main outputs of ``answers``, in the order of their batch."""
        parts = [batches.main_output(answer.output) for answer in answers]
        rows = [answer.rows for answer in answers if answer.rows is not None]
        return self.objective.join(parts, rows) if len(parts) > 1 else parts[0]

    @torch.inference_mode()
    def predict(
        self,
        x: Inputs,
        choice: TaskChoice,
        familiarity: bool = False,
        unknown_rate: float | None = None,
    ) -> Predictions:
        """Classify a batch of any size, with one reading for all that is reported.

        A subnetwork that is only a head takes its input from the router's pass through
        the base, so it costs no pass of its own.
        """
        device, among = choice.owners.device, choice.among
        x = batches.move(x, device)
        features = reading = usual = head_input = None
        if familiarity or len(among) > 1:
            reader, _ = self.reader_for(x, among)
            features, head_input = reader.encode_all(batches.chunks(x, BATCH))
            reading = batches.move(reader.score(features), device)
            usual = reader.familiarity(features, unknown_rate) if familiarity else None

        def run(index: int, rows: Tensor | None) -> Tensor:
            if head_input is not None and (head := self._head(index)) is not None:
                return head(batches.select(head_input, rows))
            parts = batches.chunks(batches.select(x, rows), BATCH)
            return torch.cat([batches.main_output(self.run(index, p)) for p in parts])

        output = self.joined(self.answers(x, among, reading, run))
        tasks, outputs, probabilities, _ = choice(output, reading and reading.tasks)
        usual = None if usual is None else choice.familiarity(usual.to(device), tasks)
        found = Predictions(tasks, outputs, probabilities, usual, features)
        return batches.map_tensors(Tensor.cpu, found)

    def _head(self, index: int) -> nn.Module | None:
        if index not in self._heads:
            self._heads[index] = head_alone(self.store, index)
        return self._heads[index]


def _blend(
    blend: Blend,
    scores: Tensor,
    evidence: Tensor,
    among: Sequence[int],
    rows: Tensor,
    run: Run,
) -> Tensor:
    """Run the shortlist of each of ``rows``, and join its answers."""
    listed, dtype = blend.shortlist(scores), scores.dtype
    logits: list[Tensor | None] = [None] * len(among)
    for place in listed.any(0).nonzero()[:, 0].tolist():
        taken = listed[:, place].nonzero()[:, 0]
        own = batches.main_output(run(among[place], rows[taken]))
        zeros, dtype = own.new_zeros(len(listed), own.shape[1]), own.dtype
        logits[place] = zeros.index_copy(0, taken, own)
    return blend.by_class(blend.pairs(scores, evidence, logits)).to(dtype)
