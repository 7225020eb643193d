"""A density over fixed features for each experience; the likeliest takes a sample.

A density is a Student-t with a low-rank covariance (probabilistic PCA), or one for
each class in an experience of two classes. It holds means, axes and variances, and
no sample.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_isolation.routing.base import Network, Router
from avalanche_isolation.routing.features.inputs import SummaryFeatures
from avalanche_isolation.routing.features.kinds import InputKind
from avalanche_isolation.subnets.batches import Inputs

_DEGREES = 10.0  # Of freedom of the Student-t, whose tails forgive an odd sample.
_SAMPLES_A_COMPONENT = 500  # Two classes get a density each if both have so many.
# Every variance is raised by a share of the mean one. Few samples say little about the
# smallest, so the share grows with the square of the features to a sample, up to four.
_LEAST_FLOOR, _FLOOR, _MOST_FEATURES_A_SAMPLE = 2e-4, 0.02, 4.0
# For each feature block: the numbers that its axes may take, in half precision,
# and its weight in the score. Together they keep a route under 100 kB.
_AXIS_NUMBERS = (32_768, 12_288)
_BLOCK_WEIGHTS = (1.0, 3.0)
_FEW_AXIS_NUMBERS = (1_024, 2_048)  # On validation data these tell datasets apart too.

#: For each feature block, ``mean`` (C, D), ``axes`` (C, D, R), ``variances`` (C, R) and
#: ``rest`` (C), for C components.
_Fit = Sequence[dict[str, Tensor]]


def _fit_component(features: Tensor, numbers: int) -> dict[str, Tensor]:
    features = features.cpu().double()
    count, dimensions = features.shape
    rank = min(dimensions, numbers // dimensions)
    centred = features - features.mean(0)
    covariance = centred.T @ centred / count
    # Many eigenvalues at exactly 0, as sparse features give, can stop the solver.
    shift = float(covariance.diagonal().mean()) or 1.0
    covariance.diagonal().add_(shift)
    variances, axes = torch.linalg.eigh(covariance)
    variances, axes = (variances.flip(0) - shift).clamp(min=0), axes.flip(1)
    scarcity = min(dimensions / count, _MOST_FEATURES_A_SAMPLE)
    floor = (_LEAST_FLOOR + _FLOOR * scarcity**2) * float(variances.mean()) or 1e-6
    rest = variances[rank:].sum() / max(dimensions - rank, 1)
    return {
        "mean": features.mean(0).float(),
        "axes": axes[:, :rank].half(),
        "variances": (variances[:rank] + floor).float(),
        "rest": (rest + floor).float(),
    }


def fit_densities(
    features: Sequence[Tensor], classes: Tensor | None, small: bool = False
) -> _Fit:
    """Fit one experience. A ``small`` fit keeps few axes."""
    groups: list[Any] = [slice(None)]
    if classes is not None:
        values, counts = classes.unique(return_counts=True)
        if len(values) == 2 and int(counts.min()) >= _SAMPLES_A_COMPONENT:
            groups = [classes == value for value in values]
    fitted, sizes = [], _FEW_AXIS_NUMBERS if small else _AXIS_NUMBERS
    for block, numbers in zip(features, sizes, strict=False):
        parts = [_fit_component(block[g], numbers // len(groups)) for g in groups]
        fitted.append({k: torch.stack([p[k] for p in parts]) for k in parts[0]})
    return fitted


class _Density(nn.Module):
    """Log densities of one feature block, N by C."""

    mean: Tensor
    axes: Tensor
    variances: Tensor
    rest: Tensor
    constant: Tensor

    def __init__(self, block: dict[str, Tensor]):
        super().__init__()
        _, self.dimensions, rank = block["axes"].shape
        # Rounding to half precision bent the axes, which small variances would feel.
        axes = torch.linalg.qr(block["axes"].float()).Q
        volume = block["variances"].log().sum(1)
        volume = volume + (self.dimensions - rank) * block["rest"].log()
        self.register_buffer("mean", block["mean"][:, None])
        self.register_buffer("axes", axes)
        self.register_buffer("variances", block["variances"][:, None])
        self.register_buffer("rest", block["rest"][:, None])
        self.register_buffer("constant", -0.5 * volume[:, None])

    def forward(self, features: Tensor) -> Tensor:
        centred = features - self.mean
        along = (centred @ self.axes).square()
        outside = (centred.square().sum(2) - along.sum(2)).clamp(min=0)
        distance = (along / self.variances).sum(2) + outside / self.rest
        power = (_DEGREES + self.dimensions) / 2
        return (self.constant - power * (distance / _DEGREES).log1p()).t()


class _Densities(nn.Module):
    """Log densities of feature blocks, up to a constant that the routes share."""

    def __init__(self, fits: Sequence[_Fit]):
        super().__init__()
        self.densities = nn.ModuleList(
            nn.ModuleList(_Density(block) for block in fit) for fit in fits
        )
        self.components = [len(fit[0]["mean"]) for fit in fits]

    def forward(self, blocks: Sequence[Tensor]) -> Tensor:
        scores = []
        for route, components in zip(self.densities, self.components, strict=True):
            terms = [
                _BLOCK_WEIGHTS[index] * density(blocks[index])
                for index, density in enumerate(route.children())
            ]
            total = torch.stack(terms).sum(0)
            scores.append(total.logsumexp(1) - math.log(components))
        return torch.stack(scores, 1)


class InputStatistics(Router):
    """A density over cheap, fixed features of the inputs. It tells datasets apart.

    Of a tuple or dict it reads the main input alone, and it skips padding.
    """

    _stored_name = "InputStatistics"

    def describe(self, x: Inputs, network: Network) -> Any:
        return InputKind.of(x, network.structure).to_dict()

    def accepts(self, kind: Any, x: Inputs) -> bool:
        return InputKind.from_dict(kind).accepts(x)

    def features(self, kind: Any, network: Network) -> nn.Module:
        return SummaryFeatures(InputKind.from_dict(kind))

    def fit(
        self, features: Sequence[Tensor], classes: Tensor | None, kind: Any
    ) -> _Fit:
        return fit_densities(features, classes)

    def scorer(self, fits: Sequence[_Fit]) -> nn.Module:
        return _Densities(fits)
