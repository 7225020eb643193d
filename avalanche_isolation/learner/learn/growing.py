"""Learning a source on a pretrained backbone, by adding to a task's statistics."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avalanche_isolation.benchmarks.info import Benchmark
from avalanche_isolation.benchmarks.sources.source import listed
from avalanche_isolation.engine import growth as growing
from avalanche_isolation.engine.growth import Features, Growth
from avalanche_isolation.engine.predictor import BATCH, Predictor
from avalanche_isolation.engine.routes import input_kind
from avalanche_isolation.learner.folder.manifest import PartEntry
from avalanche_isolation.learner.folder.memory import Memory
from avalanche_isolation.learner.folder.tasks import NamedTasks, grown_part, portable
from avalanche_isolation.learner.learn import training
from avalanche_isolation.learner.learn.job import (
    Samples,
    TrainedTask,
    TrainingJob,
    changes_of,
    tested,
)
from avalanche_isolation.learner.learn.progress import ProgressDisplay
from avalanche_isolation.learner.outcomes import Changes, class_mean, worst_first
from avalanche_isolation.routing import ClassStatistics
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.store.subnetwork import Subnetwork

# Trying a mask takes 15 to 50 times as long as the rest. It has paid where the frozen
# base gets more than this share wrong, and a typical class has so many samples.
_ERROR_FOR_A_MASK, _SAMPLES_FOR_A_MASK = 0.12, 25


class _Step(NamedTuple):
    """The samples that a source adds to a task, or moves within it.

    :param rows: Their places in the source, and ``classes`` their class ids.
    :param moved: Which of them the task knows, and ``old`` under which class ids.
    :param names: The name of each class id.
    :param learned: The class id of every sample afterwards, by its fingerprint.
    """

    rows: list[int]
    classes: Tensor
    moved: Tensor
    old: Tensor
    names: dict[int, str]
    learned: dict[int, int]


def grow_task(job: TrainingJob, progress: ProgressDisplay) -> TrainedTask | None:
    """Add a source to its task, or return ``None`` if the backbone's head cannot."""
    parts = job.parts
    benchmark = job.benchmark(0, [*job.names.values(), *job.renamed])
    samples = Samples(benchmark.train_stream[0], job.base.tokenizer())
    predictor, kind = _predictor(job, next(samples.batches([0] * 2)))
    if not growing.can_grow(predictor.store):
        return None
    grows = bool(parts) and parts[-1].grows
    frozen = parts[: len(parts) - grows]
    index = len(frozen) if grows else None
    own = growing.plain_subnetwork(predictor.store, 0)
    own = own if index is None else predictor.store.get(index)
    memory = job.memories[-1] if grows else Memory({})
    changes, step = _step(job, benchmark, samples, memory, bool(own.changes))
    used = {*step.learned.values(), *(c for part in frozen for c in part.classes)}
    job.check_classes([step.names[label] for label in sorted(used)])
    result = TrainedTask(parts, portable(benchmark.info.preprocessing), changes)
    if not step.rows:
        return result

    features = _features(predictor, index, kind, samples, step.rows, progress)
    before = memory.growth or Growth.empty(features)
    if len(step.old):
        before = before.without(features.rows(step.moved), step.old)
    # A mask may have been trained on a known sample, which then tests nothing.
    growth, _ = before.added(
        features, step.classes, ~step.moved if own.changes else None
    )
    tries = not parts and _wants_mask(job, growth)
    if tries and (masked := _masked(job, benchmark, step.rows, progress)):
        own, growth = masked, Growth.from_stored(masked.growth or {})

    entry = _entry(job, benchmark, samples, step.rows, step.names, grows)
    memory, network = Memory(step.learned, growth), job.base.network()
    part, trees, predictor = grown_part(
        predictor, own, kind, memory, entry, frozen, network
    )
    by_class = worst_first({step.names[c]: found for c, found in growth.tested.items()})
    earlier = before.head.count / growth.head.count
    if "test" in benchmark.streams:
        tasks = NamedTasks(predictor, {job.task: [*frozen, part]}, job.options.device)
        test = Samples(benchmark.test_stream[0], job.base.tokenizer())
        test.labels = [job.renamed.get(label, label) for label in test.labels]
        by_class, earlier = tested(tasks, test, range(len(test.keys)), progress)[0], 0
    route, held = before.unseen_route(features, step.classes, kind)
    return replace(
        result,
        parts=[*frozen, _with_accuracy(part, class_mean(by_class), earlier)],
        trees=trees,
        by_class=by_class,
        features=[held],
        route=route,
    )


