"""AdaptCL's pruning thresholds, as in its paper and as in its authors' code."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from avalanche_isolation._errors import check_number, refusal
from avalanche_isolation.allocation.base import AllocationPolicy, FromZero
from avalanche_isolation.subnets.active.gates import Gate, Step
from avalanche_isolation.subnets.active.layers import Layer
from avalanche_isolation.subnets.active.trial import Trial

# Both are the authors'. A layer with no more than this share left resets its threshold.
_LEAST_KEPT, _MOMENTUM = 0.01, 0.9


class ThresholdPolicy(AllocationPolicy):
    """A policy whose gate has thresholds, with the weight of their sparsity loss."""

    retraining = 0.0

    def __init__(self, alpha: float | Literal["auto"]):
        if alpha != "auto" and check_number("alpha", alpha, "[0, inf)"):
            remedy = 'give "auto" or a number of at least 0'
            raise refusal("alpha", f"{alpha!r} is out of range", remedy)
        self.alpha = alpha

    def alpha_for(self, trial: Trial, auto: float) -> float:
        """The user's number, or else ``auto`` over the samples of all epochs."""
        samples = trial.samples * trial.epochs
        return auto / samples if self.alpha == "auto" else self.alpha


class UnitStep(torch.autograd.Function):
    """1 where ``x >= 0``, else 0, with the derivative of the paper's equation 4."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return torch.ge(x, 0, out=torch.empty_like(x))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        size = ctx.saved_tensors[0].abs()
        slope = torch.rsub(size, 2, alpha=4).clamp_(min=0.4)
        return slope.mul_(size.le_(1)).mul_(gradient)


class RowThresholds(Gate):
    r"""Keeps a free weight while :math:`|W| \ge t`; adds :math:`\alpha \sum e^{-t}`.

    :ivar pruned: The names of the layers in which the thresholds act.
    :ivar starting: What prepares the layers. After the first domain, it zeroes them.
    """

    lr_factor = 1.0

    def __init__(self, trial: Trial, alpha: float = 0.0):
        super().__init__()
        self.alpha, self.pruned = alpha, list(trial.layers)
        self.starting = (FromZero() if trial.subnetwork else Gate()).start
        self.thresholds = {
            name: nn.Parameter(w.new_zeros(len(w), *[1] * (w.dim() - 1)))
            for name, w in ((n, layer.values) for n, layer in trial.layers.items())
        }
        self.registered = nn.ParameterList(self.thresholds.values())
        self.optimizer = trial.make_optimizer(self.thresholds.values())

    def start(self, layers: Mapping[str, Layer]) -> None:
        self.starting(layers)

    def margin(self, layer: Layer) -> Tensor:
        """How far each weight's magnitude is above its row's threshold."""
        return layer.parameter.abs() - self.thresholds[layer.name]

    def forward(
        self, layer: Layer, reused: Tensor, keep: Tensor
    ) -> tuple[Tensor, Tensor]:
        if layer.name not in self.pruned:
            return reused, keep
        mask = UnitStep.apply(self.margin(layer))
        return reused, mask if layer.keeps_all else mask * keep

    def penalty(self) -> Tensor | None:
        if not self.alpha:
            return None
        joined = torch.cat([t.flatten() for t in self.thresholds.values()])
        return self.alpha * joined.neg().exp().sum()

    def settle(self, layers: Mapping[str, Layer]) -> None:
        for layer in (layers[name] for name in self.pruned):
            layer.set_keep(layer.keep & (self.margin(layer) >= 0))


class LayerThresholds(FromZero):
    r"""The authors' code: free weights with :math:`|W| \le t` become 0, but train on.

    A layer has one threshold, which only the sparsity loss moves. It always uses SGD,
    since Adam would raise it at one pace whatever ``alpha`` is.
    """

    lr_factor = 1.0

    def __init__(self, trial: Trial, alpha: float):
        super().__init__()
        self.alpha, self.from_zero = alpha, trial.subnetwork > 0
        self.places = {name: place for place, name in enumerate(trial.layers)}
        device = next(iter(trial.layers.values())).values.device
        self.thresholds = nn.Parameter(torch.zeros(len(self.places), device=device))
        self.optimizer = trial.make_optimizer([self.thresholds])
        if not isinstance(self.optimizer, torch.optim.SGD):
            self.optimizer = torch.optim.SGD(
                [self.thresholds], trial.lr, momentum=_MOMENTUM, nesterov=True
            )
        # How many free weights a layer must keep, beside its frozen ones.
        self._least = {
            name: _LEAST_KEPT * layer.values.numel() - int((~layer.free).sum())
            for name, layer in trial.layers.items()
        }
        self._masks: dict[str, Tensor] = {}

    def start(self, layers: Mapping[str, Layer]) -> None:
        if self.from_zero:
            super().start(layers)
        for layer in layers.values():
            layer.feedback = True

    @torch.no_grad()
    def _mask(self, layer: Layer) -> Tensor:
        threshold = self.thresholds[self.places[layer.name]]
        sizes = layer.parameter.abs().mul_(layer.gate)
        if (least := self._least[layer.name]) >= 0:
            threshold.mul_((sizes > threshold).count_nonzero() > least)
        return sizes.gt_(threshold)

    def forward(
        self, layer: Layer, reused: Tensor, keep: Tensor
    ) -> tuple[Tensor, Tensor]:
        self._masks[layer.name] = self._mask(layer)
        return reused, self._masks[layer.name]

    def penalty(self) -> Tensor | None:
        return self.alpha * self.thresholds.neg().exp().sum() if self.alpha else None

    def step(self, layers: Mapping[str, Layer], step: Step) -> None:
        for name, mask in self._masks.items():
            layers[name].parameter.mul_(mask)
        super().step(layers, step)

    def settle(self, layers: Mapping[str, Layer]) -> None:
        for layer in layers.values():
            layer.set_keep(self._mask(layer) > 0)
            layer.feedback = False
