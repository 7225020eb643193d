"""Counting a task's answers to labelled samples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from avalanche_isolation.learner.answering import Answerer, Answers
from avalanche_isolation.learner.outcomes import Evaluation, Mistake

_MISTAKES = 24


def count(
    evaluation: Evaluation,
    answerer: Answerer,
    answers: Answers,
    truths: Sequence[str],
    inputs: Sequence[Any] | None = None,
) -> None:
    """Add a batch's answers, which the evaluation's task was told to give.

    :param inputs: What shows each sample, if the worst mistakes are to be kept.
    """
    names: Mapping[int, str] = answerer.classes[answerer.names.index(evaluation.task)]
    for row, truth in enumerate(truths):
        label = names[int(answers.classes[row])]
        evaluation.confusion[truth, label] += 1
        if answerer.routes or len(answerer.names) == 1:
            routed = answerer.names[answers.routed[row]]
            evaluation.routed[routed] += 1
            evaluation.right_untold += routed == evaluation.task and label == truth
        if inputs is not None and label != truth:
            sure = float(answers.probabilities[row])
            evaluation.mistakes.append(Mistake(inputs[row], truth, label, sure))
    evaluation.mistakes.sort(key=lambda mistake: -mistake.probability)
    del evaluation.mistakes[_MISTAKES:]
