"""Three classifiers on a frozen network's features: class means, LDA and RanPAC."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from avalanche_isolation._errors import check_count, check_number, raise_any
from avalanche_isolation.training.baselines.frozen_features import (
    OnFrozenFeatures,
    Statistics,
)

_PENALTIES = (0.01, 0.1, 1.0, 10.0)  # RanPAC's, times the Gram matrix's mean diagonal.
_FOLDS = 5  # As in RanPAC's paper, one sample in so many chooses the penalty.
_JITTER = 1e-12  # Keeps a matrix solvable where all the features are 0.


class _Means(Statistics):
    def expanded(self, features: Tensor) -> Tensor:
        return F.normalize(features)

    def classifier(self) -> tuple[Tensor, Tensor]:
        return F.normalize(self.sums), torch.zeros_like(self.counts)


class NearestMean(OnFrozenFeatures, stored_name="NearestMean"):
    """Classifies a frozen network's features by the nearest class mean, in cosine.

    All experiences share one label space, so the network's head must have an output for
    every class of the stream. ``adapt=True`` first fine-tunes the network on the first
    experience. The same holds for :class:`StreamingLDA` and :class:`RanPAC`.
    """

    def _statistics(self, width: int, classes: int) -> Statistics:
        return _Means(width, classes)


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
        variances += self.shrinkage * variances.mean() + _JITTER
        weight = torch.linalg.solve(covariance, means.T).T
        return weight, -0.5 * (weight * means).sum(1)


class StreamingLDA(OnFrozenFeatures, stored_name="StreamingLDA"):
    """Linear discriminant analysis on frozen features (Hayes and Kanan, 2020).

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


class _RandomRidge(Statistics):
    projection: Tensor
    gram: Tensor
    penalty: Tensor

    def __init__(self, width: int, classes: int, expansion: int):
        super().__init__(size := expansion or width, classes)
        self.register_buffer("projection", torch.randn(width, expansion))
        self.register_buffer("gram", torch.zeros(size, size))
        self.register_buffer("penalty", torch.ones(()))

    def expanded(self, features: Tensor) -> Tensor:
        return (
            (features @ self.projection).relu() if self.projection.numel() else features
        )

    def _count(self, features: Tensor, y: Tensor) -> None:
        super().add(features, y)
        self.gram.addmm_(features.T, features)

    def _solved(self, penalty: Tensor | float) -> Tensor:
        gram = self.gram.clone()
        gram.diagonal().add_(penalty * self.gram.diagonal().mean() + _JITTER)
        return torch.cholesky_solve(self.sums.T, torch.linalg.cholesky(gram)).T

    def add(self, features: Tensor, y: Tensor) -> None:
        """Choose the penalty on a part of the newest experience, then count it all."""
        held = len(y) // _FOLDS
        self._count(features[held:], y[held:])
        if held:
            goals = F.one_hot(y[:held], len(self.counts)).float()
            errors = {
                penalty: float(
                    F.mse_loss(features[:held] @ self._solved(penalty).T, goals)
                )
                for penalty in _PENALTIES
            }
            self.penalty.fill_(min(errors, key=errors.__getitem__))
        self._count(features[:held], y[:held])

    def classifier(self) -> tuple[Tensor, Tensor]:
        return self._solved(self.penalty), torch.zeros_like(self.counts)


class RanPAC(OnFrozenFeatures, stored_name="RanPAC"):
    """Ridge regression on random features (McDonnell et al., NeurIPS 2023).

    They expand those of a frozen network. It is first fine-tuned on the first
    experience, unless ``adapt=False``. This trains whatever is trainable, where the
    paper trains adapters.

    :param expansion: The number of random ReLU features. The model stores a square
        matrix of that size. With 0, the regression is on the network's own features.
    """

    def __init__(self, *, expansion: int = 10_000, adapt: bool = True, **options: Any):
        raise_any(check_count("expansion", expansion, 0))
        self.expansion = expansion
        super().__init__(adapt=adapt, **options)

    def _statistics(self, width: int, classes: int) -> Statistics:
        return _RandomRidge(width, classes, self.expansion)
