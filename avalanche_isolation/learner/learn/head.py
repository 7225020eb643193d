"""Graft for ``learn``, whose head may be a logistic regression."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from avalanche_isolation.reuse import Grafting
from avalanche_isolation.reuse.closed_form import HeadFit
from avalanche_isolation.subnets.active.gates import Gate
from avalanche_isolation.subnets.active.trial import Trial

# The inverse of the penalty, for features of total variance 1. On validation data of
# intents and photos, accuracy is flat from 10 to 1,000, and this has the lowest loss.
_PRIOR_VARIANCE = 300
_MOST_ITERATIONS = 100  # Those fits converged in under 70.


class LogisticGrafting(Grafting):
    """Starts from a logistic regression, if that beats ridge on the held-out samples.

    With many classes, a squared loss on their indicators costs several points.
    """

    def gate(self, trial: Trial) -> Gate | None:
        self._logistic: bool | None = None
        return super().gate(trial)

    def _fit(self, trial: Trial, features: Tensor, y: Tensor) -> HeadFit | None:
        ridge = super()._fit(trial, features, y)
        if ridge is None or trial.head is None or self._logistic is False:
            return ridge
        logistic = _logistic_fit(ridge, features.cpu(), y.cpu(), list(trial.classes))
        if self._logistic is None:  # The last fit reads the held-out samples too.
            x, truth = trial.head_inputs(held_out=True)
            first, second = (
                trial.loss(F.linear(x, fit.weight.to(x), fit.bias.to(x)), truth)
                for fit in (logistic, ridge)
            )
            self._logistic = first < second
        fit = logistic if self._logistic else ridge
        fit.write(trial.head)
        return fit


def _logistic_fit(like: HeadFit, x: Tensor, y: Tensor, classes: list[int]) -> HeadFit:
    """Fit the rows ``classes`` of a head, in weights that half precision holds."""
    centre, spread = x.float().mean(0), x.float().var(0).sum().sqrt()
    x, y = (x - centre) / spread, torch.searchsorted(torch.tensor(classes), y)
    rows = x.new_zeros(len(classes), x.shape[1], requires_grad=True)
    offsets = x.new_zeros(len(classes), requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [rows, offsets], max_iter=_MOST_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        penalty = rows.square().sum() / (2 * _PRIOR_VARIANCE * len(x))
        (value := F.cross_entropy(F.linear(x, rows, offsets), y) + penalty).backward()
        return value.detach()

    optimizer.step(loss)
    weight, bias = torch.zeros_like(like.weight), torch.zeros_like(like.bias)
    weight[classes] = (rows.detach() / spread).half().float()
    bias[classes] = offsets.detach() - weight[classes] @ centre
    return replace(like, weight=weight, bias=bias)
