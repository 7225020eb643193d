"""One shared tensor as the task in training sees it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_isolation.subnets.store.ledger import FREE
from avalanche_isolation.subnets.weights import Change, compose, with_direction

# From this size on, a dense copy of the reused entries costs more in memory than
# masking them again for each step costs in time.
_LARGE = 2**20


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, latent: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient


def straight_through(value: Tensor, latent: Tensor) -> Tensor:
    """Return ``value``, and in the backward pass give its gradient to ``latent`` too.

    This is the straight-through estimator, with which scores learn a hard mask.
    """
    return _StraightThrough.apply(value, latent)


def unexpanded(tensor: Tensor) -> Tensor:
    """The one entry of a tensor that repeats it throughout, or else the tensor."""
    return tensor if any(tensor.stride()) else tensor[(0,) * tensor.dim()]


class Layer:
    """One shared weight tensor, as the task in training sees it.

    The layer computes with ``reused + parameter * keep``: the frozen entries that the
    task reuses, plus the free entries that it trains. The *ledger* is the model's
    record of each entry's value and owner.

    :ivar name: The parameter's name in the user's module.
    :ivar kind: The class of the module that computes with it, such as ``nn.Linear``.
    :ivar parameter: The scratch parameter that the optimizer trains.
    :ivar values: The ledger's values. Never write them.
    :ivar owner: The subnetwork that owns each entry: -1 where it is free, and -2 in a
        frozen base.
    :ivar reuse: The frozen entries that the task sees, as a Boolean tensor.
    :ivar keep: The entries that the task trains, as a Boolean tensor.
    :ivar private: Whether the task trains a whole copy outside the ledger.
    :ivar feedback: Whether pruned entries of ``parameter`` get the weight's gradient
        too, so that they can earn their return.
    """

    def __init__(
        self,
        name: str,
        parameter: Tensor,
        values: Tensor,
        owner: Tensor,
        kind: type[nn.Module] = nn.Module,
    ):
        self.name = name
        self.kind = kind
        self.parameter = parameter
        self.values = values
        self.owner = owner
        self.private = self.feedback = False
        self.changes: tuple[Change, ...] = ()
        self.set_reuse(torch.zeros((), dtype=torch.bool, device=owner.device))
        self.set_keep(torch.ones((), dtype=torch.bool, device=owner.device))
        # ``set_keep`` clears these shortcuts, as computing them makes a GPU wait.
        keep = unexpanded(self.keep)
        self.keeps_all, self.keeps_none = bool(keep.all()), not keep.any()

    @property
    def free(self) -> Tensor:
        """The entries that no finished subnetwork owns."""
        return self.owner == FREE

    def _among(self, mask: Tensor, free: bool) -> Tensor:
        """The free or the frozen entries under ``mask``, as one entry if all are alike.

        That is usual in a frozen base, whose masks then take no memory.
        """
        owner = unexpanded(self.owner)
        mask = ((owner == FREE) == free) & unexpanded(mask)
        if not owner.dim() and mask.count_nonzero() in (0, mask.numel()):
            return mask.flatten()[0].clone()
        return mask

    def set_reuse(self, mask: Tensor) -> None:
        """Let the task reuse the frozen entries where ``mask`` is true."""
        reuse = self._among(mask, free=False) & (not self.private)
        self.reuse, self.reuses = reuse.expand_as(self.owner), bool(reuse.any())
        self.set_changes(())

    def set_changes(self, changes: Sequence[Change]) -> None:
        """Set the final task weights, which change the entries that the task reuses."""
        self.changes = tuple(changes)
        self._reused: Tensor | None = None
        reuse = unexpanded(self.reuse)
        if not (self.reuses or changes):
            self._reused = self.values.new_zeros(())
        elif changes or reuse.all() or self.values.numel() < _LARGE:
            seen = self.values if reuse.all() else self.values * reuse
            self._reused = compose(seen, [change.unpack(seen) for change in changes])

    @property
    def reused(self) -> Tensor:
        """The frozen part of the weight, or a single 0 if there is none."""
        return self.values * self.reuse if self._reused is None else self._reused

    @reused.setter
    def reused(self, reused: Tensor) -> None:
        self._reused = reused

    def set_keep(self, mask: Tensor) -> None:
        """Let the task train and own the free entries where ``mask`` is true."""
        self.keep = (self._among(mask, free=True) | self.private).expand_as(self.owner)
        self.keeps_all, self.keeps_none = self.private, False
        self.gate = self.keep.view(torch.uint8)  # A view, without a copy.

    def make_private(self) -> None:
        """Train a whole copy of this tensor. It counts against the budget."""
        self.private = True
        self.set_reuse(self.reuse)
        self.set_keep(self.keep)

    def compose(self, reused: Tensor, gate: Tensor) -> Tensor:
        """The weight that the module computes with."""
        parameter = self.parameter.detach() if self.feedback else self.parameter
        if reused.dim() and self.keeps_none and gate is self.gate:
            weight = reused
        elif reused.dim():
            weight = torch.addcmul(reused, parameter, gate)
        elif self.keeps_all and gate is self.gate:
            weight = parameter
        else:
            weight = parameter * gate
        if self.feedback:
            weight = straight_through(weight, self.parameter)
        return with_direction(self.name, weight)
