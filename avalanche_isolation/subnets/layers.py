"""One shared tensor as the task in training sees it, and gates that learn over it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from avalanche_isolation.subnets.ledger import FREE

if TYPE_CHECKING:
    from avalanche_isolation.subnets.trial import Trial


def scale_of(factors: tuple[Tensor, Tensor], like: Tensor) -> Tensor:
    r"""The low-rank gate :math:`\sigma(UV)` in the shape of ``like``.

    Autocast is off, or a copy built under it would differ from one built outside.
    """
    with torch.autocast(like.device.type, enabled=False):
        return torch.sigmoid(factors[0] @ factors[1]).view(like.shape)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, latent: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient


def straight_through(value: Tensor, latent: Tensor) -> Tensor:
    """``value``, with its gradient also going to ``latent`` unchanged."""
    return _StraightThrough.apply(value, latent)


def with_direction(name: str, weight: Tensor) -> Tensor:
    """Keep weight norm from dividing by zero in a row that is all pruned."""
    if name.endswith(("_v", ".original1")):
        return weight + (weight == 0).to(weight.dtype) * 1e-6
    return weight


class Layer:
    """A shared tensor in training: its weight is ``reused + parameter * gate``.

    :ivar name: The parameter's name in the user's module.
    :ivar parameter: The scratch parameter that the optimizer trains.
    :ivar values: The ledger's values. Never write them.
    :ivar owner: The subnetwork that owns each entry, or -1 where it is free.
    :ivar reuse: The frozen entries that the task sees, as a Boolean tensor.
    :ivar keep: The entries that the task trains, as a Boolean tensor.
    :ivar private: Whether the task trains a whole copy outside the ledger.
    :ivar feedback: Whether pruned entries of ``parameter`` get the weight's gradient
        too, so that they can earn their return.
    """

    def __init__(self, name: str, parameter: Tensor, values: Tensor, owner: Tensor):
        self.name = name
        self.parameter = parameter
        self.values = values
        self.owner = owner
        self.private = self.feedback = False
        self.factors: tuple[Tensor, Tensor] | None = None
        self.set_reuse(torch.zeros_like(owner, dtype=torch.bool))
        self.set_keep(self.free)

    @property
    def free(self) -> Tensor:
        """The entries that no finished subnetwork owns."""
        return self.owner == FREE

    def set_reuse(
        self, mask: Tensor, factors: tuple[Tensor, Tensor] | None = None
    ) -> None:
        r"""Show the task the frozen entries under ``mask``.

        :param factors: Matrices U (rows by r) and V (r by the rest) that scale those
            entries by :math:`\sigma(UV)`. They are stored with the task.
        """
        self.reuse = ~self.free & mask & (not self.private)
        self.reuses = bool(self.reuse.any())
        self.factors = factors if self.reuses else None
        self.reused = self.values.new_zeros(())
        if self.reuses:
            self.reused = self.values * self.reuse
        if self.factors is not None:
            self.reused = self.reused * scale_of(self.factors, self.values)

    def set_keep(self, mask: Tensor) -> None:
        """Let the task train, and in the end own, the free entries under ``mask``."""
        self.keep = (self.free & mask) | self.private
        self.keeps_all = bool(self.keep.all())
        self.gate = self.keep.view(torch.uint8)  # Numbers, in no memory of their own.

    def make_private(self) -> None:
        """Train a whole copy of this tensor. It counts against the budget."""
        self.private = True
        self.set_reuse(self.reuse)
        self.set_keep(self.keep)

    def compose(self, reused: Tensor, gate: Tensor) -> Tensor:
        """The weight that the module computes with."""
        parameter = self.parameter.detach() if self.feedback else self.parameter
        if self.reuses:
            weight = torch.addcmul(reused, parameter, gate)
        elif self.keeps_all and gate is self.gate:
            weight = parameter
        else:
            weight = parameter * gate
        if self.feedback:
            weight = straight_through(weight, self.parameter)
        return with_direction(self.name, weight)


@dataclass(frozen=True)
class Step:
    """One training step, as a gate sees it.

    :param progress: The share of the time before pruning that has passed.
    :param lr: The present learning rate of the user's first parameter group.
    :param error: Gives the batch's share of wrong answers.
    """

    progress: float
    lr: float
    error: Callable[[], Tensor]


class Gate(nn.Module):
    """The part of a policy that acts while the task trains, until it is pruned.

    Every method has a default that does nothing. A gate with parameters sets
    ``optimizer``; the user's optimizer never holds them.

    :ivar lr_factor: If set, ``optimizer`` gets this multiple of the user's learning
        rate at every step.
    """

    optimizer: torch.optim.Optimizer | None = None
    lr_factor: float | None = None

    def start(self, layers: Mapping[str, Layer]) -> None:
        """Prepare the task's layers before its first step."""

    def forward(
        self, layer: Layer, reused: Tensor, keep: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Change the two terms of ``reused + parameter * keep``, by multiplying."""
        return reused, keep

    def penalty(self) -> Tensor | None:
        """A term to add to the loss."""
        return None

    def step(self, layers: Mapping[str, Layer], step: Step) -> None:
        """Act on a batch's gradients, just before the user's optimizer does."""
        if self.optimizer is not None:
            if self.lr_factor is not None:
                self.optimizer.param_groups[0]["lr"] = self.lr_factor * step.lr
            self.optimizer.step()
            self.optimizer.zero_grad()

    def end_epoch(self, layers: Mapping[str, Layer], trial: Trial) -> None:
        """Follow one epoch."""

    def settle(self, layers: Mapping[str, Layer]) -> None:
        """Write the outcome with ``set_reuse`` and ``set_keep``; the gate then goes."""
