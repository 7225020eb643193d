"""Our classifier and a logistic regression, on features that are known already."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn import functional as F

from avalanche_isolation.engine.growth import Growth
from avalanche_isolation.reuse import class_head
from benchmarks.growing.data import Embedded

#: A table, from its header on.
Rows = Iterator[list[str]]
_INVERSE_PENALTIES = (0.1, 1, 10, 100, 1000)


def learned(data: Embedded, steps: Iterable[Tensor] | None = None) -> Growth:
    """What ``learn`` keeps without a mask. Each step is stored and read again."""
    growth = Growth.empty(data.features)
    for rows in steps or [torch.arange(len(data.classes))]:
        growth = Growth.from_stored(growth.added(*data.rows(rows))[0].stored())
    return growth


def probabilities(growth: Growth, data: Embedded) -> Tensor:
    """What the head gives, as it stands in the network."""
    rows = class_head.fit_weights(growth.head) * class_head.best_scale(growth.losses)
    layer = class_head.in_layer(rows, growth.head.means.mean(0), growth.length, True)
    return F.linear(data.raw, *layer).softmax(1)


def accuracy(growth: Growth, data: Embedded) -> float:
    """In percent."""
    right = probabilities(growth, data).argmax(1) == data.classes
    return 100 * float(right.float().mean())


def regression(train: Embedded, valid: Embedded, test: Embedded) -> float:
    """The test accuracy of the logistic regression that validates best, in percent."""
    fits = (
        LogisticRegression(C=c, max_iter=300).fit(train.features.head, train.classes)
        for c in _INVERSE_PENALTIES
    )
    best = max(fits, key=lambda fit: fit.score(valid.features.head, valid.classes))
    return 100 * best.score(test.features.head, test.classes)
