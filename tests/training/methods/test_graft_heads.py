"""Graft's first head, and the subnetwork that grows."""

import pytest
import torch
from avalanche.benchmarks.scenarios.online import split_online_stream
from torch import nn

from avalanche_isolation import Graft, IsolatedModel, IsolationError
from avalanche_isolation.reuse import grafting
from tests import helpers as h


def identity(width):
    network = nn.Sequential(nn.Linear(width, width), nn.Linear(width, 2))
    nn.init.eye_(network[0].weight)
    nn.init.zeros_(network[0].bias)
    return network


def trained(parts, **options):
    """Graft on the features themselves, with one label for all ``parts``."""
    strategy = h.make(Graft, identity(parts[0][0].shape[1]), **options)
    strategy.train(h.benchmark_of(parts, parts, [0] * len(parts)).train_stream)
    return strategy.model.eval()


def clusters(count, classes=30, width=6, noise=0.1):
    centres = torch.randn(classes, width, generator=torch.Generator().manual_seed(1))
    y = torch.arange(count) % classes
    return centres[y] + 2 + noise * torch.randn(count, width), y


@torch.no_grad()
def accuracy(model, x, y):
    return float((model(x, 0).argmax(1) == y).float().mean())


def test_many_classes_in_few_dimensions_are_told_apart(monkeypatch):
    """Ridge regression cannot pick a class that lies between two others."""
    data, new = clusters(600), clusters(600)
    assert accuracy(trained([data], budget=0, router=False), *new) > 0.93
    monkeypatch.setattr(grafting, "fit_class_head", lambda ridge, *_: ridge)
    assert accuracy(trained([data], budget=0, router=False), *new) < 0.85


def test_ridge_stays_where_it_validates_better():
    """Class statistics miss a feature that is far smaller than the others."""
    y = torch.arange(600) % 2
    x = torch.column_stack([y + 0.1 * torch.randn(600), 60 * torch.randn(600)])
    assert accuracy(trained([(x, y)], budget=0, router=False), x, y) > 0.99


@pytest.mark.parametrize("by", ["class", "rows"])
@pytest.mark.slow
def test_small_experiences_grow_into_what_a_large_one_gives(by, tmp_path):
    (x, y), (new, truth) = (clusters(n, 12, 16, 0.8) for n in (360, 600))
    steps = y // 2 if by == "class" else torch.arange(360) // 60
    grown = trained(
        [(x[steps == s], y[steps == s]) for s in range(6)], budget=0, grow=True
    )
    once = trained([(x, y)], budget=0, grow=True)
    assert grown.subnetworks == {0: 0}
    assert accuracy(grown, new, truth) > 0.85
    with torch.no_grad():
        assert (grown(new).argmax(1) == once(new).argmax(1)).float().mean() > 0.99
        assert grown.task_bytes() == pytest.approx(once.task_bytes(), rel=0.1)
        grown.save(tmp_path / "grown.safetensors")
        loaded = IsolatedModel.load(tmp_path / "grown.safetensors", identity(16)).eval()
        assert torch.equal(loaded(new), grown(new))
    strategy = h.make(Graft, loaded, grow=True)
    strategy.train(h.benchmark_of([(-x, y * 0 + 12)], [(x, y)], [0]).train_stream)
    assert accuracy(loaded.eval(), -new, truth * 0 + 12) > 0.95
    assert accuracy(loaded, new, truth) > 0.8


@pytest.mark.slow
def test_a_task_keeps_its_mask_as_it_grows_and_changes_no_other(monkeypatch):
    keep_if_best = grafting._GraftGate.keep_if_best

    def keep_newest(gate, losses):
        keep_if_best(gate, [-float(gate.steps)] * len(losses))

    monkeypatch.setattr(grafting.Grafting, "_share", lambda *_: 0.05)
    monkeypatch.setattr(grafting._GraftGate, "keep_if_best", keep_newest)
    benchmark = h.toy(((0, 1), (0, 1, 2), (2, 3)), labels=[0, 1, 0], noise=1)
    strategy = h.make(Graft, h.mlp(width=64), grow=True)
    strategy.train(benchmark.train_stream[:2])
    model = strategy.model.eval()
    mask, other = model.predictor.store.get(0).changes, h.logits(model, benchmark, 1)
    strategy.train(benchmark.train_stream[2])
    assert mask
    assert model.predictor.store.get(0).changes == mask
    assert torch.equal(h.logits(model.eval(), benchmark, 1), other)
    assert min(h.accuracy(model, benchmark, index) for index in range(3)) > 0.6
    assert model.route(h.tensors(benchmark.test_stream[2])[0]).float().mean() < 0.25


def test_growing_needs_no_router():
    x, y = clusters(240)
    model = trained(
        [(x[y < 6], y[y < 6]), (x[y >= 6], y[y >= 6])], grow=True, router=False
    )
    assert model.subnetworks == {0: 0}
    assert (model(x, 0).argmax(1) == y).float().mean() > 0.8


def test_what_cannot_grow_is_refused():
    x, y = clusters(60)
    stream = h.benchmark_of([(x, y)], [(x, y)], [0]).train_stream
    squashed = nn.Sequential(*identity(6), nn.Tanh())
    with pytest.raises(IsolationError, match="a head of one linear layer"):
        h.make(Graft, squashed, grow=True).train(stream)
    with pytest.raises(IsolationError, match="online stream"):
        h.make(Graft, identity(6), grow=True).train(split_online_stream(stream, 10))
