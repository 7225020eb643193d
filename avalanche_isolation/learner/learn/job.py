"""What learning one source takes and gives. No model folder is read or written."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from avalanche_isolation import benchmarks
from avalanche_isolation._errors import refusal
from avalanche_isolation.benchmarks.appending import benchmark_like
from avalanche_isolation.benchmarks.tokens import Tokens
from avalanche_isolation.engine.predictor import BATCH
from avalanche_isolation.engine.state import Tree
from avalanche_isolation.learner.folder.base import Base
from avalanche_isolation.learner.folder.manifest import PartEntry
from avalanche_isolation.learner.folder.memory import Memory, fingerprints
from avalanche_isolation.learner.folder.tasks import NamedTasks, TaskFiles
from avalanche_isolation.learner.learn.options import LearnOptions
from avalanche_isolation.learner.learn.progress import ProgressDisplay
from avalanche_isolation.learner.outcomes import AnswerEvaluation, Changes, Evaluation
from avalanche_isolation.learner.sources import distinctive_folder, remembered_columns
from avalanche_isolation.routing.base import Route
from avalanche_isolation.subnets.batches import Inputs


@dataclass(frozen=True)
class TrainingJob:
    """All that a process needs to learn one source.

    :param earlier: What it builds on: the task as it is, or every task if they share
        weights. It is ``None`` only for a new model.
    """

    task: str
    source: str
    base: Base
    earlier: TaskFiles | None
    options: LearnOptions

    @property
    def parts(self) -> list[PartEntry]:
        """The task's parts so far, unless they are to be replaced."""
        known = self.earlier is not None and self.task in self.earlier.names
        return self.earlier.manifest.tasks[self.task] if self.earlier and known else []

    @property
    def names(self) -> dict[int, str]:
        """The name of each class that those parts have."""
        return dict(c for part in self.parts for c in part.classes.items())

    @property
    def renamed(self) -> dict[str, str]:
        """The class that each of the task's earlier class names stands for."""
        return self.parts[-1].renamed if self.parts else {}

    @property
    def memories(self) -> list[Memory]:
        """Those of its parts that have one."""
        return self.earlier.memories(self.task) if self.earlier and self.parts else []

    def benchmark_options(self, test_fraction: float) -> dict[str, Any]:
        """How the source is read."""
        given = self.options
        options = {
            "backbone": self.base.backbone,
            "objective": self.base.entry.objective,
            "augment": self.base.backbone is None,
            "test_fraction": test_fraction,
            "seed": given.seed,
            "train_limit": given.train_limit,
            "test_limit": given.train_limit,
            "skip_unreadable": given.skip_unreadable,
        }
        columns = {"text_column": given.text_column, "label_column": given.label_column}
        if self.earlier is not None:
            manifest = self.earlier.manifest
            columns = remembered_columns(self.source, manifest, self.task, **columns)
        return options | columns

    def benchmark(self, test_fraction: float, known: Sequence[str] = ()) -> Any:
        """The source as one experience, with its classes spelled like ``known``."""
        options = self.benchmark_options(test_fraction)
        if self.earlier is not None:
            preprocessing = self.earlier.manifest.preprocessing
            return benchmark_like(preprocessing, self.source, known, **options)
        options["image_size"] = self.base.image_size
        options["max_length"] = self.options.max_length
        options["max_answer_length"] = self.options.max_answer_length
        return benchmarks.heterogeneous_benchmark([self.source], **options)

    def check_classes(self, names: Sequence[str]) -> None:
        """Refuse a task of fewer than two classes."""
        if len(names) < 2:
            has = f"only the class {names[0]!r}" if names else "no class"
            reason = f"it leaves the task {has}, so nothing to tell apart"
            raise refusal(self.source, reason, "give it two classes or more")

    def described(self, benchmark: Any) -> dict[str, Any]:
        """The fields of a part that come from its source."""
        (source,) = benchmark.info.sources
        return {
            "columns": source.columns,
            "folder": distinctive_folder(self.source),
            "bit_depths": sorted({source.bit_depth or 8} - {8}),
            "renamed": self.renamed,
        }


