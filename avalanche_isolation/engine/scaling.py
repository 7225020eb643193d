"""Undoing a loss scaler's factor in the gates' gradients, whoever owns the scaler."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from avalanche_isolation.subnets.precision import all_finite

_UNSCALED = 1.01  # Without a scaler the factors add up to 1, but for rounding.


class LossScale:
    """Reads the factor from the gradient that arrives at the loss itself.

    :param sums: Whether each batch of a step has a weight of 1, and not its share.
    """

    def __init__(self, sums: bool):
        self._sums = sums
        self._arrived: list[Tensor] = []
        self._scaled: bool | None = None  # Not known until the first step.

    def watch(self, loss: Tensor) -> None:
        """Called with each batch's loss, before the backward pass."""
        if loss.requires_grad and self._scaled is not False:
            loss.register_hook(self._arrived.append)

    def unscale(self, gates: nn.Module) -> bool:
        """Divide the gradients by the factor. Drop them, and say so, on an overflow."""
        if not self._arrived:
            return True
        factors = torch.stack([each.float().mean() for each in self._arrived])
        scale = factors.mean() if self._sums else factors.sum()
        self._arrived.clear()
        if self._scaled is None:
            self._scaled = not float(scale) < _UNSCALED
        if not self._scaled:
            return True
        gradients = [
            p.grad.div_(scale) for p in gates.parameters() if p.grad is not None
        ]
        if not (finite := all_finite([scale, *gradients])):
            gates.zero_grad()
        return finite
