"""AdaptCL's allocation: a trainable pruning threshold for each output row."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from avalanche_isolation._errors import check_number, refusal
from avalanche_isolation.allocation.base import AllocationPolicy, FromZero
from avalanche_isolation.subnets.active.gates import Gate
from avalanche_isolation.subnets.active.layers import Layer
from avalanche_isolation.subnets.active.trial import Trial

#: ``alpha="auto"`` is this, divided by the experience's samples times its epochs.
AUTO_ALPHA = 10
# Adam and its kin move a threshold as fast as the weights that it should let grow. So
# under them thresholds learn more slowly, and ``"auto"`` pushes harder.
_ADAPTIVE_LR_FACTOR, _ADAPTIVE_AUTO_ALPHA = 0.1, 60


class _UnitStep(torch.autograd.Function):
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
    return _UnitStep.apply(x)


class ThresholdGate(FromZero):
    r"""Keeps a free weight while :math:`|W| \ge t`; adds :math:`\alpha \sum e^{-t}`."""

    lr_factor = 1.0

    def __init__(self, trial: Trial, alpha: float = 0.0):
        super().__init__()
        self.alpha, self.first = alpha, not trial.subnetwork
        self.thresholds = {
            name: nn.Parameter(w.new_zeros(len(w), *[1] * (w.dim() - 1)))
            for name, w in ((n, layer.values) for n, layer in trial.layers.items())
        }
        self.registered = nn.ParameterList(self.thresholds.values())
        self.optimizer = trial.make_optimizer(self.thresholds.values())

    def start(self, layers: Mapping[str, Layer]) -> None:
        if not self.first:
            super().start(layers)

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
        if alpha != "auto" and check_number("alpha", alpha, "[0, inf)"):
            remedy = 'give "auto" or a number of at least 0'
            raise refusal("alpha", f"{alpha!r} is out of range", remedy)
        self.alpha = alpha

    def _alpha(self, trial: Trial, auto: float) -> float:
        samples = trial.samples * trial.epochs
        return auto / samples if self.alpha == "auto" else self.alpha

    def gate(self, trial: Trial) -> Gate:
        gate = ThresholdGate(trial)
        adaptive = not isinstance(gate.optimizer, torch.optim.SGD)
        gate.alpha = self._alpha(
            trial, _ADAPTIVE_AUTO_ALPHA if adaptive else AUTO_ALPHA
        )
        gate.lr_factor = _ADAPTIVE_LR_FACTOR if adaptive else 1.0
        return gate
