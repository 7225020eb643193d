"""Samples whose targets are sequences: answers to prompts, and the tags of words."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from .._errors import refusal
from ..models.sequences.formats import PromptFormat, WordFormat, cut_note, padded
from ..subnets import prompts
from ..subnets.prompts import IGNORED

OUTSIDE = "O"


@dataclass(frozen=True, eq=False)
class Sequences:
    """Some samples' tokens, from which batches are cut.

    :param texts: Each prompt, or each sentence's words.
    :param outputs: The accepted answers of each, or its tags.
    :param altered: Which inputs were cut.
    :param cut_answers: How many answers were.
    """

    form: PromptFormat | WordFormat
    texts: list[Any]
    outputs: list[list[str]]
    inputs: list[list[int]]
    targets: list[list[int]]
    altered: np.ndarray
    cut_answers: int = 0

    @classmethod
    def of(
        cls,
        form: PromptFormat | WordFormat,
        texts: list[Any],
        labels: Iterable[str],
        tags: Mapping[str, int],
    ) -> Sequences:
        """Tokenise samples. A prompt is trained on the first of its answers."""
        outputs = list(map(json.loads, labels))
        if isinstance(form, PromptFormat):
            inputs = form.inputs(texts)
            targets, cut = form.answers([accepted[0] for accepted in outputs])
        else:
            (inputs, begun), cut = form.inputs(texts), []
            targets = [
                [IGNORED if word == IGNORED else tags[own[word]] for word in words]
                for own, words in zip(outputs, begun, strict=True)
            ]
        altered = np.array(inputs.cut)
        return cls(form, texts, outputs, inputs.ids, targets, altered, sum(cut))

    def _batch(self, inputs: Sequence[Any], y: Tensor) -> dict[str, Any]:
        x = self.form.batch(inputs)
        if isinstance(self.form, WordFormat):
            return x
        return prompts.with_answers(x, y, self.form.rules["causal"])

    def render(self, rows: Any) -> tuple[dict[str, Any], Tensor]:
        """Gather a batch and its targets, each padded to its longest."""
        y = padded([self.targets[row] for row in rows], IGNORED)
        return self._batch([self.inputs[row] for row in rows], y), y

    def join(self, inputs: list[Any], targets: list[Tensor]) -> list[Any]:
        """Make a batch of single samples, which may differ in length."""
        y = padded([target.tolist() for target in targets], IGNORED)
        ids = [prompts.without_answers(x)["input_ids"].tolist() for x in inputs]
        return [self._batch(ids, y), y]

    def plain(self) -> Sequences:
        """Return these samples: texts are not augmented."""
        return self


def answer_notes(parts: Sequence[Sequences]) -> list[str]:
    """Count the answers that a model will not be taught whole."""
    form, total = parts[0].form, sum(len(part.targets) for part in parts)
    if not isinstance(form, PromptFormat):
        return []
    notes, unknown = [], {form.tokenizer.unk_token_id} - {form.rules["stop_token"]}
    if cut := sum(part.cut_answers for part in parts):
        notes.append(cut_note(cut, total, "answers", form.rules))
    if count := sum(bool(unknown & {*ids}) for part in parts for ids in part.targets):
        notes.append(
            f"{count:,} of {total:,} answers have characters that the model's "
            "tokenizer lacks, so that it cannot write them"
        )
    return notes


def tag_names(labels: Iterable[Iterable[str]]) -> dict[int, str]:
    """List the tags of a source, for :func:`tag_ids` to number."""
    found = {tag for split in labels for label in split for tag in json.loads(label)}
    return dict(enumerate(sorted({OUTSIDE, *found})))


def tag_ids(tags: Iterable[str], earlier: Mapping[int, str]) -> dict[str, int]:
    """Number tags as ``Tagging`` reads them. One without ``B-`` is a word long.

    :param earlier: The tags that a model has numbered already.
    """

    def kind(tag: str) -> str:
        return f"B-{tag[2:]}" if tag.startswith("I-") else tag

    kinds = {OUTSIDE: 0} | {kind(tag): (i + 1) // 2 for i, tag in earlier.items()}
    for tag in (tags := sorted(tags, key=kind)):
        kinds.setdefault(kind(tag), max(kinds.values()) + 1)
    return {t: max(2 * kinds[kind(t)] - (t == kind(t)), 0) for t in tags}


def texts_of(experience: Any) -> tuple[list[Any], list[list[str]]]:
    """The samples of an experience for generation or tagging, as they were read.

    :return: The prompts and the accepted answers of each, or else each sentence's words
        and its tags.
    """
    rows: Any = getattr(experience.dataset, "direct", None)
    if not isinstance(own := getattr(rows, "renderer", None), Sequences):
        remedy = "give one of a benchmark with objective='generation' or 'tagging'"
        raise refusal("experience", "it keeps no texts", remedy)
    return [own.texts[i] for i in rows.rows], [own.outputs[i] for i in rows.rows]
