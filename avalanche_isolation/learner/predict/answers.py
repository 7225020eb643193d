"""Scoring the answers that a task generates against a table's."""

from __future__ import annotations

import json
import warnings
from collections import Counter
from collections.abc import Callable

from avalanche_isolation.benchmarks.sources.labelled_tables import Reading
from avalanche_isolation.benchmarks.sources.resolve import open_source
from avalanche_isolation.benchmarks.sources.source import class_name
from avalanche_isolation.evaluation.answers import answer_scores
from avalanche_isolation.learner import sources
from avalanche_isolation.learner.folder.manifest import Manifest
from avalanche_isolation.learner.outcomes import (
    AnswerEvaluation,
    Prediction,
    WrongAnswer,
)
from avalanche_isolation.learner.predict.classifier import Classifier
from avalanche_isolation.learner.predict.evaluation import MISTAKES, task_of
from avalanche_isolation.learner.predict.inputs import Item
from avalanche_isolation.subnets import Generation


def evaluate_answers(
    path: str,
    manifest: Manifest,
    task: str | None,
    columns: tuple[str | None, str | None],
    generator: Callable[[str | None], Classifier],
) -> AnswerEvaluation:
    """Test one task on a source's test part, or on all of a source that has none.

    :param generator: Gives one task by its name, or all.
    """
    task = class_name(task) if task else task_of(path, (), manifest)
    given = sources.remembered_columns(path, manifest, task, *columns)
    reading = Reading("text", given["text_column"], given["label_column"])
    source = open_source(path, reading, Generation())
    skipped = [f"skipped {place}: {why}" for place, why in source.unreadable.items()]
    for note in (*(f"{source.name}: {note}" for note in source.notes), *skipped):
        warnings.warn(note, stacklevel=3)
    texts, labels = zip(*source.splits[-1].samples(), strict=True)
    accepted, own = list(map(json.loads, labels)), generator(task)
    every = generator(None) if len(manifest.tasks) > 1 else None
    told, routed = list[Prediction](), list[Prediction]()
    for batch in own.batches(Item(text, text) for text in texts):
        told += own.answer(batch)
        routed += every.answer(batch) if every else []
    said = [str(row.label) for row in told]
    each = [answer_scores([a], [b]) for a, b in zip(said, accepted, strict=True)]
    wrong = [
        WrongAnswer(text, right, answer, scores.rouge_l)
        for text, right, answer, scores in zip(texts, accepted, said, each, strict=True)
        if not scores.exact_match
    ]
    untold = [str(row.label) for row in routed]
    return AnswerEvaluation(
        task,
        len(said),
        *answer_scores(said, accepted),
        routed=Counter(str(row.task) for row in routed),
        routed_rouge_l=answer_scores(untold, accepted).rouge_l if routed else None,
        mistakes=sorted(wrong, key=lambda mistake: mistake.rouge_l)[:MISTAKES],
        skipped=dict(source.unreadable),
    )
