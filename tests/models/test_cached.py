"""A head on frozen features, which are computed once and kept in a file."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from avalanche_isolation import Graft, IsolatedModel, IsolationError
from avalanche_isolation.models import Backbone, CachedFeatures
from avalanche_isolation.routing.features.frozen_base import BaseFeatures
from avalanche_isolation.training.baselines import StreamingLDA
from tests import helpers as h
from tests.benchmarks import tiny_models

X = torch.randn(6, *h.IMAGE)


@pytest.fixture
def passes(monkeypatch):
    """The number of samples in each pass through a frozen network."""
    counts, encode = [], BaseFeatures.encode

    def counting(self, x):
        found = encode(self, x)
        if not any(isinstance(m, CachedFeatures) for m in self.modules()):
            counts.append(len(found[0]))
        return found

    monkeypatch.setattr(BaseFeatures, "encode", counting)
    return counts


def headless(network, x, **options):
    cached = CachedFeatures(network, x, **options)
    cached.head = nn.Identity()
    cached.head.weight = torch.zeros(0)
    return cached


def test_each_sample_is_computed_once_whatever_its_batch_and_model(tmp_path, passes):
    net, cache = h.cnn().eval(), tmp_path / "new" / "features"
    first = headless(net, X, cache=cache)
    assert torch.allclose(first(X[:4]), net[:-1](X[:4]), atol=1e-5)
    net[-1] = nn.Linear(net[-1].in_features, 7)  # The head is no part of the key.
    second = headless(net, X, cache=cache)
    layers = headless(net, X, cache=cache, earlier_layers=True)
    passes.clear()
    assert torch.allclose(second(X.flip(0)), net[:-1](X.flip(0)), atol=1e-5)
    assert layers(X).shape[1] > second(X).shape[1]
    assert len(second(X[:0])) == 0
    assert passes == [2]


def test_other_weights_get_other_features_and_cannot_take_the_head(tmp_path):
    nets = h.cnn().eval(), h.cnn().eval()
    nn.init.normal_(next(nets[1].parameters()))
    for net in nets:
        features = headless(net, X, cache=tmp_path / "features")(X)
        assert torch.allclose(features, net[:-1](X), atol=1e-5)
    one, other = (CachedFeatures(net, X) for net in nets)
    other.load_state_dict(one.state_dict())
    with pytest.raises(IsolationError, match="features of another network"):
        other(X)


def test_a_file_of_other_features_and_a_damaged_one_are_refused(tmp_path):
    net, cache = h.mlp(), tmp_path / "features"
    CachedFeatures(net, X, cache=cache)
    net.insert(len(net) - 1, nn.Sigmoid())
    with pytest.raises(IsolationError, match="same weights"):
        CachedFeatures(net, X, cache=cache)
    cache.write_text("no database" * 20)
    with pytest.raises(IsolationError, match="delete it"):
        CachedFeatures(net, X, cache=cache)


def test_the_padding_of_a_text_is_no_part_of_its_key(tmp_path, passes):
    backbone = Backbone.open(tiny_models.bert(tmp_path / "bert"))
    texts, read = ["ant bee", "cat", "ant bee cat ant"], backbone.tokenizer()
    short, long = (
        dict(read(some, padding=True, return_tensors="pt"))
        for some in (texts[:2], texts)
    )
    cached = CachedFeatures(backbone.classifier(2), short, cache=tmp_path / "features")
    passes.clear()
    assert torch.allclose(cached(short), cached(long)[:2], atol=1e-6)
    assert passes == [2, 1]
    other = replace(backbone, pooling=("cls",)).classifier(2)
    with pytest.raises(IsolationError, match="same weights"):
        CachedFeatures(other, long, cache=tmp_path / "features")


def test_methods_share_the_features_and_answer_as_without_them(tmp_path, passes):
    benchmark, net = h.toy(((0, 1), (2, 3)), labels=(0, 0)), h.mlp()
    net[-1] = nn.Linear(32, 4)
    cached = partial(CachedFeatures, net, X, cache=tmp_path / "features")
    x = torch.cat([h.tensors(e)[0] for e in benchmark.test_stream])
    expected = h.trained(benchmark, net, StreamingLDA).model.eval()(x)
    found = h.trained(benchmark, cached(), StreamingLDA).model.eval()(x)
    assert torch.allclose(found, expected, rtol=1e-3, atol=1e-2)
    for grow in False, True:
        network = cached()
        passes.clear()
        model = h.trained(benchmark, network, partial(Graft, grow=grow)).model.eval()
        assert h.accuracy(model, benchmark, 1) > 0.8
        assert not passes
        model.save(tmp_path / "model")
        assert torch.equal(
            IsolatedModel.load(tmp_path / "model", cached())(x), model(x)
        )
