"""The one loader, which slices whole batches where the dataset allows it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ..subnets.batches import map_tensors
from .datasets import Rows, StreamDataset


@dataclass(frozen=True)
class Batches:
    """One pass over ``source`` for each iteration, without a ``DataLoader``."""

    source: Rows
    batch_size: int
    shuffle: bool
    drop_last: bool = False
    pin_memory: bool = False

    def __len__(self) -> int:
        whole = math.floor if self.drop_last else math.ceil
        return whole(len(self.source) / self.batch_size)

    def __iter__(self) -> Iterator[list[Any]]:
        count, size = len(self.source), self.batch_size
        order = np.arange(count)
        if self.shuffle:
            order = torch.randperm(count, device="cpu").numpy()
        for start in range(0, len(self) * size, size):
            batch = self.source.batch(order[start : start + size])
            yield (
                map_tensors(lambda t: t.pin_memory(), batch)
                if self.pin_memory
                else batch
            )


def can_slice(dataset: Any) -> bool:
    """Whether it is an experience's dataset of ours, or a subset or view of one."""
    return isinstance(dataset, StreamDataset) and dataset.direct is not None


def batch_loader(
    dataset: Any, *, batch_size: int, shuffle: bool = False, **dataloader_kwargs: Any
) -> Batches | DataLoader[Any]:
    """Load ``[x, y, t]`` batches of any Avalanche dataset, by slicing if it can.

    :param dataloader_kwargs: Arguments of :class:`torch.utils.data.DataLoader`. A
        ``sampler`` replaces ``shuffle``, and a ``batch_sampler`` also replaces
        ``batch_size`` and ``drop_last``. A ``collate_fn`` gets ``(x, y, t)`` samples.
    """
    options = {
        name: value
        for name, value in dataloader_kwargs.items()
        if value is not None and not (isinstance(value, int) and value == 0)
    }
    if "pin_memory" in options and not _can_pin():
        del options["pin_memory"]
    if "num_workers" not in options:
        options.pop("persistent_workers", None)
    if can_slice(dataset) and set(options) <= {"drop_last", "pin_memory"}:
        return Batches(dataset.direct, batch_size, shuffle, **options)
    options.setdefault("collate_fn", dataset.collate_fn)
    if "batch_sampler" in options:
        options.pop("drop_last", None)
        return DataLoader(dataset, **options)
    shuffle = shuffle and "sampler" not in options
    return DataLoader(dataset, batch_size, shuffle, **options)


def _can_pin() -> bool:
    """Whether an accelerator copies from pinned memory. Apple's shares the CPU's."""
    return torch.cuda.is_available() or (
        hasattr(torch, "accelerator")  # PyTorch 2.6 and later.
        and torch.accelerator.is_available()
        and not torch.backends.mps.is_available()
    )
