"""The score of an evaluation, for the metrics and for studies alike."""

from __future__ import annotations

from torch import Tensor


class Tally:
    """Adds up batches on their own device, and waits for it only when it is read."""

    def __init__(self) -> None:
        self.samples = 0
        self._right: Tensor | int = 0
        self._broken: Tensor | int = 0

    def add(self, outputs: Tensor, targets: Tensor) -> None:
        """Count one batch."""
        best, answers = outputs.max(1)
        self._right = self._right + (answers == targets).sum()
        self._broken = self._broken + (~best.isfinite()).sum()
        self.samples += len(targets)

    @property
    def finite(self) -> bool:
        """Whether every answer is a number. Minus infinity may mask other classes."""
        return not self._broken

    @property
    def score(self) -> float:
        """The share of right answers."""
        return int(self._right) / self.samples
