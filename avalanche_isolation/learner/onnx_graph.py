"""The answers of an ``Answerer`` as one graph, whose shapes depend on no data."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from avalanche_isolation.learner.answering import Answerer
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.modules import clone, named_tensors
from avalanche_isolation.subnets.store.copies import build_copy, shared_weights


class AnswerGraph(nn.Module):
    """Runs every subnetwork on the batch, and keeps the chosen one's answer.

    :param keys: The names of a text model's inputs; none for images.
    :param unknown: Also say which samples are unlike every task.
    :ivar outputs: The name of each output.
    """

    owners: Tensor
    absent: Tensor

    def __init__(self, answerer: Answerer, keys: list[str], unknown: bool):
        super().__init__()
        self.answerer, self.keys, self.unknown = answerer, keys, unknown
        self.outputs = ["task", "label", "probability", "scores", "unknown"]
        self.outputs = self.outputs if unknown else self.outputs[:-1]
        store, places = answerer.store, range(len(answerer.among))
        routed = unknown or len(places) > 1
        reader, blend = answerer.routing if routed else (None, None)
        # Tracing replaces the attributes of the modules that it runs.
        self.reader: Any = reader and clone(reader, named_tensors(reader))
        self.blend = blend if blend is not None and blend.shares_labels else None
        heads = [answerer.head_alone(p) if routed else None for p in places]
        taps = reader and answerer.holders_of_base(reader.features)
        self.is_head = [bool(taps) and head is not None for head in heads]
        self.networks = nn.ModuleList(
            head if head and alone else build_copy(store, i, shared_weights(store, i))
            for i, head, alone in zip(answerer.among, heads, self.is_head, strict=True)
        )
        self.width = 1 + max(max(answerer.outputs(place)) for place in places)
        absent = torch.ones(len(places), self.width, dtype=torch.bool)
        for place in places:
            absent[place, answerer.outputs(place)] = False
        self.register_buffer("absent", absent)
        self.register_buffer("owners", answerer.owners.clone())

    def _widened(self, logits: Tensor) -> Tensor:
        return F.pad(logits, (0, self.width - logits.shape[1]))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        x = dict(zip(self.keys, inputs, strict=True)) if self.keys else inputs[0]
        ranks, evidence = torch.zeros(inputs[0].shape[0], 1), None
        if self.reader is not None:
            with self.answerer.head_inputs(self.reader.features) as inner:
                features = self.reader.features(x)
            ranks, evidence = self.reader.score(features)
        logits = [
            network(inner[0])
            if alone
            else batches.main_output(batches.call(network, x))
            for network, alone in zip(self.networks, self.is_head, strict=True)
        ]
        every = torch.stack([self._widened(own) for own in logits], 1)
        every = every.masked_fill(self.absent, -1e30).softmax(2)
        chosen = ranks.argmax(1)
        taken = chosen[:, None] == torch.arange(len(logits))
        scores = (every * taken[:, :, None]).sum(1)
        if self.blend is not None and evidence is not None:
            rivals = self.blend.rivals(ranks)
            blended = self.blend.by_class(self.blend.pairs(rivals, evidence, logits))
            doubted = self.blend.in_doubt(rivals)[:, None]
            scores = torch.where(doubted, self._widened(blended.softmax(1)), scores)
        task = self.owners.index_select(0, chosen)
        share = (ranks.softmax(1) * (self.owners == task[:, None])).sum(1)
        answers = task, scores.argmax(1), share * scores.amax(1), scores
        if self.reader is not None and self.unknown:
            return *answers, self.reader.familiarity(features).amax(1) < 0
        return answers
