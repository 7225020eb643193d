"""Measuring a language model by the answers that it generates."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor

from avalanche_isolation.benchmarks import texts_of
from avalanche_isolation.engine import generation
from avalanche_isolation.evaluation.answers import answer_scores
from avalanche_isolation.experiments.results import Accuracies, Result
from avalanche_isolation.experiments.running.scoring import DECIMALS, Scorer
from avalanche_isolation.models import IsolatedModel
from avalanche_isolation.models.sequences.formats import decoding_options
from avalanche_isolation.subnets import batches, prompts
from avalanche_isolation.subnets.modules import in_mode


def _percent(score: float) -> float:
    return round(100 * score, DECIMALS)


class AnswerScorer(Scorer):
    """Scores every method's greedy answers, by ROUGE-L and by exact match."""

    metric = "ROUGE-L"

    def measure(
        self,
        strategy: SupervisedTemplate,
        result: Result,
        columns: Iterable[int],
        route: bool = False,
    ) -> Accuracies:
        model, count = strategy.model, len(self._stream)
        row: Accuracies = [None] * count
        result.exact_matches = [None] * count
        labelled = result.scenario == "task"
        for column in columns:
            experience = self._stream[column]
            rows, (_, accepted) = experience.dataset.direct, texts_of(experience)
            form, x = (
                rows.renderer.form,
                prompts.prompts_of(rows.batch(range(len(rows)))[0]),
            )
            x, chosen = batches.move(x, strategy.device), None
            if isinstance(model, IsolatedModel) and (route or not labelled):
                chosen = generation.chosen_subnetworks(model.predictor, x)
            task = column if labelled or chosen is None else chosen
            said = _answers(model, form, x, task)
            scores = answer_scores(said, accepted)
            row[column], result.exact_matches[column] = map(_percent, scores)
            if not route or chosen is None:
                continue
            result.routing.append(chosen.bincount(minlength=count).tolist())
            if not labelled:  # Only the misrouted prompts would get other answers.
                if len(wrong := (chosen != column).nonzero()[:, 0]):
                    told = _answers(model, form, batches.select(x, wrong), column)
                    for place, text in zip(wrong.tolist(), told, strict=True):
                        said[place] = text
                result.told_task.append(_percent(answer_scores(said, accepted).rouge_l))
        return row


@torch.no_grad()
def _answers(
    model: Any, form: Any, x: prompts.Prompts, task: int | Tensor
) -> list[str]:
    """What an isolated model, a network for each task or a single network says."""
    if isinstance(model, IsolatedModel):
        options = decoding_options(model.module, form.rules)
        return form.texts(generation.generate(model.predictor, x, task, **options))
    network = model.networks[task] if hasattr(model, "networks") else model
    with in_mode(list(network.modules()), False):
        options = decoding_options(network, form.rules)
        return form.texts(prompts.decode(network, x, **options))
