"""Answering with finished tasks: route each sample, run its subnetwork, and blend."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from avalanche_isolation._errors import refusal
from avalanche_isolation.routing.base import (
    Network,
    Reader,
    Reading,
    Router,
    features_of,
    working_device,
)
from avalanche_isolation.routing.blending import LONGER_LIST, Blend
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

#: Gives a subnetwork's output for a batch.
Run = Callable[[Any, Inputs], Any]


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

    def reads(self, among: Sequence[int]) -> bool:
        """Whether the router has a part in the answers of these subnetworks."""
        if len(among) != 1 or self.router is None or not self.routes:
            return len(among) > 1
        route = self.store.subnetworks[among[0]].route
        classifies = route is not None and self.objective.exclusive_classes
        return classifies and self.router.joins(route["kind"])  # type: ignore[index]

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
            if reader.classes and (reader.joins or len(set(labels)) < len(labels)):
                classes = [subnetwork.classes for subnetwork in subnetworks]
                trust = [r.get("trust", 1.0) for r in routes] if reader.joins else None
                listed = max(tuple(r.get("shortlist", LONGER_LIST)) for r in routes)
                blend = Blend(classes, reader.classes, labels, trust, listed).to(device)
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
        self, x: Inputs, among: Sequence[int], told: bool = False
    ) -> list[Answer]:
        """Answer a batch with the subnetworks ``among``, or else an untrained head.

        :param told: A task label has named them, so a single one answers by itself.
        """
        reading = head_input = None
        if (len(among) > 1 if told else self.reads(among)) and batches.count(x):
            reader, _ = self.reader_for(x, among)
            if reader.reads_head and not torch.is_grad_enabled():
                features, head_input = reader.encode_all([x])
                with full_precision(head_input.device):
                    reading = reader.score(features)
            else:
                reading = reader.read(x)
        return self._answers(x, among, reading, head_input, self.run)

    def _answers(
        self,
        x: Inputs,
        among: Sequence[int],
        reading: Reading | None,
        head_input: Tensor | None,
        run: Run,
    ) -> list[Answer]:
        """Run each subnetwork once, on all the samples that need it.

        :param head_input: What the base's head got in the router's pass. With that, a
            subnetwork that is only a head costs no pass of its own.
        """

        def answer(index: int | None, rows: Tensor | None) -> Answer:
            classes = None if index is None else answered_classes(self.store, index)
            if head_input is not None and (head := self._head(index)) is not None:
                output = head(batches.select(head_input, rows))
            else:
                output = run(index, batches.select(x, rows))
            return Answer(rows, output, classes, subnetwork=index)

        if reading is None or not self.reads(among):
            return [answer(among[0] if among else None, None)]
        (scores, evidence), blend = reading, self.reader_for(x, among)[1]
        needed = F.one_hot(scores.argmax(1), len(among)).bool()
        doubt = torch.zeros_like(needed[:, 0])
        if blend is not None:
            doubt = blend.in_doubt(scores := blend.rivals(scores))
            needed |= blend.shortlist(scores) & doubt[:, None]
        answers, logits = [], list[Tensor | None]([None] * len(among))
        for place in needed.any(0).nonzero()[:, 0].tolist():
            own = answer(among[place], rows := needed[:, place].nonzero()[:, 0])
            if len(alone := (~doubt[rows]).nonzero()[:, 0]) == len(rows):
                answers.append(own)
                continue
            if len(alone):
                output = batches.select_outputs(own.output, alone)
                answers.append(own._replace(rows=rows[alone], output=output))
            main = batches.main_output(own.output)
            zeros = main.new_zeros(len(scores), main.shape[1])
            logits[place] = zeros.index_copy(0, rows, main)[doubt]
        if blend is not None and evidence is not None and doubt.any():
            pairs = blend.pairs(scores[doubt], evidence[doubt], logits)
            output = blend.by_class(scores[doubt], pairs).to(main.dtype)
            output = pad_outputs(output, self.store.layout.head.width_for(blend.union))
            answers.append(Answer(doubt.nonzero()[:, 0], output, blend.union))
        return answers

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
        """Classify a batch of any size, with one reading for all that is reported."""
        device, among = choice.owners.device, choice.among
        x = batches.move(x, device)
        features = reading = usual = head_input = None
        if familiarity or self.reads(among):
            reader, _ = self.reader_for(x, among)
            features, head_input = reader.encode_all(batches.chunks(x, BATCH))
            reading = batches.move(reader.score(features), device)
            usual = reader.familiarity(features, unknown_rate) if familiarity else None

        def run(index: int, some: Inputs) -> Tensor:
            parts = batches.chunks(some, BATCH)
            return torch.cat([batches.main_output(self.run(index, p)) for p in parts])

        output = self.joined(self._answers(x, among, reading, head_input, run))
        tasks, outputs, probabilities, _ = choice(output, reading and reading.tasks)
        usual = None if usual is None else choice.familiarity(usual.to(device), tasks)
        found = Predictions(tasks, outputs, probabilities, usual, features)
        return batches.map_tensors(Tensor.cpu, found)

    def _head(self, index: Any) -> nn.Module | None:
        if index not in self._heads:
            self._heads[index] = head_alone(self.store, index)
        return self._heads[index]
