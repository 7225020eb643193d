"""Scores of generated answers, each against the best of its accepted answers."""

from __future__ import annotations

import re
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from torchmetrics.functional.text import rouge_score

from avalanche_isolation._errors import refusal

__all__ = ["AnswerScores", "answer_scores"]


class AnswerScores(NamedTuple):
    """Means over the answers, from 0 to 1. Both ignore case and punctuation.

    :param rouge_l: The F-measure of the longest common sequence of words, unstemmed.
    """

    rouge_l: float
    exact_match: float


def _words(text: str) -> str:
    """The words in any alphabet, or the signs themselves if there are only signs."""
    return re.sub(r"[\W_]+", " ", text.lower()).strip() or text.strip()


def answer_scores(
    said: Sequence[str], accepted: Sequence[str | Sequence[str]]
) -> AnswerScores:
    """Score answers by ROUGE-L and exact match.

    :param accepted: For each of ``said``, the right answer or a list of them.
    """
    lists = [[each] if isinstance(each, str) else list(each) for each in accepted]
    if not len(said) == len(lists) > 0 or not all(lists):
        reason = f"{len(said)} answers came with {sum(map(bool, lists))} accepted ones"
        raise refusal("accepted", reason, "give one, or a list, for each answer")
    rouge = rouge_score(list(said), lists, normalizer=_words, rouge_keys="rougeL")
    pairs = zip(said, lists, strict=True)
    exact = fmean(_words(text) in map(_words, right) for text, right in pairs)
    return AnswerScores(float(rouge["rougeL_fmeasure"]), exact)
