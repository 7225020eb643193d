"""Scores over the samples that a stream has shown. It needs no PyTorch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass
class Timeline:
    """What was measured along a stream. A position is a number of samples seen.

    :param samples: The position of each evaluation.
    :param accuracies: For each of those, every experience's score in percent, or
        ``None`` if it was not measured.
    :param boundaries: Where the stream went on to another experience.
    :param detected: Where the strategy confirmed a change.
    """

    samples: list[int] = field(default_factory=list)
    accuracies: list[list[float | None]] = field(default_factory=list)
    boundaries: list[int] = field(default_factory=list)
    detected: list[int] = field(default_factory=list)

    def delays(self, early: int = 0) -> list[int | None]:
        """How long after each boundary a change was found; ``None`` if it was missed.

        :param early: A change may show so many samples before its boundary.
        """
        edges: Sequence[float] = [*(b - early for b in self.boundaries), math.inf]
        return [
            next((at - true for at in self.detected if start <= at < end), None)
            for true, start, end in zip(self.boundaries, edges, edges[1:], strict=False)
        ]
