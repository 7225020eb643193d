"""A benchmark, and the facts about it that results and saved models record."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from avalanche.benchmarks.scenarios import CLScenario, DatasetExperience, EagerCLStream

from .datasets import StreamDataset


@dataclass(frozen=True)
class SourceInfo:
    """Where a source came from, and how many of its samples the benchmark uses.

    :param sha256: The hash of an ``.npz`` file; otherwise of the decoded images, or
        the texts, and their labels.
    :param skipped: The files, or rows of a table, that could not be read.
    :param bit_depth: The bits taken to be in use in integers wider than a byte, so
        that ``2**bit_depth - 1`` is white. ``None`` for text.
    :param columns: Those of a table that the inputs and the labels were read from.
    """

    name: str
    file: str | None
    sha256: str
    train: int
    valid: int
    test: int
    skipped: tuple[str, ...]
    bit_depth: int | None = 8
    columns: tuple[str, ...] = ()


@dataclass(frozen=True)
class BenchmarkInfo:
    """What a benchmark holds.

    :param names: A name for each experience.
    :param class_names: For each experience, ``{class or output id: name}``.
    :param preprocessing: How an image or a text becomes an input.
    :param input_shape: Channels, height and width; for text, ``(max_length,)``.
    :param notes: What was not read, was rescaled or occurs twice, and missing classes.
    :param objective: What the targets are for, such as ``"regression"``.
    """

    scenario: str
    names: tuple[str, ...]
    class_names: tuple[dict[int, str], ...]
    preprocessing: dict[str, Any]
    input_shape: tuple[int, ...]
    sources: tuple[SourceInfo, ...]
    notes: tuple[str, ...]
    objective: str = "classification"

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON keeps them: lists, and class ids as strings."""
        return json.loads(json.dumps(asdict(self)))


class Benchmark(CLScenario):
    """An Avalanche benchmark with a :class:`BenchmarkInfo` as ``info``.

    It has a ``train_stream``, a ``test_stream`` and, if you asked for ``validation``, a
    ``valid_stream``. ``n_experiences`` is their length, and ``n_classes`` is the width
    that one head needs to serve every experience.
    """

    def __init__(
        self,
        info: BenchmarkInfo,
        datasets: Mapping[str, Sequence[StreamDataset]],
    ):
        self.info = info
        self.n_experiences = len(info.names)
        self.n_classes = 1 + max((i for n in info.class_names for i in n), default=-1)
        super().__init__([self._stream(*pair) for pair in datasets.items()])

    def _stream(self, name: str, datasets: Sequence[StreamDataset]) -> EagerCLStream:
        # Avalanche's own decorators read every label in Python, and drop `.benchmark`.
        experiences = []
        every = {label for names in self.info.class_names for label in names}
        seen: set[int] = set()
        for dataset, names in zip(datasets, self.info.class_names, strict=True):
            experience = DatasetExperience(dataset=dataset)
            experience.benchmark = self
            experience.task_label = dataset.targets_task_labels[0]
            experience.task_labels = [experience.task_label]
            experience.classes_in_this_experience = sorted(names)
            experience.previous_classes = sorted(seen)
            seen.update(names)
            experience.classes_seen_so_far = sorted(seen)
            experience.future_classes = sorted(every - seen)
            experiences.append(experience)
        return EagerCLStream(name, experiences, benchmark=self)