def _step(
    job: TrainingJob, benchmark: Any, samples: Samples, memory: Memory, masked: bool
) -> tuple[Changes, _Step]:
    """Compare a source with what its task knows."""
    places, labels = _labelled(job, samples)
    ids = {name: label for label, name in job.names.items()}
    for name in benchmark.info.class_names[0].values():
        ids.setdefault(job.renamed.get(name, name), max(ids.values(), default=-1) + 1)
    names = {label: name for name, label in ids.items()}
    known = {key: names[label] for key, label in memory.classes.items()}
    changes = changes_of(labels, known)
    keys = [key for key, label in labels.items() if known.get(key) != label]
    if changes.relabelled and known.keys() <= labels.keys() and not masked:
        keys = list(labels)  # Starting again is exact, and renews the calibration.
    if job.parts and job.parts[-1].memory is None:
        warnings.warn(
            f"{job.task}: what it has learned so far stays as it is, and its labels "
            "cannot be corrected. If you have all its samples, learn them with "
            "replace=True",
            stacklevel=2,
        )
    return changes, _Step(
        [places[key] for key in keys],
        torch.tensor([ids[labels[key]] for key in keys]),
        torch.tensor([key in known for key in keys]),
        torch.tensor([memory.classes[key] for key in keys if key in known]),
        names,
        {**memory.classes, **{key: ids[labels[key]] for key in keys}},
    )


def _with_accuracy(
    part: PartEntry, accuracy: float | None, earlier: float
) -> PartEntry:
    """One more sample says little, so the old figure keeps the weight ``earlier``."""
    if accuracy is None:
        return part
    if part.accuracy is not None:
        accuracy += earlier * (part.accuracy - accuracy)
    return part.model_copy(update={"accuracy": round(accuracy, 4)})


def _predictor(job: TrainingJob, x: Inputs) -> tuple[Predictor, Any]:
    """The task's parts on the base, and the kind of their routes."""
    network, device = job.base.network(), job.options.device
    if job.earlier is not None and job.parts:
        predictor = job.earlier.load(network).predictor
    else:
        predictor = growing.frozen_base(network, x)
    kind = input_kind(training.router_of(job), predictor.store, x)
    store = predictor.store.converted(lambda tensor: tensor.to(device))
    return Predictor(store, ClassStatistics(), predictor.objective), kind


def _labelled(
    job: TrainingJob, samples: Samples
) -> tuple[dict[int, int], dict[int, str]]:
    """The place and the label of each distinct sample, by its fingerprint."""
    renamed = job.renamed
    if old := sorted(renamed.keys() & {*samples.labels}):
        new = listed([renamed[name] for name in old])
        warnings.warn(
            f"{job.task}: {listed(old)} is learned as {new}, since you renamed it. To "
            "undo that, learn with replace=True",
            stacklevel=2,
        )
        samples.labels = [renamed.get(label, label) for label in samples.labels]
    places, undecided = samples.distinct()
    if undecided:
        warnings.warn(
            f"{job.task}: {undecided:,} sample(s) are left out, since their copies "
            "have different labels. Keep one label for each, and learn again",
            stacklevel=2,
        )
    return places, {key: samples.labels[place] for key, place in places.items()}


def _features(
    predictor: Predictor,
    index: int | None,
    kind: Any,
    samples: Samples,
    places: Sequence[int],
    progress: ProgressDisplay,
) -> Features:
    order = samples.by_length(places)
    progress.begin("embedding", -(-len(places) // BATCH))

    def inputs() -> Iterator[Inputs]:
        for x in samples.batches([places[position] for position in order]):
            yield x
            progress.advance()

    features = growing.read_features(predictor, index, kind, inputs())
    progress.begin("fitting")
    return features.rows(torch.tensor(order).argsort())


def _wants_mask(job: TrainingJob, growth: Growth) -> bool:
    if job.options.epochs:
        return True
    error = 1 - (class_mean(growth.tested) or 0)
    enough = growth.head.counts.median() >= _SAMPLES_FOR_A_MASK
    return bool(enough and error > _ERROR_FOR_A_MASK)


def _masked(
    job: TrainingJob, benchmark: Any, rows: list[int], progress: ProgressDisplay
) -> Subnetwork | None:
    """The task with a mask, if Graft's validation keeps one."""
    distinct = benchmark.train_stream[0].dataset.subset(rows)
    (experience,) = Benchmark(benchmark.info, {"train": [distinct]}).streams["train"]
    model = training.new_model(job)
    strategy = training.strategy_for(job, model, len(rows), progress, grow=True)
    strategy.train(experience, eval_streams=[])
    (own,) = model.cpu().predictor.store.subnetworks.values()
    return own if own.changes else None


def _entry(
    job: TrainingJob,
    benchmark: Any,
    samples: Samples,
    rows: list[int],
    names: dict[int, str],
    grows: bool,
) -> PartEntry:
    """The growing part, but for its files."""
    entry = PartEntry(
        classes=names, altered=samples.altered(rows), **job.described(benchmark)
    )
    if not grows:
        return entry
    older = job.parts[-1]
    return entry.model_copy(
        update={
            "accuracy": older.accuracy,
            "altered": entry.altered + older.altered,
            "bit_depths": sorted({*entry.bit_depths, *older.bit_depths}),
            "folder": older.folder if older.folder == entry.folder else "",
        }
    )
