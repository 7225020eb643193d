"""GRAPAPlus's allocation: prune while training, to a share of the free weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from avalanche_isolation._errors import check_count, raise_any
from avalanche_isolation.allocation.base import AllocationPolicy
from avalanche_isolation.allocation.private_layers import PrivateLayers, spread
from avalanche_isolation.subnets.active.gates import Gate, Step
from avalanche_isolation.subnets.active.layers import Layer
from avalanche_isolation.subnets.active.pruning import cubic, largest
from avalanche_isolation.subnets.active.trial import FEW_STEPS, Trial

# These constants were chosen on validation data, by the protocols plus-ablations and
# plus-long-ablations. The first two are parts of the time before the masks are fixed.
_PRUNES_FROM, _PRUNES_UNTIL = 0.125, 0.8
_INTERVAL = 8  # Steps between two choices of the mask.
# In a stream of unknown length, task i leaves room for 1.5 + i / 4 more.
_TO_COME, _MORE_WITH_EACH = 1.5, 0.25
_MOST_SHARES = 2  # No layer gives up more than so many times the task's share.
# A pruned layer learns less in a step than a whole one, which a short task cannot make
# up for. So its free weights move this many times as far.
_SHORT_GAIN = 2


class _PruningGate(Gate):
    stored_attributes: ClassVar = {"targets": "targets", "steps": "steps"}

    def __init__(self, policy: GradualPruning, trial: Trial):
        super().__init__()
        self.policy, self.room = policy, trial.room
        self.share = policy._share(trial.subnetwork)
        self.tiny = policy._tiny(trial, self.share * self.room)
        pruned = self.tiny.others(trial.layers).items()
        self.free = {name: int(layer.keep.count_nonzero()) for name, layer in pruned}
        self.targets = self._plan(self.share)
        self.steps = 0
        self.amplified = list(self.free) if trial.short else []

    def start(self, layers: Mapping[str, Layer]) -> None:
        self.tiny.start(layers)
        for name in self.free:
            layers[name].feedback = True
        for name in self.amplified:
            layers[name].parameter.div_(_SHORT_GAIN)
        if self.room < len(layers):
            self._prune(layers, 1)

    def forward(
        self, layer: Layer, reused: Tensor, keep: Tensor
    ) -> tuple[Tensor, Tensor]:
        return reused, keep * _SHORT_GAIN if layer.name in self.amplified else keep

    def _plan(self, share: float) -> dict[str, int]:
        """How many free weights each layer keeps in the end."""
        # The tiny layers must not take a task's whole allowance.
        total = max(share * self.room - self.tiny.size, self.tiny.size)
        return self.policy._spread(self.free, total, min(_MOST_SHARES * share, 1))

    def _prune(self, layers: Mapping[str, Layer], progress: float) -> None:
        for name, target in self.targets.items():
            if self.free[name]:
                layer = layers[name]
                count = round(cubic(self.free[name], target, progress))
                layer.set_keep(largest(layer.parameter.abs(), count, layer.free))

    def step(self, layers: Mapping[str, Layer], step: Step) -> None:
        if step.progress >= _PRUNES_FROM:
            if self.steps % _INTERVAL == 0:
                span = _PRUNES_UNTIL - _PRUNES_FROM
                self._prune(layers, (step.progress - _PRUNES_FROM) / span)
            self.steps += 1

    def settle(self, layers: Mapping[str, Layer]) -> None:
        self._prune(layers, 1)
        for name in self.amplified:
            layers[name].parameter.mul_(_SHORT_GAIN)
        for layer in layers.values():
            layer.feedback = False


class GradualPruning(AllocationPolicy, stored_name="GradualPruning"):
    """Prunes by magnitude during training, to a share of the free weights.

    A task shares the free weights equally with the tasks that are expected after it.
    Pruned weights go on getting their gradient and may return. Tiny layers stay whole,
    and small ones stay denser than large ones.

    :param expected_tasks: The length of the stream, if it is known. The last task may
        then take all that is left. Without it, room is always kept for more.
    """

    online = True
    retraining = 1 / 9
    needs_free_weights = False
    _tiny = PrivateLayers
    _spread = staticmethod(spread)

    def __init__(self, expected_tasks: int | None = None):
        if expected_tasks is not None:
            raise_any(check_count("expected_tasks", expected_tasks))
        self.expected_tasks = expected_tasks

    def retraining_for(self, steps: int) -> float:
        # A short task needs all its steps to choose the masks.
        return 0.0 if steps < FEW_STEPS else self.retraining

    def _share(self, index: int) -> float:
        """The share of the free weights that the task with this index gets."""
        to_come = _TO_COME + index * _MORE_WITH_EACH
        if self.expected_tasks is not None and index < self.expected_tasks:
            to_come = self.expected_tasks - index - 1
        return 1 / (1 + to_come)

    def gate(self, trial: Trial) -> Gate:
        return _PruningGate(self, trial)
