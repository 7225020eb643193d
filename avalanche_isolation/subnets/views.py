"""Eval-mode copies of the user's module, each holding one finished subnetwork."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from avalanche_isolation.subnets.bank import Bank
from avalanche_isolation.subnets.heads import mask_head, spread_rows
from avalanche_isolation.subnets.layers import scale_of, with_direction
from avalanche_isolation.subnets.ledger import FREE, unpack
from avalanche_isolation.subnets.modules import clone, named_tensors, running_norms
from avalanche_isolation.subnets.routing import Route, Router

#: The cache keeps no more bytes than this, but always the copy used last.
CACHE_BYTES = 256 * 2**20

_Module = TypeVar("_Module", bound=nn.Module)


def shared_weights(bank: Bank, index: int) -> dict[str, Tensor]:
    """The shared tensors as a subnetwork sees them."""
    subnetwork, weights = bank.subnetworks[index], {}
    for name, values in bank.ledger.values.items():
        owner = bank.ledger.owners[name]
        if bank.sharing.one_view:
            weight = values * (owner != FREE)
        elif name in subnetwork.private:
            weight = subnetwork.private[name].clone()
        else:
            weight = values * unpack(subnetwork.masks[name], values)
        if name in subnetwork.factors:
            scale = scale_of(subnetwork.factors[name], values)
            weight *= scale.masked_fill(owner == index, 1)
        weights[name] = with_direction(name, weight)
    return weights


def private_state(bank: Bank, index: int | None) -> dict[str, Tensor]:
    """The private tensors of a subnetwork, or the initial ones for ``None``."""
    state = {name: bank.initial[name] for name in bank.layout.private}
    if index is not None:
        own = bank.subnetworks[index]
        body = next(iter(bank.subnetworks.values())) if bank.sharing.one_view else own
        state |= {name: t for name, t in body.private.items() if name in state}
        for name in bank.layout.resized:
            state[name] = spread_rows(own.private[name], own.classes)
    return state


@torch.inference_mode(False)
@torch.no_grad()
def build_view(
    bank: Bank, index: int | None, *, trained_head: bool = True, alone: bool = False
) -> nn.Module:
    """Build the module of a subnetwork, or the untrained network for ``None``.

    It shares the user's frozen parameters with the bank, and nothing else.

    :param alone: It is for single samples, which have no batch statistics.
    """
    layout = bank.layout
    state = private_state(bank, index)
    classes: Sequence[int] | None = None
    if index is None or not trained_head:
        state |= {name: bank.initial[name] for name in layout.resized}
    elif bank.sharing.head:
        classes = sorted({c for s in bank.subnetworks.values() for c in s.classes})
    else:
        classes = bank.subnetworks[index].classes
    if index is None:
        state |= bank.ledger.values
    tensors = {name: tensor.clone() for name, tensor in state.items()}
    tensors |= {name: bank.initial[name] for name in layout.frozen}
    if index is not None:
        tensors |= shared_weights(bank, index)
    view = clone(bank.skeleton, tensors)
    rows = len(tensors[layout.resized[0]]) if layout.resized else None
    mask_head(view.get_submodule(layout.head), classes, rows)
    if bank.sharing.batch_statistics and not alone:
        for norm in cast(list[Any], running_norms(view)):
            norm.track_running_stats = False
            norm.running_mean = norm.running_var = None
    return view


class Views:
    """A bank with a bounded, thread-safe cache of its copies and routers."""

    def __init__(self, bank: Bank):
        self.bank = bank
        self.labels: dict[int, list[int]] = {}
        for index, subnetwork in bank.subnetworks.items():
            self.labels.setdefault(subnetwork.label, []).append(index)
        self._cache: OrderedDict[Hashable, tuple[nn.Module, int]] = OrderedDict()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type[Views], tuple[Bank]]:
        return Views, (self.bank,)

    def _cached(self, key: Hashable, build: Callable[[], _Module]) -> _Module:
        with self._lock:
            if key not in self._cache:
                with torch.inference_mode(False):
                    module = build()
                tensors = named_tensors(module).items()
                frozen = set(self.bank.layout.frozen)
                size = sum(t.nbytes for name, t in tensors if name not in frozen)
                room = CACHE_BYTES - size - sum(s for _, s in self._cache.values())
                while room < 0 and self._cache:
                    room += self._cache.popitem(last=False)[1][1]
                self._cache[key] = module, size
            self._cache.move_to_end(key)
            return cast(_Module, self._cache[key][0])

    def run(self, index: int | None, x: Tensor) -> Tensor:
        """The logits of a subnetwork.

        ``None`` gives an untrained head on the newest subnetwork, if there is one.
        """
        bank = self.bank
        body = max(bank.subnetworks, default=None) if index is None else index
        alone = bank.sharing.batch_statistics and len(x) == 1
        view = self._cached(
            (index, alone),
            lambda: build_view(bank, body, trained_head=index is not None, alone=alone),
        )
        return view(x, *bank.layout.arguments)

    def router(self, indices: Sequence[int], device: torch.device) -> Router:
        """The router that chooses among these subnetworks."""
        routes = [cast(Route, self.bank.subnetworks[i].route) for i in indices]
        return self._cached((device, *indices), lambda: Router(routes).to(device))
