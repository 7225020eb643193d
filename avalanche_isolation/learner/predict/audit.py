"""Finding labels that are probably wrong, also among those that a task has learned."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

import torch

from avalanche_isolation._errors import refusal
from avalanche_isolation.benchmarks.sources.source import Source
from avalanche_isolation.engine.growth import read_features
from avalanche_isolation.engine.predictor import BATCH
from avalanche_isolation.learner.folder.memory import Memory, fingerprints
from avalanche_isolation.learner.outcomes import Evaluation, Mistake
from avalanche_isolation.learner.predict.classifier import Classifier
from avalanche_isolation.learner.predict.evaluation import (
    as_the_task_names,
    labelled_items,
)
from avalanche_isolation.learner.predict.inputs import Item
from avalanche_isolation.subnets import batches


def audit(source: Source, classifier: Classifier, memory: Memory) -> Evaluation:
    """Answer each sample with a head that was fitted without it.

    The samples that the task has learned are first taken out of its statistics.
    """
    (task,), (names,) = classifier.tasks.names, classifier.tasks.classes
    source = as_the_task_names(source, classifier)
    found = Evaluation(task, skipped=dict(source.unreadable))
    items, keys = list[Item](), list[int]()

    def inputs() -> Iterator[batches.Inputs]:
        given = (i for s in source.splits for i in labelled_items(s, classifier))
        for batch in classifier.batches(given):
            found.skipped |= {
                batch.items[i].name: why for i, why in batch.errors.items()
            }
            items.extend(batch.items[row] for row in batch.rows)
            for x in batches.chunks(batch.x, BATCH) if batch.rows else ():
                keys.extend(fingerprints(x, classifier.tokenizer))
                yield x
        if not items:
            raise refusal(source.name, "it has no readable sample", "check its files")

    features = read_features(classifier.tasks.predictor, 0, None, inputs())
    for place, why in found.skipped.items():
        warnings.warn(f"skipped {place}: {why}", stacklevel=3)
    ids = {name: label for label, name in names.items()}
    for item in items:
        ids.setdefault(item.truth, max(ids.values()) + 1)
    # One copy of each sample is learned, or it would vouch for the others.
    first = dict(sorted({key: row for row, key in enumerate(keys)}.items()))
    features = features.rows(torch.tensor(list(first.values())))
    assert memory.growth is not None
    growth = memory.growth.without_route()
    if known := [place for place, key in enumerate(first) if key in memory.classes]:
        old = torch.tensor([memory.classes[k] for k in first if k in memory.classes])
        growth = growth.without(features.rows(torch.tensor(known)), old)
    classes = torch.tensor([ids[items[row].truth] for row in first.values()])
    _, tested = growth.added(features, classes, test_all=True)
    distinct, names = list(first), {label: name for name, label in ids.items()}
    answers = {
        distinct[row]: (names[label], probability)
        for row, label, probability in zip(*(c.tolist() for c in tested), strict=True)
    }
    for item, key in zip(items, keys, strict=True):
        if key in answers:
            label, probability = answers[key]
            found.confusion[item.truth, label] += 1
            if label != item.truth:
                found.mistakes.append(
                    Mistake(item.value, item.truth, label, probability)
                )
    if not answers:
        reason = "no class has a second sample to check the first by"
        raise refusal(source.name, reason, "add samples")
    found.mistakes.sort(key=lambda mistake: -mistake.probability)
    return found
