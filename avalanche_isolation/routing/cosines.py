"""Telling unknown inputs by their cosine to the nearest class.

Its scale depends neither on the number of samples nor on the other classes. So what
was measured at one step of a growing task still holds after the next.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from avalanche_isolation.routing.moments import Moments

#: The share of a task's own inputs that is called unknown by default. Leaving a sample
#: out makes it look a little stranger than a new one, so about 3% are.
USUAL_RATE = 0.04
_MOST_POINTS = 512  # Past so many, neighbours are joined into half as many.
_LEAST_SPREAD = 1e-6  # So that samples which are all alike give a scale.


@dataclass(frozen=True)
class UsualCosines:
    """How near a task's own samples were to its classes: sorted values with weights."""

    values: Tensor
    weights: Tensor

    def added(self, values: Tensor, fading: float) -> UsualCosines:
        """With more samples, after the earlier ones' weight is times ``fading``."""
        faded = UsualCosines(self.values, self.weights * fading)
        return faded.joined(UsualCosines(values, torch.ones_like(values)))

    def joined(self, other: UsualCosines) -> UsualCosines:
        """Those of both."""
        values, order = torch.cat([self.values, other.values]).sort()
        weights = torch.cat([self.weights, other.weights])[order]
        if len(values) > _MOST_POINTS:
            below = (weights.cumsum(0) - weights / 2) / weights.sum()
            groups = (below * (_MOST_POINTS // 2)).long()
            sums, totals = (groups.bincount(w) for w in (values * weights, weights))
            values, weights = (sums / totals)[totals > 0], totals[totals > 0]
        return UsualCosines(values.float(), weights.float())

    def quantile(self, rate: float) -> float:
        """The value below which this share of new samples is expected."""
        values, weights = self.values.double().numpy(), self.weights.double().numpy()
        levels = (weights.cumsum() - weights / 2 + 0.5) / (weights.sum() + 1)
        if rate >= levels[0]:
            return float(np.interp(rate, levels, values))
        # A few samples cannot show the tail, so it is that of a normal distribution.
        beyond = NormalDist().inv_cdf(levels[0]) - NormalDist().inv_cdf(rate)
        return float(values[0] - beyond * values.std())


def _lengths(squares: Tensor, counts: Tensor, variance: Tensor) -> Tensor:
    """The true means' lengths. An estimate is longer, by its error."""
    return (squares - variance / counts).maximum(squares / 4).clamp(min=1e-12).sqrt()


def _variance(moments: Moments) -> Tensor:
    return moments.scatter.sum() / max(moments.count - len(moments.classes), 1)


def left_out_cosines(moments: Moments, features: Tensor, classes: Tensor) -> Tensor:
    """For samples that ``moments`` include, the cosine as if each were left out.

    The only sample of a class has none.
    """
    places = torch.searchsorted(moments.classes, classes.contiguous())
    counts, variance = moments.counts[places, None], _variance(moments)
    lengths = _lengths(moments.means.square().sum(1), moments.counts, variance)
    others = (counts - 1).clamp(min=1)
    own = (counts * moments.means[places] - features) / others
    own_lengths = _lengths(own.square().sum(1, keepdim=True), others, variance)
    to_own = (features * own).sum(1, keepdim=True) / own_lengths
    cosines = (features @ moments.means.T / lengths).scatter(1, places[:, None], to_own)
    return cosines.amax(1)[counts[:, 0] > 1]


def fit_cosines(moments: Moments, usual: UsualCosines) -> dict[str, Tensor]:
    """What a route stores to tell unknown inputs, beside its classes' means."""
    means = moments.means
    lengths = _lengths(means.square().sum(1), moments.counts, _variance(moments))
    if not len(usual.values):  # With one sample a class, the next class is the measure.
        usual = usual.added((means @ means.T / lengths).fill_diagonal_(-1).amax(1), 1)
    gains = (
        means.norm(dim=1) / lengths
    )  # A route rounds its means, and so their lengths.
    return {"gains": gains, "values": usual.values, "weights": usual.weights}


class Cosines(nn.Module):
    """A route's familiarity: 1 for a typical sample, and below 0 for an unknown one."""

    directions: Tensor

    def __init__(self, means: Tensor, stored: Mapping[str, Any]):
        super().__init__()
        self.register_buffer(
            "directions", F.normalize(means).T.float() * stored["gains"]
        )
        self.usual = UsualCosines(stored["values"], stored["weights"])
        self.edge = self.usual.quantile(USUAL_RATE)
        self.spread = max(self.usual.quantile(0.5) - self.edge, _LEAST_SPREAD)

    def forward(self, features: Tensor, rate: float | None = None) -> Tensor:
        edge = self.edge if rate is None else self.usual.quantile(rate)
        return ((features @ self.directions).amax(1) - edge) / self.spread
