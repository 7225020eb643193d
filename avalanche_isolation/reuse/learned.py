"""GRAPAPlus's reuse: one learned bit for each frozen weight."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn

from avalanche_isolation.reuse.base import ReuseAll
from avalanche_isolation.subnets.active.gates import Gate, Step
from avalanche_isolation.subnets.active.layers import Layer, straight_through
from avalanche_isolation.subnets.active.trial import Trial

# Scores start within 1 of the boundary. Their peak learning rate is this over the root
# of the number of steps, so that noise moves them equally far in a run of any length.
_SPEED = 1.7
_SHORT_LR = 0.2  # A short task has no time to recover from more flips than this gives.
# Many bits that flip at once, before the head has learned anything, kill hidden units.
_WARM_UP = 0.2  # So the learning rate rises over this part of the run.
_NEVER = -1e30  # A score that cannot turn positive.


class _BitGate(Gate):
    stored_attributes: ClassVar = {"peak": "peak_lr"}

    def __init__(self, starts: Mapping[str, Tensor], peak_lr: float):
        super().__init__()
        self.scores = {name: nn.Parameter(start) for name, start in starts.items()}
        self.registered = nn.ParameterList(self.scores.values())
        self.peak_lr = peak_lr
        # A score's gradient carries its weight as a factor, so it can be tiny.
        self.optimizer = torch.optim.Adam(self.registered, eps=1e-12, fused=True)

    def start(self, layers: Mapping[str, Layer]) -> None:
        # The scores hide what is not reused, which saves a dense copy of the rest.
        for name, scores in self.scores.items():
            scores.masked_fill_(~layers[name].reuse, _NEVER)
            layers[name].reused = layers[name].values

    def forward(
        self, layer: Layer, reused: Tensor, keep: Tensor
    ) -> tuple[Tensor, Tensor]:
        if layer.name not in self.scores:
            return reused, keep
        scores = self.scores[layer.name]
        bits = torch.gt(scores.detach(), 0, out=torch.empty_like(reused))
        return reused * straight_through(bits, scores), keep

    def step(self, layers: Mapping[str, Layer], step: Step) -> None:
        assert self.optimizer is not None
        schedule = min(step.progress / _WARM_UP, 1) * (1 - step.progress)
        self.optimizer.param_groups[0]["lr"] = self.peak_lr * schedule
        super().step(layers, step)

    def settle(self, layers: Mapping[str, Layer]) -> None:
        for name, scores in self.scores.items():
            layers[name].set_reuse(layers[name].reuse & (scores > 0))


class LearnedReuse(ReuseAll, stored_name="LearnedReuse"):
    """Learns for each frozen weight whether the task sees it.

    A weight is visible while its score is positive. The gradient passes straight
    through to the scores, which have an Adam of their own.

    :param warm_start: Start with the weights that the previous task sees. ``False``
        starts with a random half, which is more accurate on long streams. A task that
        is short or online has to answer after a few batches, so it always starts warm.
    """

    def __init__(self, *, warm_start: bool = True):
        self.warm_start = warm_start

    def _first_visible(self, trial: Trial) -> Mapping[str, Tensor]:
        if self.warm_start or trial.streaming or trial.short:
            return {name: w != 0 for name, w in trial.previous_weights().items()}
        return {n: torch.rand_like(a.values) < 0.5 for n, a in trial.layers.items()}

    def gate(self, trial: Trial) -> Gate | None:
        names = [name for name, layer in trial.layers.items() if layer.reuses]
        if not names:
            return None
        visible = self._first_visible(trial)
        starts = {
            name: torch.rand_like(visible[name], dtype=torch.float32)
            * (2 * visible[name] - 1)
            for name in names
        }
        usual = _SPEED / math.sqrt(trial.steps * trial.epochs)
        return _BitGate(starts, _SHORT_LR if trial.short else usual)
