"""Naming the task and the class of each sample in a batch."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from avalanche_isolation._errors import refusal
from avalanche_isolation.engine.model import Finished
from avalanche_isolation.learner.stores import Tasks
from avalanche_isolation.routing import ClassStatistics
from avalanche_isolation.routing.base import Reader, Reading, features_of
from avalanche_isolation.routing.blending import Blend
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.modules import clone
from avalanche_isolation.subnets.store.copies import private_state

#: The network runs on so many samples at once.
BATCH = 32


class Answers(NamedTuple):
    """Tensors on the CPU with a row for each sample.

    :param tasks: The position of the task that answered.
    :param classes: That task's output.
    :param probabilities: Of the class, and of the task too where that was not told.
    :param unknown: If it was asked for and the router can tell.
    :param features: The router's, if it ran.
    """

    tasks: Tensor
    classes: Tensor
    probabilities: Tensor
    unknown: Tensor | None
    features: list[Tensor] | None


class Answerer:
    """Gives the answers of ``IsolatedModel``, with one reading for all that it reports.

    A subnetwork that is only a head takes its input from the router's pass through the
    base, so it costs no pass of its own.

    :ivar among: The ids of the subnetworks that may answer.
    :ivar owners: The position of the task of each.
    """

    def __init__(self, tasks: Tasks, device: str = "cpu"):
        self.tasks, self.device = tasks, torch.device(device)
        self.names = list(tasks.subnetworks)
        self.classes = [tasks.classes(name) for name in self.names]
        self.store = tasks.store.converted(lambda tensor: tensor.to(self.device))
        self.finished = Finished(self.store)
        pairs = [
            (i, n) for n, ids in enumerate(tasks.subnetworks.values()) for i in ids
        ]
        if self.store.sharing.head:  # One network answers everything.
            pairs = [(max(self.store.subnetworks), n) for n in range(len(self.names))]
        self.among = [index for index, _ in pairs]
        self.owners = torch.tensor([owner for _, owner in pairs], device=self.device)
        self.routes = tasks.router is not None and not self.store.sharing.head
        self.knows_unknown = self.routes and isinstance(tasks.router, ClassStatistics)
        self._lock = threading.Lock()

    @cached_property
    def routing(self) -> tuple[Reader, Blend | None]:
        """What scores the subnetworks, and what joins their answers."""
        if not self.routes:
            reason = "it was trained without a router, so it cannot choose a task"
            raise refusal("model", reason, "pass task=")
        return self.finished.reader(self.tasks.router, self.among, self.device)

    def outputs(self, place: int) -> list[int]:
        """The class ids with which the subnetwork at ``place`` answers."""
        if self.store.sharing.head:
            return list(self.classes[place])
        return list(self.store.subnetworks[self.among[place]].classes)

    def head_alone(self, place: int) -> nn.Module | None:
        """A subnetwork's head, if all the rest of it is the base."""
        own, head = self.store.subnetworks[self.among[place]], self.store.layout.head
        plain = self.store.sharing.base and head.direct and len(head.paths) == 1
        if not plain or own.changes or own.masks or {*own.private} != {*head.axes}:
            return None
        state, start = private_state(self.store, self.among[place]), head.paths[0]
        tensors = {name[len(start) + 1 :]: state[name] for name in head.axes}
        return clone(self.store.skeleton.get_submodule(start), tensors)

    @cached_property
    def _heads(self) -> list[nn.Module | None]:
        return [self.head_alone(place) for place in range(len(self.among))]

    def holders_of_base(self, features: nn.Module) -> list[nn.Module]:
        """The copies of the base that the router's ``features`` run."""
        return [m for m in features.modules() if type(m) is type(self.store.skeleton)]

    @contextmanager
    def head_inputs(self, features: nn.Module) -> Iterator[list[Tensor]]:
        """Collect what the head receives, if ``features`` holds a copy of the base."""
        found: list[Tensor] = []
        hooks = [
            module.get_submodule(path).register_forward_pre_hook(
                lambda _, inputs: found.append(inputs[0])
            )
            for module in self.holders_of_base(features)
            for path in self.store.layout.head.paths[:1]
        ]
        try:
            yield found
        finally:
            for hook in hooks:
                hook.remove()

    @torch.inference_mode()
    def __call__(self, x: Inputs, unknown: bool = False) -> Answers:
        """Answer a batch of any size."""
        x, count = batches.move(x, self.device), batches.count(x)
        unknown = unknown and self.knows_unknown
        scores = torch.zeros(count, len(self.among), device=self.device)
        features = evidence = strange = inner = None
        if unknown or len(self.among) > 1:
            reader = self.routing[0]
            with self._lock, self.head_inputs(reader.features) as found:
                parts = [features_of(reader.features, part) for part in _chunks(x)]
            features = [torch.cat(block) for block in zip(*parts, strict=True)]
            inner = torch.cat(found) if len(found) == len(parts) else None
            scores, evidence = batches.move(reader.score(features), self.device)
            strange = reader.familiarity(features).amax(1) < 0 if unknown else None
        tasks = self.owners[scores.argmax(1)]
        classes, within = self._classify(x, Reading(scores, evidence), inner)
        share = (scores.softmax(1) * (self.owners == tasks[:, None])).sum(1)
        answers = Answers(tasks, classes, share * within, strange, features)
        return batches.map_tensors(Tensor.cpu, answers)

    def _classify(
        self, x: Inputs, reading: Reading, inner: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Each sample's class in its task, and the probability of that."""
        chosen, (scores, evidence) = reading.tasks.argmax(1), reading
        classes, within = torch.zeros_like(chosen), scores.new_zeros(len(chosen))
        blend = None if evidence is None else self.routing[1]
        if blend is not None and blend.shares_labels and evidence is not None:
            scores = blend.rivals(scores)
            doubted = blend.in_doubt(scores)
            for rows in doubted.nonzero()[:, 0].split(BATCH) if doubted.any() else ():
                part, own = (
                    batches.select(x, rows),
                    Reading(scores[rows], evidence[rows]),
                )
                pairs, _ = self.finished.pairs(part, self.among, blend, own)
                within[rows], classes[rows] = blend.by_class(pairs).softmax(1).max(1)
            chosen = chosen.masked_fill(doubted, -1)
        for place in sorted(set(chosen.tolist()) - {-1}):
            head = None if inner is None else self._heads[place]
            ids = torch.tensor(self.outputs(place), device=self.device)
            for rows in (chosen == place).nonzero()[:, 0].split(BATCH):
                if head is not None and inner is not None:
                    logits = head(inner[rows])
                else:
                    part = _trimmed(batches.select(x, rows))
                    logits = self.finished.run(self.among[place], part)
                best = batches.main_output(logits)[:, ids].float().softmax(1).max(1)
                within[rows], classes[rows] = best.values, ids[best.indices]
        return classes, within


def _chunks(x: Inputs) -> Iterator[Inputs]:
    for start in range(0, batches.count(x), BATCH):
        yield _trimmed(batches.select(x, slice(start, start + BATCH)))


def _trimmed(x: Inputs) -> Inputs:
    """Drop the columns that are padding in all these texts."""
    if not isinstance(x, dict) or "attention_mask" not in x:
        return x
    used = x["attention_mask"].any(0)
    return {key: value[:, used] for key, value in x.items()} if used.any() else x
