"""A mean for each class and one covariance: what a task stores, and how tasks pool it.

A task's covariance is kept as a few axes and a diagonal. Pooling adds those of the
tasks at hand, in an order that depends on their content alone. So the result is the
same in whatever order they were learned, and a forgotten task leaves nothing behind.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_isolation.routing.moments import Moments, to_bytes

#: ``classes`` and their ``count`` of samples; the ``centre`` and the within-class
#: ``variances`` of each feature; ``means`` and ``axes``, as rows of bytes with a scale.
Fit = Mapping[str, Any]

_SAMPLES_AN_AXIS = 4  # More axes than that would come close to spanning the samples.
_EXTRA_AXES = 8  # The randomised SVD finds so many more, which sharpens the first.
# The pooled covariance moves towards its diagonal by 5%, and by 20% more for each
# feature that there is to a sample, up to two. Few samples give poor axes.
_LEAST_SHRINKAGE, _SHRINKAGE, _MOST_FEATURES_A_SAMPLE = 0.05, 0.2, 2
_LEAST_TO_CALIBRATE = 8  # Fewer held-out samples give no temperature.
_TEMPERATURES = 1e-3, 1  # Calibration only ever makes a fit less sure.
_REJECTED = 0.03  # About this share of a task's own samples is called unknown.
_NORMAL_TAIL = 1.9  # Standard deviations, below which 3% of a normal distribution lie.
_LEAST_SPREAD = 0.05  # So that held-out samples which are all alike give a scale.
_CONTRAST = 3.0  # The weight of being nearer to a class than to the task's centre.


def _floored(variances: Tensor) -> Tensor:
    """Variances, none of them below the median of those that are positive."""
    positive = variances[variances > 0]
    return variances.clamp(min=positive.median() if len(positive) else 1.0)


def _rows(fit: Fit, name: str) -> Tensor:
    """A fit's ``means`` (less its centre) or ``axes``, in the features' own units."""
    stored, units = fit[name], _floored(fit["variances"].double()).sqrt()
    return stored["bytes"].double() * stored["scales"].double() * units


def means_of(fit: Fit) -> Tensor:
    """The mean of each of a fit's classes."""
    return fit["centre"].double() + _rows(fit, "means")


