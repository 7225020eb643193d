"""Answering prompts with the tasks of a language model."""

from __future__ import annotations

from typing import Any

import torch

from avalanche_isolation.engine import generation
from avalanche_isolation.learner.outcomes import (
    Prediction,
)
from avalanche_isolation.learner.predict.classifier import Batch, Classifier
from avalanche_isolation.models.sequences.formats import PromptFormat, decoding_options
from avalanche_isolation.routing.base import features_of
from avalanche_isolation.subnets import batches


class Generator(Classifier):
    """Like a ``Classifier``, with the generated text as each prediction's label.

    A task has one part, so its position is the id of its subnetwork.
    """

    @torch.no_grad()
    def answer(
        self,
        batch: Batch,
        unknown: bool = False,
        rate: float | None = None,
        base_if_unknown: bool = False,
    ) -> list[Prediction]:
        """A prediction for each item. One that the base has answered has no task."""
        items, x, rows, errors, _ = batch
        found = {i: Prediction(items[i].name, error=why) for i, why in errors.items()}
        if rows:
            predictor, rules = self.tasks.predictor, self.manifest.preprocessing
            x = batches.move(x, self.tasks.choice.owners.device)
            chosen, usual = self._routed(x, unknown or base_if_unknown, rate)
            if base_if_unknown:
                chosen = chosen.masked_fill(torch.tensor(usual) < 0, generation.BASE)
            options = decoding_options(predictor.store.skeleton, rules)
            tokens = generation.decoded(predictor, x, chosen, **options)
            said = PromptFormat(self.tokenizer, rules).texts(tokens)
            columns = rows, chosen.tolist(), said, usual
            for i, task, text, value in zip(*columns, strict=True):
                found[i] = Prediction(
                    items[i].name,
                    None if task == generation.BASE else self.tasks.names[task],
                    text,
                    unknown=None if value is None else value < 0,
                    familiarity=value,
                )
        return [found[i] for i in range(len(items))]

    def _routed(
        self, x: Any, unknown: bool, rate: float | None
    ) -> tuple[torch.Tensor, list[Any]]:
        """Each prompt's task, and if that is asked for its familiarity to any task."""
        among, count = self.tasks.choice.among, batches.count(x)
        if len(among) == 1 and not unknown:
            return torch.zeros(count, dtype=torch.long), [None] * count
        reader, _ = self.tasks.predictor.reader_for(x, among)
        features = features_of(reader.features, x)
        chosen = reader.score(features).tasks.argmax(1).cpu()
        if not unknown:
            return chosen, [None] * count
        return chosen, reader.familiarity(features, rate).amax(1).tolist()
