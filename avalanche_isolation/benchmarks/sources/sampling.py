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


def split_off_groups(
    rows: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    share: float,
    random: RandomState,
) -> tuple[np.ndarray, np.ndarray]:
    """As :func:`split_off`, but the rows of a group stay on one side.

    If no class has two groups, that would hold out nothing, and groups are ignored.

    :param groups: The group of every row of the source.
    """
    first = np.zeros(len(rows), bool)
    first[np.unique(groups[rows], return_index=True)[1]] = True
    kept, held = split_off(rows[first], labels, share, random)
    if not len(held):
        return split_off(rows, labels, share, random)
    others = rows[~first]
    follow = np.isin(groups[others], groups[held])
    return np.append(kept, others[~follow]), np.append(held, others[follow])


def _first(labels: np.ndarray, classes: np.ndarray, quotas: np.ndarray) -> np.ndarray:
    chosen = np.zeros(len(labels), bool)
    for label, quota in zip(classes, quotas, strict=True):
        chosen[np.flatnonzero(labels == label)[:quota]] = True
    return chosen
