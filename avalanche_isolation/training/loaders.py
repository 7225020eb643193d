"""Loaders that honour the arguments of ``train`` and ``eval``."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed

from avalanche_isolation._errors import Problem
from avalanche_isolation.benchmarks.loading import batch_loader
from avalanche_isolation.engine.ranks import GroupRanks

#: Arguments of ``DataLoader`` that choose the samples, and so suit one dataset only.
SAMPLING = ("sampler", "batch_sampler")
#: Those that Avalanche's own strategies take and then ignore.
IGNORED_BY_AVALANCHE = (
    *SAMPLING,
    *("collate_fn", "generator", "worker_init_fn", "prefetch_factor", "timeout"),
    *("multiprocessing_context", "in_order"),
)
_KNOWN = (
    *IGNORED_BY_AVALANCHE,
    *("shuffle", "drop_last", "num_workers", "pin_memory", "persistent_workers"),
)


def loader_options(given: Mapping[str, Any], *left_out: str) -> dict[str, Any]:
    """The keywords that are meant for a loader; any others are for plugins."""
    names = (name for name in _KNOWN if name not in left_out)
    return {name: given[name] for name in names if given.get(name) is not None}


def argument_problems(given: Mapping[str, Any]) -> list[Problem]:
    """Check the keywords of ``train`` or ``eval``."""
    remedy = "set the strategy's train_mb_size and eval_mb_size"
    problem = Problem("batch_size", "it would be ignored", remedy)
    return [problem] if "batch_size" in given else []


@dataclass(frozen=True)
class _SubsetSampler:
    """A user's sampler, for a subset of the dataset that it was made for.

    :param places: Where each row of the subset is in it.
    :param share: The subset's share of the rows, or ``None`` for a batch sampler.
    """

    sampler: Any
    places: dict[int, int]
    share: float | None

    def __len__(self) -> int:
        return max(round(len(self.sampler) * (self.share or 1)), 1)

    def _rows(self, rows: Iterable[Any]) -> Iterator[int]:
        return (self.places[int(row)] for row in rows if int(row) in self.places)

    def __iter__(self) -> Iterator[Any]:
        if self.share is not None:
            return self._rows(self.sampler)
        return filter(None, (list(self._rows(batch)) for batch in self.sampler))


def within(options: Mapping[str, Any], rows: list[int], total: int) -> dict[str, Any]:
    """Options whose samplers skip all but ``rows``, for the subset of those rows."""
    changed = dict(options)
    for name, share in ("sampler", len(rows) / max(total, 1)), ("batch_sampler", None):
        if len(rows) < total and options.get(name) is not None:
            places = {row: place for place, row in enumerate(rows)}
            changed[name] = _SubsetSampler(options[name], places, share)
    return changed


@dataclass(frozen=True)
class Shard:
    """This rank's batches of a dataset, dealt afresh for each epoch.

    A few samples repeat where that gives every rank equally many.

    :param options: Further arguments of :class:`torch.utils.data.DataLoader`.
    """

    ranks: GroupRanks
    dataset: Any
    size: int
    options: dict[str, Any]

    def __len__(self) -> int:
        samples = -(-len(self.dataset) // self.ranks.count)
        if self.options.get("drop_last"):
            return samples // self.size
        return -(-samples // self.size)

    def __iter__(self) -> Iterator[Any]:
        options, count, total = dict(self.options), self.ranks.count, len(self.dataset)
        order = (torch.randperm if options.pop("shuffle") else torch.arange)(total)
        places = torch.arange(distributed.get_rank(), total + -total % count, count)
        part = self.dataset.subset(self.ranks.agreed(order)[places % total].tolist())
        return iter(batch_loader(part, batch_size=self.size, **options))
