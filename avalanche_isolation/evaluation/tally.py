"""The score of an evaluation, for the metrics and for studies alike."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from avalanche_isolation.subnets.objectives import Classification, Objective


def objective_of(strategy: Any) -> Objective:
    """What a strategy trains for. Avalanche's own train classifiers."""
    found = (getattr(part, "objective", None) for part in (strategy, strategy.model))
    return next((o for o in found if isinstance(o, Objective)), Classification())


class Tally:
    """Adds up batches on their own device, and waits for it only when it is read."""

    def __init__(self, objective: Objective) -> None:
        self.samples = 0
        # Right answers are counted as integers, so that an accuracy is exact.
        self._meter = None if type(objective) is Classification else objective.meter()
        self._right: Tensor | int = 0
        self._broken: Tensor | int = 0

    def add(self, outputs: Tensor, targets: Tensor) -> None:
        """Count one batch."""
        if self._meter is None:
            best, answers = outputs.max(1)
            right = answers == Classification().classes(targets)
            self._right, usable = self._right + right.sum(), best.isfinite()
        else:  # A mixed batch may be padded with NaN.
            self._meter.update(outputs, targets)
            usable = outputs.reshape(len(outputs), -1).isfinite().any(1)
        self._broken = self._broken + (~usable).sum()
        self.samples += len(targets)

    @property
    def finite(self) -> bool:
        """Whether every answer is a number. Minus infinity may mask other classes."""
        return not self._broken

    @property
    def score(self) -> float:
        """The objective's score: for classes, the share of right answers."""
        if self._meter is None:
            return int(self._right) / self.samples
        return self._meter.compute()
