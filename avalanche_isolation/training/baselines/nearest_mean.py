"""The nearest class mean, on a frozen network's features."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional as F

from avalanche_isolation.training.baselines.frozen_features import (
    OnFrozenFeatures,
    Statistics,
)


class _Means(Statistics):
    def expanded(self, features: Tensor) -> Tensor:
        return F.normalize(features)

    def classifier(self) -> tuple[Tensor, Tensor]:
        return F.normalize(self.sums), 0 * self.counts


class NearestMean(OnFrozenFeatures):
    """Classifies a frozen network's features by the nearest class mean, in cosine.

    All experiences share one label space, so the network's head must have an output for
    every class of the stream. ``adapt=True`` first fine-tunes the network on the first
    experience. The same holds for :class:`StreamingLDA` and :class:`RanPAC`.
    """

    def _statistics(self, width: int, classes: int) -> Statistics:
        return _Means(width, classes)
