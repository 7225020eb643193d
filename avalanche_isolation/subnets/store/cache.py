"""The copies of the user's module that stay built between calls."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.store.copies import (
    build_copy,
    flattened,
    shared_weight,
    shared_weights,
)
from avalanche_isolation.subnets.store.tasks import TaskStore

#: The subnetworks' dense weights take no more than this, and one spare set.
CACHE_BYTES = 256 * 2**20


class ModuleCache:
    """Runs a store's subnetworks, from any thread, in bounded memory.

    The first subnetworks that are called keep their dense weights. All later ones take
    turns in one spare set of tensors. A mixed batch visits every subnetwork in turn, so
    dropping the least recently used would rebuild each of them for each batch.
    """

    def __init__(self, store: TaskStore):
        self.store = store
        values, tasks = store.ledger.values, store.subnetworks.values()
        changed = {name for s in tasks for name in (*s.changes, *s.masks, *s.private)}
        self._varying = values.keys() & changed if store.sharing.independent else values
        self._size = sum(values[name].nbytes for name in self._varying)
        self._resident: dict[Hashable, nn.Module] = {}
        self._guests: dict[Hashable, nn.Module] = {}
        self._spare: dict[str, Tensor] = {}
        self._in_spare: int | None = None
        self._lent = False  # Whether a backward pass may still read the spare tensors.
        self._building, self._using_spare = threading.Lock(), threading.RLock()

    def __reduce__(self) -> tuple[type[ModuleCache], tuple[TaskStore]]:
        return type(self), (self.store,)

    def run(self, index: int | None, x: Inputs) -> Any:
        """The whole output of a subnetwork.

        ``None`` gives an untrained head on the newest subnetwork, if there is one.
        """
        alone = self.store.sharing.batch_statistics and batches.count(x) == 1
        with self.using(index, alone) as module:
            return batches.call(module, x, self.store.layout.calling.arguments)

    @contextmanager
    def using(self, index: int | None, alone: bool = False) -> Iterator[nn.Module]:
        """A subnetwork's module, which holds its weights until the block ends.

        :param alone: It is for single samples, which have no batch statistics.
        """
        store = self.store
        body = max(store.subnetworks, default=None) if index is None else index
        key = index, alone

        def build(shared: Mapping[str, Tensor]) -> nn.Module:
            trained = index is not None
            return build_copy(store, body, shared, trained_head=trained, alone=alone)

        with self._building:
            room = (len(self._resident) + 1) * self._size <= CACHE_BYTES
            if key not in self._resident and (room or body is None):
                self._resident[key] = flattened(build(self._weights(body)))
        if key in self._resident:
            yield self._resident[key]
            return
        assert body is not None
        with self._using_spare:
            self._fill_spare(body)
            self._lent |= torch.is_grad_enabled()
            if key not in self._guests:
                self._guests[key] = build({**store.ledger.values, **self._spare})
            yield self._guests[key]

    @torch.inference_mode(False)
    @torch.no_grad()
    def _weights(self, index: int | None) -> dict[str, Tensor]:
        return shared_weights(self.store, index)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _fill_spare(self, index: int) -> None:
        if self._in_spare == index:
            return
        self._in_spare = None  # In case this is interrupted.
        if self._lent:
            self._spare, self._guests, self._lent = {}, {}, False
        for name in self._varying:
            if name not in self._spare:
                self._spare[name] = torch.empty_like(self.store.ledger.values[name])
            spare = self._spare[name]
            weight = shared_weight(self.store, index, name, spare)
            if weight is not spare:
                spare.copy_(weight)
        self._in_spare = index
