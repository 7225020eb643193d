"""The allocation of AdaptCL's released code: a rising threshold for each layer."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from avalanche_isolation.allocation.thresholds import AUTO_ALPHA, Thresholds
from avalanche_isolation.subnets.active.gates import Gate, Step
from avalanche_isolation.subnets.active.layers import Layer
from avalanche_isolation.subnets.active.trial import Trial

_LEAST_KEPT = 0.01  # A layer with no more than this share left resets its threshold.
_MOMENTUM = 0.9  # Of the thresholds' SGD, where the user has another optimizer.


class _RisingGate(Gate):
    r"""Overwrites free weights with :math:`|W| \le t` by 0, but lets them train on."""

    lr_factor = 1.0

    def __init__(self, trial: Trial, alpha: float):
        super().__init__()
        self.alpha, self.first = alpha, not trial.subnetwork
        self.places = {name: place for place, name in enumerate(trial.layers)}
        like = next((layer.values for layer in trial.layers.values()), torch.empty(0))
        self.thresholds = nn.Parameter(
            torch.zeros(len(self.places), device=like.device)
        )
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
        for layer in layers.values():
            layer.feedback = True
            if not self.first:
                layer.parameter.zero_()

    @torch.no_grad()
    def mask(self, layer: Layer) -> Tensor:
        """1 for the free weights above the layer's threshold, and 0 elsewhere."""
        threshold = self.thresholds[self.places[layer.name]]
        sizes = layer.parameter.abs()
        if not layer.keeps_all:
            sizes.mul_(layer.gate)
        if (least := self._least[layer.name]) >= 0:
            threshold.mul_((sizes > threshold).count_nonzero() > least)
        return sizes.gt_(threshold)

    def forward(
        self, layer: Layer, reused: Tensor, keep: Tensor
    ) -> tuple[Tensor, Tensor]:
        self._masks[layer.name] = self.mask(layer)
        return reused, self._masks[layer.name]

    def penalty(self) -> Tensor | None:
        return self.alpha * self.thresholds.neg().exp().sum() if self.alpha else None

    def step(self, layers: Mapping[str, Layer], step: Step) -> None:
        for name, mask in self._masks.items():
            layers[name].parameter.mul_(mask)
        super().step(layers, step)

    def settle(self, layers: Mapping[str, Layer]) -> None:
        for layer in layers.values():
            layer.set_keep(self.mask(layer) > 0)
            layer.feedback = False


class RisingThresholds(Thresholds, stored_name="RisingThresholds"):
    """Prunes as the code of AdaptCL's authors does, which differs from their paper.

    Each layer has one threshold. Only the sparsity loss moves it, so it rises at a
    fixed pace. It returns to 0 for each experience, and whenever the layer has 1% of
    its weights left or less. At every step, a free weight at or below the threshold is
    set to 0. It still gets its gradient, and returns if one step carries it past the
    threshold.

    We depart three times. The authors' code also zeroes frozen weights that a later
    threshold passes, and carries momentum into the next experience; both would change
    frozen weights. And thresholds always use SGD, since Adam would raise them at one
    pace whatever ``alpha`` is.

    :param alpha: The weight of the sparsity loss. ``"auto"`` is 10 divided by the
        experience's samples times its epochs.
    """

    def gate(self, trial: Trial) -> Gate:
        return _RisingGate(trial, self._alpha(trial, AUTO_ALPHA))
