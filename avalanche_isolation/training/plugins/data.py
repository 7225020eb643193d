"""An experience's samples, as policies and the router read them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from avalanche_isolation.benchmarks.loading import batch_loader, same_rows

_HELD_OUT = 0.1


def _attribute(dataset: Any, name: str, position: int) -> Tensor:
    """A label of every sample, read from the samples if it is not listed."""
    values = getattr(dataset, name, None)
    if values is None:
        samples = (dataset[index] for index in range(len(dataset)))
        values = (
            sample[position] if len(sample) > position else 0 for sample in samples
        )
    return torch.tensor([int(value) for value in values], dtype=torch.long)


def classes_of(experience: Any) -> list[int]:
    """The class ids in an experience."""
    listed = getattr(experience, "classes_in_this_experience", None)
    if listed is None:
        listed = _attribute(experience.dataset, "targets", 1)
    return sorted({int(value) for value in listed})


def labels_of(experience: Any) -> list[int]:
    """The task labels that an experience's batches carry; 0 if they carry none."""
    listed = getattr(experience, "task_labels", None)
    if listed is None:
        listed = getattr(experience.dataset, "targets_task_labels", [0])
    return sorted({int(value) for value in listed})


class Samples:
    """Shuffled ``(x, y)`` batches of a dataset, one epoch for each call."""

    def __init__(self, dataset: Any, batch_size: int, device: torch.device):
        self.dataset, self.batch_size, self.device = dataset, batch_size, device
        self.steps = math.ceil(len(dataset) / batch_size)

    def __call__(self) -> Iterator[tuple[Tensor, Tensor]]:
        dataset, size = self.dataset, self.batch_size
        loader: Any = batch_loader(dataset, batch_size=size, shuffle=True)
        if loader is None:
            loader = DataLoader(dataset, size, True, collate_fn=dataset.collate_fn)
        for x, y, *_ in loader:
            yield x.to(self.device), y.to(self.device)

    def first(self, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Enough batches for ``count`` samples, or all of them."""
        return itertools.islice(self(), math.ceil(count / self.batch_size))


class Split:
    """The data that the strategy trains on, with a tenth of it held out or none.

    :ivar whole: Everything, with any samples that other plugins have added.
    :ivar rest: ``whole`` without the held-out samples.
    :ivar own: The experience's own samples in ``whole``.
    :ivar own_rest: ``own`` without the held-out samples.
    :ivar held_out: Those samples, or ``None``.
    :ivar plain: Whether ``whole`` is known to be the experience's rows and no others.
    """

    def __init__(self, whole: Any, experience: Any, holds_out: bool):
        self.whole = self.rest = self.own = whole
        self.held_out = None
        self.plain = same_rows(whole, experience.dataset)
        is_own = torch.ones(len(whole), dtype=torch.bool)
        if len(whole) != len(experience.dataset):
            classes = torch.tensor(classes_of(experience))
            is_own = torch.isin(_attribute(whole, "targets", 1), classes)
            labels = _attribute(whole, "targets_task_labels", 2)
            is_own &= labels == labels_of(experience)[0]
            self.own = self._subset(is_own)
        self.own_rest = self.own
        if holds_out:
            own = is_own.nonzero()[:, 0]
            count = math.ceil(len(own) * _HELD_OUT)
            held = torch.zeros_like(is_own)
            held[own[torch.randperm(len(own))[:count]]] = True
            self.held_out = self._subset(held).eval()
            if len(own) > 1:  # A single sample has to serve both purposes.
                self.rest, self.own_rest = (
                    self._subset(~held),
                    self._subset(is_own & ~held),
                )

    def _subset(self, mask: Tensor) -> Any:
        return self.whole.subset(mask.nonzero()[:, 0].tolist())