def fit_gaussians(moments: Moments, rank: int) -> dict[str, Any]:
    """Fit one task, on the CPU."""
    centre = moments.counts.float() @ moments.means / moments.count
    means, residuals, scatter = moments.means - centre, moments.rows, moments.scatter
    degrees = moments.count - len(means)  # Of freedom.
    variances = scatter / degrees if degrees else means.square().sum(0)
    units = _floored(variances).sqrt()
    rank = min(rank, degrees // _SAMPLES_AN_AXIS, *residuals.shape)
    axes = centre.new_zeros(1, len(centre))
    if rank:
        wider = min(rank + _EXTRA_AXES, *residuals.shape)
        _, sizes, vectors = torch.svd_lowrank(residuals / units, wider, niter=2)
        axes = (vectors * sizes).T[:rank] / degrees**0.5
    return {
        "classes": moments.classes.tolist(),
        "count": moments.count,
        "centre": centre,
        "variances": variances,
        "means": to_bytes(means / units),
        "axes": to_bytes(axes),
    }


def narrowed(fit: Fit, width: int) -> Fit:
    """The fit of only the last ``width`` features."""
    if len(fit["centre"]) == width:
        return fit
    own = {name: fit[name][-width:] for name in ("centre", "variances")}
    units = _floored(own["variances"]).sqrt()
    rows = {name: _rows(fit, name)[:, -width:] / units for name in ("means", "axes")}
    return {**fit, **own, **{name: to_bytes(each) for name, each in rows.items()}}


def _canonical_order(fits: Sequence[Fit]) -> list[int]:
    """The places of ``fits``, in an order that does not depend on the given one."""
    keys = [zlib.crc32(fit["centre"].contiguous().numpy().data) for fit in fits]
    return sorted(range(len(fits)), key=keys.__getitem__)


class _Pooled:
    """The covariance of some fits together, shrunk towards its diagonal."""

    def __init__(self, fits: Sequence[Fit]):
        fits = [fits[place] for place in _canonical_order(fits)]
        total = sum(fit["count"] for fit in fits)
        shares = [fit["count"] / total for fit in fits]
        pairs = list(zip(shares, fits, strict=True))
        self.centre = sum(share * fit["centre"].double() for share, fit in pairs)
        variances: Any = sum(share * fit["variances"].double() for share, fit in pairs)
        axes = torch.cat([share**0.5 * _rows(fit, "axes") for share, fit in pairs])
        scarcity = min(axes.shape[1] / total, _MOST_FEATURES_A_SAMPLE)
        shrinkage = _LEAST_SHRINKAGE + _SHRINKAGE * scarcity
        rest = (variances - axes.square().sum(0)).clamp(min=0)
        self.units = (rest + shrinkage * _floored(variances)).sqrt()
        self.axes = axes / self.units

    def solve(self, rows: Tensor) -> Tensor:
        """Each row times the inverse of the covariance."""
        rows, axes = rows / self.units, self.axes
        wide = len(axes) <= axes.shape[1]  # Then Woodbury's identity is cheaper.
        inner = axes @ axes.T if wide else axes.T @ axes
        inner.diagonal().add_(1)
        given = axes @ rows.T if wide else rows.T
        solved = torch.cholesky_solve(given, torch.linalg.cholesky(inner)).T
        return (rows - solved @ axes if wide else solved) / self.units


class Discriminant(nn.Module):
    """Linear discriminant analysis: the log likelihood of every class of every fit.

    :param temperature: Multiplies them.
    """

    centre: Tensor
    weight: Tensor
    bias: Tensor
    columns: Tensor

    def __init__(self, fits: Sequence[Fit], temperature: float = 1.0):
        super().__init__()
        pooled, order = _Pooled(fits), _canonical_order(fits)
        means = torch.cat([means_of(fits[place]) for place in order]) - pooled.centre
        weight = temperature * pooled.solve(means)
        sizes = [len(fits[place]["classes"]) for place in order]
        spans = dict(zip(order, torch.arange(len(means)).split(sizes), strict=True))
        self.register_buffer("centre", torch.as_tensor(pooled.centre).float())
        self.register_buffer("weight", weight.T.float())
        self.register_buffer("bias", (-0.5 * (weight * means).sum(1)).float())
        self.register_buffer("columns", torch.cat([spans[i] for i in sorted(spans)]))

    def forward(self, features: Tensor) -> Tensor:
        scores = (features - self.centre) @ self.weight + self.bias
        return scores.index_select(1, self.columns)


def temperature_of(fit: Fit, features: Tensor, classes: Tensor) -> float | None:
    """The factor that calibrates a fit's likelihoods, from samples it has not seen.

    The fit predicts the mean and the variance of the margin between any two classes. On
    new samples the mean is smaller and the variance larger, and the factor undoes both.
    """
    ids = torch.tensor(fit["classes"])
    known = torch.isin(classes, ids)
    if len(ids) < 2 or known.sum() < _LEAST_TO_CALIBRATE:
        return None
    discriminant, own = Discriminant([fit]), torch.searchsorted(ids, classes[known])

    def margins(scores: Tensor) -> Tensor:
        return (scores.gather(1, own[:, None]) - scores).double()

    found = margins(discriminant(features[known]))
    expected = margins(discriminant(means_of(fit).float())[own]).clamp(min=0)
    # Near classes are the ones that get confused, so far ones count less.
    weights = (expected > 0) / expected.clamp(min=1e-9).square()
    kept = (weights * found * expected).sum() / (weights * expected.square()).sum()
    spread = (weights * (found - kept * expected).square()).sum()
    factor = kept * (weights * 2 * expected).sum() / spread
    return float(factor.nan_to_num(1, 1, 1).clamp(*_TEMPERATURES))


class Closeness(nn.Module):
    """Nearness to a task's nearest class, in the task's own covariance.

    Another dataset is far from every class. An unseen class of the same dataset is not,
    but is hardly nearer to any class than to the task's centre. Both lower the score.
    """

    centre: Tensor
    units: Tensor
    directions: Tensor
    lengths: Tensor

    def __init__(self, fit: Fit):
        super().__init__()
        pooled = _Pooled([fit])
        means = means_of(fit) - pooled.centre
        towards = pooled.solve(means)
        _, sizes, axes = torch.linalg.svd(pooled.axes, full_matrices=False)
        axes = axes * (sizes / (1 + sizes.square()).sqrt())[:, None]
        self.rank = len(axes)
        self.register_buffer("centre", torch.as_tensor(pooled.centre).float())
        self.register_buffer("units", pooled.units.float())
        directions = torch.cat([axes, towards * pooled.units])
        self.register_buffer("directions", directions.T.float())
        self.register_buffer("lengths", (towards * means).sum(1).float())

    def forward(self, features: Tensor) -> Tensor:
        scaled = (features - self.centre) / self.units
        along = scaled @ self.directions
        to_centre = scaled.square().sum(1) - along[:, : self.rank].square().sum(1)
        nearest = to_centre + (self.lengths - 2 * along[:, self.rank :]).amin(1)
        to_centre, nearest = (d.clamp(min=1e-6).log() for d in (to_centre, nearest))
        return _CONTRAST * (to_centre - nearest) - nearest


class Familiarity(nn.Module):
    """:class:`Closeness` on the scale of :func:`familiarity_scale`."""

    def __init__(self, fit: Fit, edge: float, spread: float):
        super().__init__()
        self.closeness, self.edge, self.spread = Closeness(fit), edge, spread

    def forward(self, features: Tensor, rate: float | None = None) -> Tensor:
        shift = 0.0 if rate is None else 1 + NormalDist().inv_cdf(rate) / _NORMAL_TAIL
        return (self.closeness(features) - self.edge) / self.spread - shift


def familiarity_scale(fit: Fit, features: Tensor) -> tuple[float, float]:
    """The closeness below which a sample is unknown, and the way up to a typical one.

    :param features: Samples of the task that ``fit`` has not seen.
    """
    closeness = Closeness(fit)(features)
    usual, edge = closeness.quantile(torch.tensor([0.5, _REJECTED])).tolist()
    # A few samples cannot show a tail, so it is at least that of a normal distribution.
    normal = _NORMAL_TAIL * float(closeness.std(correction=0))
    spread = max(usual - edge, normal, _LEAST_SPREAD)
    return usual - spread, spread
