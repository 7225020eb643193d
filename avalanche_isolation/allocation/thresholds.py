"""AdaptCL's allocation: a trainable pruning threshold for each output row."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from avalanche_isolation._errors import Problem, check_number, raise_any
from avalanche_isolation.allocation.base import AllocationPolicy, FromZero
from avalanche_isolation.subnets.active.gates import Gate
from avalanche_isolation.subnets.active.layers import Layer
from avalanche_isolation.subnets.active.trial import Trial


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return torch.ge(x, 0, out=torch.empty_like(x))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        size = ctx.saved_tensors[0].abs()
        slope = torch.rsub(size, 2, alpha=4).clamp_(min=0.4)
        return slope.mul_(size.le_(1)).mul_(gradient)


def step(x: Tensor) -> Tensor:
    """1 where ``x >= 0``, else 0, with AdaptCL's surrogate derivative.

    That is ``2 - 4|x|`` up to ``|x| = 0.4``, then 0.4 up to ``|x| = 1``, and 0 beyond.
    """
    return _Step.apply(x)


def check_alpha(alpha: object) -> list[Problem]:
    """Check the weight of the sparsity loss."""
    if alpha == "auto" or not check_number("alpha", alpha, "[0, inf)"):
        return []
    remedy = 'give "auto" or a number of at least 0'
    return [Problem("alpha", f"{alpha!r} is out of range", remedy)]


class ThresholdGate(Gate):
    r"""Keeps a free weight while :math:`|W| \ge t`; adds :math:`\alpha \sum e^{-t}`."""

    lr_factor = 1.0

    def __init__(self, trial: Trial, alpha: float):
        super().__init__()
        self.alpha = alpha
        self.thresholds = {
            name: nn.Parameter(w.new_zeros(len(w), *[1] * (w.dim() - 1)))
            for name, w in ((n, layer.values) for n, layer in trial.layers.items())
        }
        self.registered = nn.ParameterList(self.thresholds.values())
        self.optimizer = trial.make_optimizer(self.thresholds.values())

    def mask(self, layer: Layer) -> Tensor:
        """The layer's mask as numbers."""
        return step(layer.parameter.abs() - self.thresholds[layer.name])

    def forward(
        self, layer: Layer, reused: Tensor, keep: Tensor
    ) -> tuple[Tensor, Tensor]:
        mask = self.mask(layer)
        return reused, mask if layer.keeps_all else mask * keep

    def penalty(self) -> Tensor | None:
        if not self.alpha:
            return None
        joined = torch.cat([t.flatten() for t in self.thresholds.values()])
        return self.alpha * joined.neg().exp().sum()

    def settle(self, layers: Mapping[str, Layer]) -> None:
        for layer in layers.values():
            layer.set_keep(layer.keep & (self.mask(layer) > 0))


class _Later(ThresholdGate, FromZero):
    """The gate of every dataset after the first."""


class Thresholds(AllocationPolicy, stored_name="Thresholds"):
    """Learns a threshold for each output row while the task trains, as AdaptCL does.

    Thresholds start at 0 for each experience and use the user's optimizer class and
    learning rate, without weight decay. After the first experience, the free weights
    start at 0.

    The method is made for SGD. Adam and its kin move a threshold as fast as the weights
    that it should let grow, so under them it gets a tenth of the learning rate.

    :param alpha: The weight of the sparsity loss. ``"auto"`` is 10 divided by the
        experience's samples times its epochs under SGD, and six times that otherwise.
    """

    retraining = 0.0

    def __init__(self, alpha: float | Literal["auto"] = "auto"):
        raise_any(check_alpha(alpha))
        self.alpha = alpha

    def gate(self, trial: Trial) -> Gate:
        gate = (_Later if trial.subnetwork else ThresholdGate)(trial, 0.0)
        adaptive = not isinstance(gate.optimizer, torch.optim.SGD)
        auto = (60 if adaptive else 10) / (trial.samples * trial.epochs)
        gate.alpha = auto if self.alpha == "auto" else self.alpha
        gate.lr_factor = 0.1 if adaptive else 1.0
        return gate
