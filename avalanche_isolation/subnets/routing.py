"""A density over fixed features for each experience; the likeliest takes a sample.

A density is a Student-t with a low-rank covariance (probabilistic PCA), or one for
each class in an experience of two classes. It holds means, axes and variances, and
no sample.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from avalanche_isolation._errors import refusal
from avalanche_isolation.subnets.features import InputKind, make_features

_DEGREES = 10.0
# For each feature block: the numbers that its axes may take, in half precision,
# and its weight in the score. Together they keep a route under 100 kB.
_AXIS_NUMBERS = (32_768, 12_288)
_BLOCK_WEIGHTS = (1.0, 3.0)
_CHUNK = 16  # Feature maps of this many images stay in the processor's cache.


@dataclass(frozen=True)
class Route:
    """One experience's density.

    :param blocks: For each feature block, ``mean`` (C, D), ``axes`` (C, D, R),
        ``variances`` (C, R) and ``rest`` (C), for C components.
    """

    kind: InputKind
    blocks: Sequence[dict[str, Tensor]]

    @property
    def nbytes(self) -> int:
        """The bytes that the route takes in a file."""
        return sum(t.nbytes for block in self.blocks for t in block.values())


def _fit_component(features: Tensor, numbers: int) -> dict[str, Tensor]:
    features = features.cpu().double()
    count, dimensions = features.shape
    rank = min(dimensions, numbers // dimensions)
    centred = features - features.mean(0)
    variances, axes = torch.linalg.eigh(centred.T @ centred / count)
    variances, axes = variances.flip(0).clamp(min=0), axes.flip(1)
    # Few samples say little about the smallest variances, so the floor rises.
    share = 2e-4 + 0.02 * min(dimensions / count, 4.0) ** 2
    floor = share * float(variances.mean()) or 1e-6
    rest = variances[rank:].sum() / max(dimensions - rank, 1)
    return {
        "mean": features.mean(0).float(),
        "axes": axes[:, :rank].half(),
        "variances": (variances[:rank] + floor).float(),
        "rest": (rest + floor).float(),
    }


def fit_route(kind: InputKind, blocks: Sequence[Tensor], y: Tensor) -> Route:
    """Fit a density to the feature ``blocks`` of samples with classes ``y``."""
    classes, counts = y.unique(return_counts=True)
    groups = [torch.ones_like(y, dtype=torch.bool)]
    if len(classes) == 2 and int(counts.min()) >= 500:
        groups = [y == value for value in classes]
    fitted = []
    for block, numbers in zip(blocks, _AXIS_NUMBERS, strict=False):
        parts = [_fit_component(block[g], numbers // len(groups)) for g in groups]
        fitted.append({k: torch.stack([part[k] for part in parts]) for k in parts[0]})
    return Route(kind, fitted)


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


class Router(nn.Module):
    """Scores a batch under each of some routes, N by routes."""

    def __init__(self, routes: Sequence[Route]):
        super().__init__()
        self.kind = routes[0].kind
        self.features = make_features(self.kind)
        self.densities = nn.ModuleList(
            nn.ModuleList(_Density(block) for block in route.blocks) for route in routes
        )
        self.components = [len(route.blocks[0]["mean"]) for route in routes]

    def score(self, blocks: Sequence[Tensor]) -> Tensor:
        """Log densities of feature blocks, up to a constant that routes share."""
        scores = []
        for route, components in zip(self.densities, self.components, strict=True):
            terms = [
                _BLOCK_WEIGHTS[index] * density(blocks[index])
                for index, density in enumerate(route.children())
            ]
            total = torch.stack(terms).sum(0)
            scores.append(total.logsumexp(1) - math.log(components))
        return torch.stack(scores, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.score(self.features(x))

    def scores(self, x: Tensor) -> Tensor:
        """Like ``forward``, but checked, in full precision and without gradients."""
        if InputKind.of(x) != self.kind:
            raise refusal(
                "input",
                f"a batch of shape {tuple(x.shape)} and type {x.dtype} is unlike the "
                f"training inputs ({self.kind.name}, size {self.kind.size})",
                "give a batch, prepared as in training",
            )
        with torch.autocast(x.device.type, enabled=False), torch.no_grad():
            return self.score(feature_blocks(self.features, x))


@torch.no_grad()
def feature_blocks(features: nn.Module, x: Tensor) -> list[Tensor]:
    """Apply ``features`` to a batch of any size."""
    chunks = x.split(_CHUNK) if x.device.type == "cpu" else [x]
    with torch.autocast(x.device.type, enabled=False):
        return [torch.cat(parts) for parts in zip(*map(features, chunks), strict=True)]
