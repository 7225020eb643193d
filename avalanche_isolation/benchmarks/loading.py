"""Avalanche datasets that do their pixel work on whole batches.

Every route to an image ends in :meth:`Renderer.render`, so all see the same inputs:

- :func:`batch_loader` slices whole batches.
- Avalanche's loaders fetch samples one by one. Each is a :class:`Sample`, which
  draws its image only if asked, and the dataset's collate function never asks.
- A concatenated or re-transformed dataset takes Avalanche's general path.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks.utils import DataAttribute, TransformGroups
from avalanche.benchmarks.utils.classification_dataset import (
    TaskAwareSupervisedClassificationDataset,
)
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from .sources.cache import Pixels


@dataclass(frozen=True, eq=False)
class Renderer:
    """Turns rows of a pixel file into a network's inputs, ``scale * byte + offset``.

    :param permutation: Where each position takes its pixel from.
    :param augment: ``True`` shifts each image at random; ``"flip"`` also mirrors.
    """

    pixels: Pixels
    scale: float
    offset: float
    permutation: np.ndarray | None = None
    augment: bool | str = False

    def render(self, rows: Any) -> Tensor:
        """Gather, augment, permute and normalise a batch."""
        images = self.pixels.array.take(rows, axis=0)
        if self.augment:
            images = _augmented(images, self.augment == "flip")
        if self.permutation is not None:
            flat = images.reshape(*images.shape[:2], -1)
            images = flat.take(self.permutation, axis=2).reshape(images.shape)
        inputs = images.astype(np.float32, order="C")
        inputs *= self.scale
        inputs += self.offset
        return torch.from_numpy(inputs)

    def one(self, row: int) -> Tensor:
        """Render a single image."""
        return self.render([row])[0]


def _augmented(images: np.ndarray, flip: bool) -> Any:
    count, channels, size, _ = images.shape
    margin = max(size // 8, 1)
    draws = torch.rand(3, count, device="cpu").numpy()
    top, left = (draws[:2] * (2 * margin + 1)).astype(int)
    if flip:
        mirrored = draws[2] < 0.5
        images[mirrored] = images[mirrored, :, :, ::-1]
    padded = np.zeros((count, channels, size + 2 * margin, size + 2 * margin), np.uint8)
    padded[:, :, margin:-margin, margin:-margin] = images
    windows = sliding_window_view(padded, (size, size), axis=(2, 3))
    return windows[np.arange(count), :, top, left]


@dataclass(frozen=True, eq=False)
class _Rows:
    """Labelled rows of one pixel file."""

    renderer: Renderer
    rows: np.ndarray
    labels: np.ndarray
    task: int

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, at: Any) -> list[Tensor]:
        labels = self.labels.take(at)
        tasks = np.full(len(labels), self.task, np.int64)
        inputs = self.renderer.render(self.rows.take(at))
        return [inputs, torch.from_numpy(labels), torch.from_numpy(tasks)]


class Sample(Sequence[Any]):
    """``(x, y, t)``, with ``x`` rendered when it is first read."""

    __slots__ = ("at", "source", "values")

    def __init__(self, source: _Rows, at: int):
        self.source, self.at = source, at
        self.values: tuple[Tensor, int, int] | None = None

    def __len__(self) -> int:
        return 3

    def __getitem__(self, index: Any) -> Any:
        if self.values is None:
            source = self.source
            image = source.renderer.one(source.rows[self.at])
            self.values = image, int(source.labels[self.at]), source.task
        return self.values[index]

    def __repr__(self) -> str:
        return repr(self[:])


def _collate(samples: list[Any]) -> Any:
    source = getattr(samples[0], "source", None)
    if all(
        type(sample) is Sample and sample.source is source and sample.values is None
        for sample in samples
    ):
        return samples[0].source.batch([sample.at for sample in samples])
    return default_collate([list(sample) for sample in samples])


class _Pairs:
    """``(row, label)`` samples, which the transform groups turn into images."""

    def __init__(self, source: _Rows):
        self.source = source

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, at: int) -> tuple[int, int]:
        return self.source.rows[at], int(self.source.labels[at])


class ImageDataset(TaskAwareSupervisedClassificationDataset):
    """An Avalanche dataset that knows when it is still plain rows of one file.

    ``subset`` and the choice of a transform group keep that knowledge. Any other
    operation drops it, and Avalanche's general path takes over.
    """

    _groups: dict[str, _Rows] | None = None
    _direct: _Rows | None = None

    @classmethod
    def of(
        cls, renderer: Renderer, rows: np.ndarray, labels: np.ndarray, task: int
    ) -> ImageDataset:
        """Make a dataset whose ``train`` group augments as ``renderer`` does."""
        train = _Rows(renderer, rows, labels, task)
        plain = replace(train, renderer=replace(renderer, augment=False))
        groups = {"train": train, "eval": plain}
        dataset = cls(
            [_Pairs(train)],
            data_attributes=[
                DataAttribute(labels.tolist(), "targets"),
                DataAttribute([task] * len(rows), "targets_task_labels", True),
            ],
            frozen_transform_groups=TransformGroups(
                {name: partial(Renderer.one, g.renderer) for name, g in groups.items()}
            ),
            collate_fn=_collate,
        )
        return dataset._knowing(groups)

    def __getitem__(self, at: Any) -> Any:
        source = self._direct
        if source is not None and type(at) is int and 0 <= at < len(source.rows):
            return Sample(source, at)
        return super().__getitem__(at)

    def subset(self, indices: Sequence[int]) -> ImageDataset:
        at = np.asarray(indices, np.int64)
        dataset = super().subset(at.tolist())
        return dataset._knowing(
            self._groups
            and {
                name: replace(group, rows=group.rows[at], labels=group.labels[at])
                for name, group in self._groups.items()
            }
        )

    def with_transforms(self, group_name: str) -> ImageDataset:
        return super().with_transforms(group_name)._knowing(self._groups)

    def _shallow_clone_dataset(self) -> ImageDataset:
        return super()._shallow_clone_dataset()._knowing(None)

    def _knowing(self, groups: dict[str, _Rows] | None) -> ImageDataset:
        self._groups = groups
        current = self._flat_data._transform_groups.current_group
        self._direct = groups.get(current) if groups else None
        return self


@dataclass(frozen=True)
class Batches:
    """One pass over ``source`` for each iteration, without a ``DataLoader``."""

    source: _Rows
    batch_size: int
    shuffle: bool
    drop_last: bool = False
    pin_memory: bool = False

    def __len__(self) -> int:
        whole = math.floor if self.drop_last else math.ceil
        return whole(len(self.source) / self.batch_size)

    def __iter__(self) -> Iterator[list[Tensor]]:
        count, size = len(self.source), self.batch_size
        order = np.arange(count)
        if self.shuffle:
            order = torch.randperm(count, device="cpu").numpy()
        for start in range(0, len(self) * size, size):
            batch = self.source.batch(order[start : start + size])
            yield [part.pin_memory() for part in batch] if self.pin_memory else batch


def same_rows(first: Any, second: Any) -> bool:
    """Whether two datasets are known to be views of the same labelled rows."""
    groups = getattr(first, "_groups", None)
    return groups is not None and groups is getattr(second, "_groups", None)


def batch_loader(
    dataset: Any,
    *,
    batch_size: int,
    shuffle: bool,
    **dataloader_kwargs: Any,
) -> Batches | DataLoader[Any] | None:
    """Load ``[x, y, t]`` batches by slicing, or return ``None`` if that cannot be done.

    It can for an experience's dataset, its subsets, and their ``train()`` and
    ``eval()`` views.

    :param dataloader_kwargs: Arguments of :class:`torch.utils.data.DataLoader`.
    """
    if not isinstance(dataset, ImageDataset) or dataset._direct is None:
        return None
    options = {name: value for name, value in dataloader_kwargs.items() if value}
    if not torch.cuda.is_available():
        options.pop("pin_memory", None)
    if "num_workers" not in options:
        options.pop("persistent_workers", None)
    if set(options) <= {"drop_last", "pin_memory"}:
        return Batches(dataset._direct, batch_size, shuffle, **options)
    options.setdefault("collate_fn", _collate)
    return DataLoader(dataset, batch_size, shuffle, **options)
