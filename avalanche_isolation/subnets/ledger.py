"""The value and the owner of every shared weight."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from avalanche_isolation.subnets.randomness import derive

#: The owner of an entry that no subnetwork owns.
FREE = -1
#: Owners are 16-bit numbers.
MAX_SUBNETWORKS = 32_767


def pack(mask: Tensor) -> Tensor:
    """Store a Boolean tensor in one bit an entry, on the CPU."""
    return torch.from_numpy(np.packbits(mask.flatten().cpu().numpy()))


def unpack(bits: Tensor, like: Tensor) -> Tensor:
    """Undo :func:`pack`, with the shape, layout and device of ``like``."""
    flat = torch.from_numpy(np.unpackbits(bits.cpu().numpy(), count=like.numel()))
    return torch.empty_like(like, dtype=torch.bool).copy_(flat.view(like.shape))


@dataclass(frozen=True)
class Ledger:
    """Shared tensors by name. No tensor in a ledger is ever written.

    :param values: An owned entry's trained value, or a free one's initial value.
    :param owners: The id of the subnetwork that owns each entry, or :data:`FREE`.
    :param spreads: Each tensor's initial root mean square, for redrawing entries.
    """

    values: Mapping[str, Tensor]
    owners: Mapping[str, Tensor]
    spreads: Mapping[str, float]

    @classmethod
    def open(cls, tensors: Mapping[str, Tensor]) -> Ledger:
        """Start a ledger in which everything is free."""
        values = {name: tensor.detach().clone() for name, tensor in tensors.items()}
        return cls(
            values,
            {n: torch.full_like(v, FREE, dtype=torch.int16) for n, v in values.items()},
            {n: float(v.float().square().mean().sqrt()) for n, v in values.items()},
        )

    @property
    def size(self) -> int:
        """The number of shared weights."""
        return sum(value.numel() for value in self.values.values())

    @property
    def owned(self) -> int:
        """The number of shared weights that have an owner."""
        return sum(int((owner != FREE).sum()) for owner in self.owners.values())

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
