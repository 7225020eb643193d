"""A linear head fitted to fixed features, by ridge regression or class statistics."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from avalanche_isolation.reuse import class_head
from avalanche_isolation.routing.moments import Moments
from avalanche_isolation.subnets.objectives import Objective
from avalanche_isolation.subnets.precision import full_precision

# The candidates: ridge penalties from 0.001 to 100 times the mean eigenvalue, and
# factors from 1 to 128 that turn a fit of zeros and ones into logits.
_PENALTIES = [10 ** (power / 2) for power in range(-6, 5)]
_SCALES = [2 ** (power / 2) for power in range(15)]
_JUDGED = 1024  # Samples on which the candidates are compared; more only take time.
_ROUNDING = 1e-3  # Half precision may change a weight by this share of the largest.


@dataclass(frozen=True)
class HeadFit:
    """A fitted head.

    :param error: 1 minus the objective's score, each sample being left out in turn.
    """

    weight: Tensor
    bias: Tensor
    error: float

    @torch.no_grad()
    def write(self, head: nn.Linear) -> None:
        """Copy it into a layer of its shape."""
        head.weight.copy_(self.weight)
        if head.bias is not None:
            head.bias.copy_(self.bias)

    @torch.no_grad()
    def averaged(
        self, head: nn.Linear, features: Tensor, outputs: Sequence[int]
    ) -> HeadFit:
        """The mean of this fit and a trained head, at the scale of the head's outputs.

        Features that were trained on these samples make the fit too sure of itself.
        """
        x, rows = features.cpu().double(), list(outputs)
        own, other = self.weight.double(), head.weight.cpu().double()
        sizes = [(x @ weight[rows].T).std(0).norm() for weight in (own, other)]
        scale = (sizes[1] / sizes[0]).nan_to_num(1).clamp(max=1)
        exact = (scale * own + other) / 2
        weight = _half_if_possible(exact)
        bias = 0 if head.bias is None else head.bias.cpu()
        bias = (scale * self.bias + bias) / 2 + (exact - weight) @ x.mean(0)
        return HeadFit(weight.float(), bias.float(), self.error)


def _goals(
    objective: Objective, y: Tensor, outputs: Sequence[int]
) -> tuple[Tensor, list[float]] | None:
    """What the regression aims at, and the scales that may turn that into outputs."""
    if (classes := objective.classes(y)) is not None:
        places = torch.searchsorted(torch.tensor(outputs), classes.contiguous())
        return F.one_hot(places, len(outputs)).double(), _SCALES
    if y.shape != (len(y), len(outputs)):
        return None
    if ((y == 0) | (y == 1)).all() and not objective.outputs_are_values:
        return y.double() - 0.5, _SCALES
    return y.double(), [1.0]


def _half_if_possible(weight: Tensor) -> Tensor:
    """Round to half precision, so that the head is stored in half the bytes."""
    rounded = weight.half().double()
    close = (rounded - weight).abs().max() <= _ROUNDING * weight.abs().max()
    return rounded if close else weight


@torch.no_grad()
def fit_head(
    head: nn.Linear,
    features: Tensor,
    y: Tensor,
    objective: Objective,
    outputs: Sequence[int],
) -> HeadFit | None:
    """Fit the rows ``outputs`` of a head, if the targets allow a closed form.

    The penalty and the outputs' scale are those with the lowest leave-one-out loss.
    """
    x, y = features.cpu().double(), y.cpu()
    aims = _goals(objective, y, outputs) if len(x) > 1 else None
    if aims is None or not x.isfinite().all():
        return None
    (goals, scales), centred = aims, head.bias is not None
    centre, mean = x.mean(0) * centred, goals.mean(0) * centred
    with full_precision(x.device):
        u, sizes, v = torch.linalg.svd(x - centre, full_matrices=False)
    projected, powers = u.T @ (goals - mean), sizes.square()
    unit = float(powers.sum()) / x.shape[1] or 1.0
    judged, width = u[:_JUDGED], head.out_features

    def left_out(penalty: float) -> Tensor:
        kept = powers / (powers + penalty * unit)
        leverage = judged.square() @ kept + centred / len(x)
        residual = goals[:_JUDGED] - mean - judged @ (kept[:, None] * projected)
        return (goals[:_JUDGED] - residual / (1 - leverage)[:, None]).float()

    own = y[:_JUDGED] if objective.classes(y) is None else goals[:_JUDGED].argmax(1)
    criterion, columns = objective.criterion(), tuple(range(len(outputs)))

    def loss(output: Tensor) -> float:
        value = float(objective.loss(criterion, output, own, columns))
        return value if math.isfinite(value) else math.inf

    guesses = {penalty: left_out(penalty) for penalty in _PENALTIES}
    penalty, scale = min(
        itertools.product(_PENALTIES, scales),
        key=lambda pair: loss(guesses[pair[0]] * pair[1]),
    )
    shrunk = sizes / (powers + penalty * unit)
    weight, bias = x.new_zeros(width, x.shape[1]), x.new_zeros(width)
    rows = _half_if_possible(scale * (shrunk[:, None] * projected).T @ v)
    weight[list(outputs)], bias[list(outputs)] = rows, scale * mean - rows @ centre
    score = float(objective.score(guesses[penalty] * scale, own))
    return HeadFit(weight.float(), bias.float(), 1 - score)


@torch.no_grad()
def fit_class_head(
    like: HeadFit, features: Tensor, classes: Tensor, biased: bool
) -> HeadFit:
    """Fit a head of this shape to class statistics, and calibrate it by folds.

    With many classes, ridge's squared loss on their indicators costs several points.
    """
    x, y = F.normalize(features.cpu().float()), classes.cpu()

    def moments_of(rows: Tensor | slice) -> Moments:
        return class_head.compacted(Moments.of(x[rows], y[rows]))

    with full_precision(x.device):
        moments, folds = moments_of(slice(None)), class_head.folds(y, y >= 0)
        ids = moments.classes
        rows, outputs = class_head.cross_validated(x, y, folds, moments_of, ids)
        losses = class_head.scale_losses(outputs, torch.searchsorted(ids, y[rows]))
        fitted = class_head.fit_weights(moments) * class_head.best_scale(losses)
    weight, bias = torch.zeros_like(like.weight), torch.zeros_like(like.bias)
    length = float(features.float().norm(dim=1).mean())
    weight[ids], bias[ids] = class_head.in_layer(fitted, x.mean(0), length, biased)
    return replace(like, weight=weight, bias=bias)
