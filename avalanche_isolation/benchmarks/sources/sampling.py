"""Seeded choices of rows that keep the proportions of the classes.

``RandomState`` is used because NumPy promises never to change its output.
"""

from __future__ import annotations

import numpy as np
from numpy.random import RandomState


def limit(
    rows: np.ndarray, labels: np.ndarray, count: int | None, random: RandomState
) -> np.ndarray:
    """Shuffle ``rows`` and keep at most ``count``, and at least one of each class.

    :param labels: The class of every row of the source, not only of ``rows``.
    """
    rows = random.permutation(rows)
    if count is None or count >= len(rows):
        return rows
    classes, sizes = np.unique(labels[rows], return_counts=True)
    exact = sizes * count / len(rows)
    quotas = np.maximum(exact.astype(int), 1)
    while quotas.sum() < count:
        quotas[np.argmax(exact - quotas)] += 1
    while quotas.sum() > count:
        quotas[np.argmin(np.where(quotas > 1, exact - quotas, np.inf))] -= 1
    return rows[_first(labels[rows], classes, quotas)]


def split_off(
    rows: np.ndarray, labels: np.ndarray, share: float, random: RandomState
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that stay and the ``share`` of each class that is held out.

    A class with two rows or more has some on each side; a lone row stays.
    """
    rows = random.permutation(rows)
    classes, sizes = np.unique(labels[rows], return_counts=True)
    quotas = np.minimum(np.maximum(np.rint(sizes * share), 1), sizes - 1).astype(int)
    held = _first(labels[rows], classes, quotas)
    return rows[~held], rows[held]


def _first(labels: np.ndarray, classes: np.ndarray, quotas: np.ndarray) -> np.ndarray:
    chosen = np.zeros(len(labels), bool)
    for label, quota in zip(classes, quotas, strict=True):
        chosen[np.flatnonzero(labels == label)[:quota]] = True
    return chosen
