"""Finished tasks that answer texts with texts, and words with tags."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from avalanche_isolation._errors import refusal
from avalanche_isolation.engine import generation
from avalanche_isolation.engine.predictor import BATCH, Predictor
from avalanche_isolation.models.backbones.text import stored_tokenizer
from avalanche_isolation.models.sequences.formats import (
    PromptFormat,
    WordFormat,
    decoding_options,
)
from avalanche_isolation.subnets import batches, prompts


def _rules(predictor: Predictor, key: str) -> Mapping[str, Any]:
    if key not in (rules := predictor.store.preprocessing or {}):
        reason = "it holds no task from a benchmark of this package, so no tokenizer"
        raise refusal("model", reason, "train it on one, or give a batch of token ids")
    return rules


def _check_texts(texts: Sequence[Any]) -> None:
    if others := [text for text in texts if not isinstance(text, str)]:
        reason = f"the model reads text, not a {type(others[0]).__name__}"
        raise refusal("inputs", reason, "give strings, or a tokenizer's tensors")


def generate(
    predictor: Predictor, x: Any, task: Any, base_if_unknown: bool, **options: Any
) -> Any:
    """See :meth:`IsolatedModel.generate`."""
    network, rules = predictor.store.skeleton, predictor.store.preprocessing
    if not prompts.can_generate(network):
        reason = f"a {type(network).__name__} cannot generate"
        raise refusal("model", reason, "call it, or train a language model")
    options = decoding_options(network, rules) | options

    def answers(batch: prompts.Prompts) -> Tensor:
        return generation.generate(predictor, batch, task, base_if_unknown, **options)

    if isinstance(x, Mapping | Tensor):
        _check_tokens(x)
        tokens = answers(given := prompts.prompts_of(x))
        if not prompts.is_causal(network):
            return tokens
        return torch.cat([given["input_ids"].to(tokens), tokens], 1)
    _check_texts(texts := [x] if isinstance(x, str) else list(x))
    rules = _rules(predictor, "stop_token")
    form = PromptFormat(stored_tokenizer(rules), rules)
    said = (
        form.texts(answers(form.prompts(list(map(str.strip, texts))))) if texts else []
    )
    return said[0] if isinstance(x, str) else said


def _check_tokens(x: Any) -> None:
    ids = x.get("input_ids") if isinstance(x, Mapping) else x
    if not (isinstance(ids, Tensor) and ids.dim() == 2 and ids.numel()):
        remedy = 'give texts, or what a tokenizer returns with return_tensors="pt"'
        raise refusal("inputs", "they hold no rows of input_ids", remedy)


@torch.no_grad()
def tag(predictor: Predictor, sentences: Any, task: Any) -> list[list[str | None]]:
    """See :meth:`IsolatedModel.tag`."""
    rules, store = _rules(predictor, "words"), predictor.store
    if isinstance(sentences, str):
        raise refusal("inputs", "it is one text", "give a list of sentences")
    split = [each.split() if isinstance(each, str) else each for each in sentences]
    _check_texts([word for words in split for word in words])
    tags: list[list[str | None]] = [[None] * len(words) for words in split]
    if not split:
        return tags
    x, begun = WordFormat(stored_tokenizer(rules), rules).sentences(split)
    x = batches.move(x, next(iter(store.initial.values())).device)
    chosen = generation.chosen_subnetworks(predictor, x, task)
    for index in chosen.unique().tolist():
        names = store.get(index).class_names or {}
        for rows in (chosen == index).nonzero()[:, 0].split(BATCH):
            (part,) = batches.chunks(batches.select(x, rows), BATCH)
            said = batches.main_output(predictor.run(index, part)).argmax(-1).tolist()
            for row, own in zip(rows.tolist(), said, strict=True):
                for word, found in zip(begun[row].tolist(), own, strict=False):
                    if word != prompts.IGNORED:
                        tags[row][word] = names[found]
    return tags
