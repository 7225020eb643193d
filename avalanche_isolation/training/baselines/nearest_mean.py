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
    """Answers with the class whose mean features have the highest cosine."""

    def _statistics(self, width: int, classes: int) -> Statistics:
        return _Means(width, classes)
