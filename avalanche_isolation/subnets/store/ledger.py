"""The value and the owner of every shared weight."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from avalanche_isolation.subnets.randomness import derive

#: The owner of an entry that no subnetwork owns.
FREE = -1
#: The owner of every entry where all tasks share a base that never changes.
BASE = -2
#: Owners are 16-bit numbers.
MAX_SUBNETWORKS = 32_767


@dataclass(frozen=True)
class Ledger:
    """Shared tensors by name. No tensor in a ledger is ever written.

    :param values: An owned entry's trained value, or a free one's initial value.
    :param owners: The id of the subnetwork that owns each entry, or :data:`FREE` or
        :data:`BASE`.
    :param spreads: Each tensor's initial root mean square, for redrawing entries.
    """

    values: Mapping[str, Tensor]
    owners: Mapping[str, Tensor]
    spreads: Mapping[str, float]

    @classmethod
    def open(
        cls, tensors: Mapping[str, Tensor], unowned: Callable[[Tensor], Tensor]
    ) -> Ledger:
        """Start a ledger with copies of ``tensors``, of which no task has a part."""
        values = {name: tensor.detach().clone() for name, tensor in tensors.items()}
        return cls(
            values,
            {name: unowned(value) for name, value in values.items()},
            {n: float(v.float().square().mean().sqrt()) for n, v in values.items()},
        )

    @property
    def size(self) -> int:
        """The number of shared weights."""
        return sum(value.numel() for value in self.values.values())

    @cached_property
    def owned(self) -> int:
        """The number of shared weights that are not free."""
        return sum(
            int((owner != FREE).count_nonzero()) for owner in self.owners.values()
        )

    def _written(
        self, masks: Mapping[str, Tensor], values: Mapping[str, Tensor], owner: int
    ) -> Ledger:
        new_values, new_owners = dict(self.values), dict(self.owners)
        for name, mask in masks.items():
            old = self.values[name]
            new = torch.empty_like(old)  # The memory format decides the rounding.
            new_values[name] = torch.where(mask, values[name].detach(), old, out=new)
            new_owners[name] = self.owners[name].masked_fill(mask, owner)
        return replace(self, values=new_values, owners=new_owners)

    def claim(
        self, masks: Mapping[str, Tensor], values: Mapping[str, Tensor], owner: int
    ) -> Ledger:
        """Give ``owner`` the free entries under ``masks``, with these values."""
        free = {n: mask & (self.owners[n] == FREE) for n, mask in masks.items()}
        return self._written(free, values, owner)

    def release(self, masks: Mapping[str, Tensor], *seed: int) -> Ledger:
        """Free the entries under ``masks`` and redraw them at the initial scale."""
        generator = torch.Generator().manual_seed(derive(*seed, "release"))
        drawn = {}
        for name in masks:
            like, bound = self.values[name], self.spreads[name] * math.sqrt(3)
            noise = torch.empty(like.shape).uniform_(-1, 1, generator=generator)
            drawn[name] = (noise * bound).to(like)
        return self._written(masks, drawn, FREE)
