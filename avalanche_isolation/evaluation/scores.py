"""ACC, BWT and FWT as GEM defines them (Lopez-Paz and Ranzato, 2017).

``matrix[i][j]`` is the accuracy on experience ``j`` after training on ``i``, or
``None`` where it was not measured. Every experience counts alike, whatever its
size. A score that needs a missing entry is ``None``.
"""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean

Row = Sequence["float | None"]
Matrix = Sequence[Row]


def average_accuracy(matrix: Matrix) -> float | None:
    """ACC: the mean of the last row, over the experiences trained so far."""
    count = len(matrix)
    return _mean_gain([(_at(matrix[-1], j), 0.0) for j in range(count)])


def backward_transfer(matrix: Matrix) -> float | None:
    """BWT: the mean change of each earlier experience since it was trained."""
    earlier = range(len(matrix) - 1)
    return _mean_gain([(_at(matrix[-1], j), _at(matrix[j], j)) for j in earlier])


def forward_transfer(matrix: Matrix, untrained: Row) -> float | None:
    """FWT: the mean gain on each experience just before it is trained.

    :param untrained: The accuracies of the model before any training.
    """
    later = range(1, len(matrix))
    return _mean_gain([(_at(matrix[j - 1], j), _at(untrained, j)) for j in later])


def _at(row: Row, column: int) -> float | None:
    return row[column] if column < len(row) else None


def _mean_gain(pairs: list[tuple[float | None, float | None]]) -> float | None:
    gains = [a - b for a, b in pairs if a is not None and b is not None]
    return fmean(gains) if gains and len(gains) == len(pairs) else None
