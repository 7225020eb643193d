"""How familiar a sample is to one task, on a scale that its held-out samples set."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from avalanche_isolation.routing.gaussians import Fit, Pooled, means_of

#: About this share of a task's own samples is called unknown.
REJECTED = 0.03

_CONTRAST = 3.0  # The weight of being nearer to a class than to the task's centre.
_NORMAL_TAIL = 1.9  # Standard deviations, below which 3% of a normal distribution lie.
_LEAST_SPREAD = (
    0.05  # So that held-out samples which are all alike give a usable scale.
)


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
        pooled = Pooled([fit])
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


def scale_of(fit: Fit, features: Tensor) -> tuple[float, float]:
    """The closeness below which a sample is unknown, and the way up to a typical one.

    :param features: Samples of the task that ``fit`` has not seen.
    """
    closeness = Closeness(fit)(features)
    usual, edge = closeness.quantile(torch.tensor([0.5, REJECTED])).tolist()
    # A few samples cannot show a tail, so it is at least that of a normal distribution.
    normal = _NORMAL_TAIL * float(closeness.std(correction=0))
    spread = max(usual - edge, normal, _LEAST_SPREAD)
    return usual - spread, spread
