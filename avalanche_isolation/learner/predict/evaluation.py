"""Answering labelled samples, and counting the answers."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from avalanche_isolation._errors import refusal
from avalanche_isolation._files import readable
from avalanche_isolation.benchmarks.sources.labelled_tables import Reading
from avalanche_isolation.benchmarks.sources.labels import folded, respelled
from avalanche_isolation.benchmarks.sources.resolve import open_source
from avalanche_isolation.benchmarks.sources.source import (
    Source,
    Split,
    class_name,
    listed,
)
from avalanche_isolation.learner import sources
from avalanche_isolation.learner.folder.manifest import Manifest
from avalanche_isolation.learner.outcomes import Evaluation, Mistake, Prediction
from avalanche_isolation.learner.predict.classifier import Classifier
from avalanche_isolation.learner.predict.inputs import Item

MISTAKES = 24  # As many as one looks through on a page.


def open_labelled(
    path: str,
    manifest: Manifest,
    task: str | None,
    text_column: str | None,
    label_column: str | None,
) -> Source:
    """List a source's samples, as ``learn`` would."""
    task = class_name(task) if task else _named(path, manifest)
    given = sources.remembered_columns(path, manifest, task, text_column, label_column)
    sources.check_modality(path, manifest.base, given["text_column"])
    known = [c for name in manifest.tasks for c in manifest.classes(name).values()]
    columns = given["text_column"], given["label_column"]
    return open_source(path, Reading(manifest.base.modality, *columns, known))


def _named(path: str, manifest: Manifest) -> str | None:
    """The task that has a source's name, unless that is a coincidence."""
    name = sources.source_name(path)
    fits = name in manifest.tasks and not sources.is_namesake(path, manifest)
    return name if fits else None


def task_of(path: str, classes: Sequence[str], manifest: Manifest) -> str:
    """The task that has the source's name, or else the only one with its classes."""
    if name := _named(path, manifest):
        return name
    fitting = [
        name
        for name in manifest.tasks
        if len(manifest.tasks) == 1
        or {*map(folded, classes)} <= {*map(folded, manifest.classes(name).values())}
    ]
    if len(fitting) != 1:
        remedy = f"pass task= with one of {listed(fitting or list(manifest.tasks))}"
        raise refusal(path, "neither its name nor its classes tell its task", remedy)
    return fitting[0]


def evaluate(source: Source, own: Classifier, every: Classifier | None) -> Evaluation:
    """Test one task on a source's test part, or on all of a source that has none.

    :param every: All the tasks, if the model can choose among several.
    """
    (task,), (classes,) = own.tasks.names, own.tasks.classes
    source = as_the_task_names(source, own)
    evaluation = Evaluation(task, skipped=dict(source.unreadable))
    _check_classes(source, task, classes)
    for batch in own.batches(labelled_items(source.splits[-1], own)):
        routed = every.answer(batch) if every else []
        for item, told, untold in zip_longest(batch.items, own.answer(batch), routed):
            _count(evaluation, item, told, untold)
        evaluation.mistakes.sort(key=lambda mistake: -mistake.probability)
        del evaluation.mistakes[MISTAKES:]
    for place, why in evaluation.skipped.items():
        warnings.warn(f"skipped {place}: {why}", stacklevel=3)
    if not evaluation.samples:
        raise refusal(source.name, "it has no readable sample", "check its files")
    return evaluation


def as_the_task_names(source: Source, own: Classifier) -> Source:
    """Spell a source's classes as the only task does, and show the source's notes."""
    (task,), (classes,) = own.tasks.names, own.tasks.classes
    renamed = own.manifest.parts(task)[-1].renamed
    source = respelled(source, [*classes.values(), *renamed])
    for note in source.notes:
        warnings.warn(f"{source.name}: {note}", stacklevel=4)
    return replace(source, classes=tuple(renamed.get(c, c) for c in source.classes))


def labelled_items(split: Split, own: Classifier) -> Iterator[Item]:
    """A source's samples, each with the class that its label stands for now."""
    renamed = own.manifest.parts(own.tasks.names[0])[-1].renamed
    for row, (x, truth) in enumerate(split.samples()):
        yield Item(_name(row, x), x, truth=renamed.get(truth, truth))


def _count(
    evaluation: Evaluation, item: Item, told: Prediction, routed: Prediction | None
) -> None:
    value, truth = item.value, item.truth
    if told.label is None or told.probability is None:
        evaluation.skipped[told.input] = str(told.error)
        return
    evaluation.confusion[truth, told.label] += 1
    if told.label != truth:
        evaluation.mistakes.append(Mistake(value, truth, told.label, told.probability))
    if routed is not None:
        evaluation.routed[str(routed.task)] += 1
        evaluation.right_routed += (routed.task, routed.label) == (told.task, truth)


def _name(row: int, value: Any) -> str:
    return readable(str(value)) if isinstance(value, str | Path) else f"image {row}"


def _check_classes(source: Source, task: str, known: Mapping[int, str]) -> None:
    others = [name for name in source.classes if name not in known.values()]
    if others and len(others) == len(source.classes):
        reason = f"none of its classes, {listed(others)}, is one of task {task!r}"
        remedy = f"name them as the task does: {listed(list(known.values()))}"
        raise refusal(source.name, reason, remedy)
    if others:
        warnings.warn(
            f"{source.name}: task {task!r} has not learned {listed(others)}, "
            "so all such samples count as mistakes",
            stacklevel=4,
        )
