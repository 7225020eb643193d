"""The head of ``learn`` is the better of a ridge and a logistic regression."""

import torch
from torch import nn

from avalanche_isolation.allocation import FrozenBase
from avalanche_isolation.learner.learn.head import LogisticGrafting
from avalanche_isolation.reuse import Grafting
from avalanche_isolation.training import IsolatingStrategy, IsolationPlugin
from tests.helpers import benchmark_of, make


def outputs(policy, x, y, new):
    """Fit a head to the features ``x``, and answer ``new``."""
    network = nn.Sequential(nn.Linear(*[x.shape[1]] * 2), nn.Linear(x.shape[1], 2))
    nn.init.eye_(network[0].weight)
    nn.init.zeros_(network[0].bias)
    graft = IsolationPlugin(reuse=policy(0), allocation=FrozenBase(norms=True))
    strategy = make(IsolatingStrategy, network, isolation=graft, router=False)
    strategy.train(benchmark_of([(x, y)], [(x, y)], [0]).train_stream)
    with torch.no_grad():
        return strategy.model.eval()(new, 0)


def test_many_classes_in_few_dimensions_are_told_apart():
    """Ridge regression cannot pick a class that lies between two others."""
    centres, y = torch.randn(30, 4), torch.arange(600) % 30
    x, new = (centres[y] + 0.1 * torch.randn(600, 4) for _ in range(2))
    ridge, ours = (outputs(p, x, y, new) for p in (Grafting, LogisticGrafting))
    assert (ridge.argmax(1) == y).float().mean() < 0.7
    assert (ours.argmax(1) == y).float().mean() > 0.95


def test_ridge_stays_where_it_validates_better():
    """The logistic fit's fixed penalty hides a feature far smaller than others."""
    y = torch.arange(600) % 2
    x = torch.column_stack([y + 0.1 * torch.randn(600), 60 * torch.randn(600)])
    torch.testing.assert_close(
        outputs(LogisticGrafting, x, y, x), outputs(Grafting, x, y, x)
    )
