"""RanPAC (McDonnell et al., NeurIPS 2023): ridge regression on random features."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from avalanche_isolation._errors import check_count, raise_any
from avalanche_isolation.training.baselines.frozen_features import (
    OnFrozenFeatures,
    Statistics,
)

_PENALTIES = (0.01, 0.1, 1.0, 10.0)  # Of the mean of the Gram matrix's diagonal.


class _RandomRidge(Statistics):
    projection: Tensor
    gram: Tensor
    penalty: Tensor

    def __init__(self, width: int, classes: int, expansion: int):
        super().__init__(expansion, classes)
        self.register_buffer("projection", torch.randn(width, expansion))
        self.register_buffer("gram", torch.zeros(expansion, expansion))
        self.register_buffer("penalty", torch.ones(()))

    def expanded(self, features: Tensor) -> Tensor:
        return (features @ self.projection).relu()

    def _count(self, features: Tensor, y: Tensor) -> None:
        super().add(features, y)
        self.gram.addmm_(features.T, features)

    def _solved(self, penalty: Tensor | float) -> Tensor:
        gram = self.gram.clone()
        gram.diagonal().add_(penalty * self.gram.diagonal().mean() + 1e-12)
        return torch.cholesky_solve(self.sums.T, torch.linalg.cholesky(gram)).T

    def add(self, features: Tensor, y: Tensor) -> None:
        """As in the paper, a fifth of the newest experience chooses the penalty."""
        held = len(y) // 5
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
        return self._solved(self.penalty), 0 * self.counts


class RanPAC(OnFrozenFeatures):
    """RanPAC: ridge regression on a random expansion of a frozen network's features.

    The network is first fine-tuned on the first experience, unless ``adapt=False``.
    This trains whatever is trainable, where the paper trains adapters.

    :param expansion: The number of random ReLU features. The model stores a square
        matrix of that size.
    """

    def __init__(self, *, expansion: int = 10_000, adapt: bool = True, **options: Any):
        raise_any(check_count("expansion", expansion))
        self.expansion = expansion
        super().__init__(adapt=adapt, **options)

    def _statistics(self, width: int, classes: int) -> Statistics:
        return _RandomRidge(width, classes, self.expansion)
