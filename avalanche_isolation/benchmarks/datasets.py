"""Avalanche datasets that prepare whole batches at once.

Every route to a sample ends in :meth:`Rows.batch`, so all see the same inputs:

- :func:`~avalanche_isolation.benchmarks.loading.batch_loader` slices whole batches.
- Avalanche's loaders fetch samples one by one. Each is a :class:`Sample`, which
  draws its input only if asked, and the dataset's collate function never asks.
- A concatenated or re-transformed dataset takes Avalanche's general path.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks.utils import DataAttribute, TransformGroups
from avalanche.benchmarks.utils.classification_dataset import (
    TaskAwareSupervisedClassificationDataset,
)
from avalanche.benchmarks.utils.transforms import MultiParamTransformCallable
from torch.utils.data import default_collate

from ..subnets.batches import map_tensors
from ..subnets.objectives import Objective
from .rendering import Renderer
from .sequences import Sequences
from .tokens import Tokens


@dataclass(frozen=True, eq=False)
class Rows:
    """Rows of one source, with their targets and their task label."""

    renderer: Renderer | Tokens | Sequences
    rows: np.ndarray
    targets: np.ndarray
    task: int

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, at: Any) -> list[Any]:
        """Return ``[x, y, t]`` for the positions ``at``."""
        inputs, targets = self.renderer.render(self.rows.take(at))
        if targets is None:
            targets = torch.from_numpy(self.targets.take(at, axis=0))
        tasks = np.full(len(at), self.task, np.int64)
        return [inputs, targets, torch.from_numpy(tasks)]

    def one(self, at: int) -> tuple[Any, Any]:
        """Return ``(x, y)`` for one position. A class is a plain ``int``."""
        x, masks = self.renderer.render([self.rows[at]])
        x = map_tensors(lambda part: part[0], x)
        if masks is not None:
            return x, masks[0]
        target = self.targets[at]
        return x, torch.tensor(target) if target.ndim else int(target)


class Sample(Sequence[Any]):
    """``(x, y, t)``, with ``x`` rendered when it is first read."""

    __slots__ = ("at", "source", "values")

    def __init__(self, source: Rows, at: int):
        self.source, self.at = source, at
        self.values: tuple[Any, Any, int] | None = None

    def __len__(self) -> int:
        return 3

    def __getitem__(self, index: Any) -> Any:
        if self.values is None:
            self.values = *self.source.one(self.at), self.source.task
        return self.values[index]

    def __repr__(self) -> str:
        return repr(self[:])


def _collate(renderer: Renderer | Tokens | Sequences, samples: list[Any]) -> Any:
    source = getattr(samples[0], "source", None)
    if all(
        type(sample) is Sample and sample.source is source and sample.values is None
        for sample in samples
    ):
        return samples[0].source.batch([sample.at for sample in samples])
    inputs, *others = map(list, zip(*map(list, samples), strict=True))
    if isinstance(renderer, Sequences):
        return [*renderer.join(inputs, others[0]), *map(default_collate, others[1:])]
    return [renderer.join(inputs), *map(default_collate, others)]


@dataclass(frozen=True, eq=False)
class _Lazy:
    """A sequence whose items are computed when they are read."""

    item: Callable[[int], Any]
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, at: int) -> Any:
        return self.item(range(self.length)[at])


def _placeholder(at: int) -> tuple[int, None]:
    """Stand in for a sample until a transform group renders it."""
    return at, None


def _rendered(source: Rows, *sample: Any) -> list[Any]:
    return [*source.one(sample[0]), *sample[2:]]


def _target(source: Rows, at: int) -> Any:
    vectors = source.targets.ndim > 1
    return torch.tensor(source.targets[at]) if vectors else source.one(at)[1]


class StreamDataset(TaskAwareSupervisedClassificationDataset):
    """An Avalanche dataset that knows when it is still plain rows of one source.

    ``subset`` and the choice of a transform group keep that knowledge. Any other
    operation drops it, and Avalanche's general path takes over.
    """

    #: The rows as each transform group renders them, and as the current one does.
    groups: dict[str, Rows] | None = None
    direct: Rows | None = None

    @classmethod
    def of(cls, rows: Rows, objective: Objective, training: bool) -> StreamDataset:
        """Make a dataset, whose ``train`` group augments if it is for ``training``."""
        plain = replace(rows, renderer=rows.renderer.plain())
        groups = {"train": rows if training else plain, "eval": plain}
        targets: Any = _Lazy(partial(_target, plain), len(rows))
        if objective.has_classes:
            targets = rows.targets.tolist()
        transforms = {
            name: MultiParamTransformCallable(partial(_rendered, group))
            for name, group in groups.items()
        }
        dataset = cls(
            [_Lazy(_placeholder, len(rows))],
            data_attributes=[
                DataAttribute(targets, "targets"),
                DataAttribute([rows.task] * len(rows), "targets_task_labels", True),
            ],
            frozen_transform_groups=TransformGroups(transforms),
            collate_fn=partial(_collate, rows.renderer),
        )._with_groups(groups)
        return dataset if training else dataset.eval()

    def __getitem__(self, at: Any) -> Any:
        source = self.direct
        if source is not None and type(at) is int and 0 <= at < len(source.rows):
            return Sample(source, at)
        return super().__getitem__(at)

    def subset(self, indices: Sequence[int]) -> StreamDataset:
        at = np.asarray(indices, np.int64)
        dataset = super().subset(at.tolist())
        return dataset._with_groups(
            self.groups
            and {
                name: replace(group, rows=group.rows[at], targets=group.targets[at])
                for name, group in self.groups.items()
            }
        )

    def with_transforms(self, group_name: str) -> StreamDataset:
        return super().with_transforms(group_name)._with_groups(self.groups)

    def _shallow_clone_dataset(self) -> StreamDataset:
        return super()._shallow_clone_dataset()._with_groups(None)

    def _with_groups(self, groups: dict[str, Rows] | None) -> StreamDataset:
        self.groups = groups
        current = self._flat_data._transform_groups.current_group
        self.direct = groups.get(current) if groups else None
        return self