@dataclass(frozen=True)
class TrainedTask:
    """The result of a job.

    :param parts: All the task's parts from now on.
    :param trees: The files that are new, and ``network`` the id of a shared one.
    :param by_class: Each class's right answers and samples, of those held out.
    :param features: The router's features of some held-out samples.
    :param route: A route that has not seen those, if the task's own has.
    :param answers: In place of ``by_class``, for a task that generates.
    """

    parts: list[PartEntry]
    preprocessing: dict[str, Any]
    changes: Changes
    trees: Sequence[Tree] = ()
    network: str | None = None
    by_class: dict[str, tuple[int, int]] = field(default_factory=dict)
    features: Sequence[Tensor] = ()
    route: Route | None = None
    answers: AnswerEvaluation | None = None


class Samples:
    """One stream of a source's benchmark, without augmentation.

    :ivar labels: The name of each sample's class, and ``keys`` its fingerprint.
    """

    def __init__(self, experience: Any, tokenizer: Any):
        self._rows = rows = experience.dataset.eval().direct
        names = experience.benchmark.info.class_names[0]
        self.labels = [names[target] for target in rows.targets.tolist()]
        every = self.batches(range(len(rows)))
        self.keys = [key for x in every for key in fingerprints(x, tokenizer)]

    def batches(self, places: Sequence[int]) -> Iterator[Inputs]:
        """The inputs of some samples, in the given order."""
        for start in range(0, len(places), BATCH):
            yield self._rows.batch(list(places[start : start + BATCH]))[0]

    def by_length(self, places: Sequence[int]) -> list[int]:
        """An order of ``places`` in which texts need the least padding."""
        if not isinstance(tokens := self._rows.renderer, Tokens):
            return list(range(len(places)))
        lengths = np.diff(tokens.bounds)[self._rows.rows[list(places)]]
        return lengths.argsort(kind="stable").tolist()

    def altered(self, places: Sequence[int]) -> int:
        """How many of these were cut, as texts, or stretched, as images."""
        return int(self._rows.renderer.altered[self._rows.rows[list(places)]].sum())

    def distinct(self) -> tuple[dict[int, int], int]:
        """The place of one copy of each sample, by its fingerprint in ascending order.

        Copies that disagree have their commonest label. Without one they are left out,
        and the second value counts those samples.
        """
        copies = defaultdict(list)
        for place, key in enumerate(self.keys):
            copies[key].append(place)
        chosen = {}
        for key, places in sorted(copies.items()):
            (label, most), *others = Counter(
                self.labels[p] for p in places
            ).most_common()
            if not others or others[0][1] < most:
                chosen[key] = next(p for p in places if self.labels[p] == label)
        return chosen, len(copies) - len(chosen)


def changes_of(labels: Mapping[int, str], known: Mapping[int, str]) -> Changes:
    """Compare a source's labels with the task's, both by fingerprint."""
    same = sum(known.get(key) == label for key, label in labels.items())
    new = len(labels.keys() - known.keys())
    return Changes(new, same, len(labels) - new - same)


def tested(
    tasks: NamedTasks,
    samples: Samples,
    places: Sequence[int],
    progress: ProgressDisplay,
) -> tuple[dict[str, tuple[int, int]], list[Tensor]]:
    """Count the answers to some samples by class, and keep the router's features."""
    evaluation, features = Evaluation(tasks.names[0]), list[Any]()
    truths = (samples.labels[place] for place in places)
    progress.begin("testing", -(-len(places) // BATCH))
    for x in samples.batches(places):
        answers = tasks.predictor.predict(x, tasks.choice, tasks.knows_unknown)
        for output in answers.outputs.tolist():
            evaluation.confusion[next(truths), tasks.classes[0][output]] += 1
        features.append(answers.features or [])
        progress.advance()
    return evaluation.classes, [torch.cat(b) for b in zip(*features, strict=True)]
