"""Streaming linear discriminant analysis (Hayes and Kanan, 2020)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from avalanche_isolation._errors import check_number, raise_any
from avalanche_isolation.training.baselines.frozen_features import (
    OnFrozenFeatures,
    Statistics,
)


class _Gaussians(Statistics):
    products: Tensor

    def __init__(self, width: int, classes: int, shrinkage: float):
        super().__init__(width, classes)
        self.shrinkage = shrinkage
        self.register_buffer("products", torch.zeros(width, width))

    def add(self, features: Tensor, y: Tensor) -> None:
        super().add(features, y)
        self.products += features.T @ features

    def classifier(self) -> tuple[Tensor, Tensor]:
        means = self.sums / self.counts.clamp(min=1)[:, None]
        scatter = self.products - self.sums.T @ means
        covariance = scatter / self.counts.sum().clamp(min=1)
        variances = covariance.diagonal()
        variances += self.shrinkage * variances.mean() + 1e-12
        weight = torch.linalg.solve(covariance, means.T).T
        return weight, -0.5 * (weight * means).sum(1)


class StreamingLDA(OnFrozenFeatures):
    """Linear discriminant analysis on a frozen network's features.

    It keeps a mean for each class and one covariance, and updates them with each
    experience.

    :param shrinkage: The share of the mean variance that is added to each variance.
    """

    def __init__(self, *, shrinkage: float = 0.1, **options: Any):
        raise_any(check_number("shrinkage", shrinkage, "(0, inf)"))
        self.shrinkage = shrinkage
        super().__init__(**options)

    def _statistics(self, width: int, classes: int) -> Statistics:
        return _Gaussians(width, classes, self.shrinkage)
