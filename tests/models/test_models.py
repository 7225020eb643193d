"""Any network, unedited."""

from functools import partial

import pytest
import torch
from avalanche.models import MTSimpleMLP
from torch import nn
from torch.utils.checkpoint import checkpoint

from avalanche_isolation import (
    GRAPA,
    AdaptCL,
    GRAPAPlus,
    IsolatedModel,
    IsolationError,
    RoutedAdaptCL,
)
from avalanche_isolation.allocation import FixedRate
from avalanche_isolation.models import MLP, LeNet5, LightCNN, ResNet18
from tests import helpers as h
from tests import zoo

ZOO = zoo.LIGHT | zoo.HEAVY
METHODS = {
    "GRAPA": partial(GRAPA, min_retention=0.9),
    "GRAPAPlus": GRAPAPlus,
    "RoutedAdaptCL": RoutedAdaptCL,
}


def cases():
    for name in ZOO:
        for method in ["GRAPAPlus"] if name in ("ResNet", "MobileNetV3") else METHODS:
            quick = name in zoo.LIGHT and method == "GRAPAPlus"
            yield pytest.param(name, method, marks=[] if quick else pytest.mark.slow)


def instance_norm_drifts():
    """Whether this PyTorch rewrites the running statistics in evaluation mode."""
    norm = nn.InstanceNorm1d(64, track_running_stats=True).eval()
    before = norm.running_mean.copy_(torch.linspace(0.1, 3, 64)).clone()
    norm(torch.zeros(63, 64, 2))
    return not torch.equal(norm.running_mean, before)


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize(("name", "method"), cases())
def test_no_network_forgets(name, method, tmp_path):
    if name == "instance norm" and instance_norm_drifts():
        pytest.skip("this PyTorch's InstanceNorm changes in every forward pass")
    build, shape = ZOO[name]
    torch.manual_seed(0)
    net = build()
    kinds = [(path, type(layer)) for path, layer in net.named_modules()]
    count, epochs, lr, least = 64, 9, 1e-2 if name in zoo.LIGHT else 3e-3, 0.9
    if "SimpleCNN" in name:  # Under its dropout, a short run may not learn every class.
        count, epochs, lr, least = 128, 14, 2e-3, 0.6
    benchmark = h.toy([(0, 1, 2), (1, 3)], count=count, shape=shape, noise=0.2)
    strategy = h.make(
        METHODS[method], net, partial(h.adamw, lr=lr), train_epochs=epochs
    )
    h.check_no_forgetting(strategy, benchmark, least)
    assert kinds == [(path, type(layer)) for path, layer in net.named_modules()]

    strategy.model.save(tmp_path / "model")
    assert h.same_logits(
        IsolatedModel.load(tmp_path / "model", build()), strategy.model, benchmark
    )
    exported, x = strategy.model.export(1), h.tensors(benchmark.test_stream[1])[0]
    labels = [1] if "MT" in name or "multitask" in name else []
    with torch.no_grad():
        assert torch.equal(exported(x, *labels), h.logits(strategy.model, benchmark, 1))
    assert type(exported) is type(net)


def test_a_tied_head_stays_tied():
    benchmark = h.two_tasks(shape="tokens")
    exported = h.trained(benchmark, zoo.TiedTransformer()).model.export(1)
    assert exported.decoder.weight is exported.embedding.weight


def test_a_pruned_row_under_weight_norm_is_finite():
    benchmark, net = h.two_tasks(), ZOO["weight norm"][0]()
    model = h.trained(benchmark, net, allocation=FixedRate(0.99)).model
    owners = model.ownership()["3.parametrizations.weight.original1"]
    assert (owners < 0).all(1).any()
    assert h.logits(model, benchmark, 1).isfinite().all()


def test_frozen_parameters_stay_frozen_and_shared(tmp_path):
    benchmark, net = h.two_tasks(), h.cnn()
    strategy = h.make(h.quick, net, h.adamw)
    net[0].requires_grad_(False)  # After wrapping, as when loading pretrained weights.
    nn.init.orthogonal_(net[0].weight)
    weight = net[0].weight.clone()
    h.check_no_forgetting(strategy, benchmark)
    strategy.model.save(tmp_path / "model")
    loaded = IsolatedModel.load(tmp_path / "model", h.cnn())
    for model in strategy.model, loaded:
        assert list(model.ownership()) == ["5.weight"]
        assert torch.equal(model.export(1)[0].weight, weight)
        assert not model.module[0].weight.requires_grad
    net[0].requires_grad_(True)
    with pytest.raises(IsolationError, match=r"0\.weight: it was unfrozen"):
        strategy.train(benchmark.train_stream[0])


def test_free_weights_start_from_the_values_at_wrapping():
    benchmark, net = h.two_tasks(), h.mlp()
    initial = net[1].weight.detach().clone()
    strategy = h.make(h.quick, net)
    strategy.train(benchmark.train_stream[0])
    strategy.optimizer.param_groups[0]["lr"] = 0
    strategy.train(benchmark.train_stream[1])
    own = strategy.model.ownership()["1.weight"] == 1
    assert own.any()
    assert torch.equal(strategy.model.export(1)[1].weight[own], initial[own])


class Checkpointed(nn.Sequential):
    reentrant = False

    def forward(self, x):
        x = self[2](self[1](self[0](x)))
        x = checkpoint(lambda x: self[4](self[3](x)), x, use_reentrant=self.reentrant)
        return self[5](x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_is_refused(reentrant):
    net = Checkpointed(*h.mlp())
    net.reentrant = reentrant
    with pytest.raises(IsolationError, match="activation checkpointing"):
        h.trained(h.two_tasks(), net)


class Closure(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(192, 8), nn.Linear(8, 3)
        self.body = lambda x: self.hidden(x.flatten(1))

    def forward(self, x):
        return self.head(self.body(x))


def test_a_closure_over_the_training_module_is_refused():
    with pytest.raises(IsolationError, match=r"hidden\.weight: .* closure"):
        h.trained(h.two_tasks(), Closure())


def test_the_papers_networks():
    def count(net):
        return sum(parameter.numel() for parameter in net.parameters())

    assert count(LeNet5(in_channels=1)) == 61_706
    assert count(ResNet18(in_channels=1)) == 11_172_810
    assert sum(IsolatedModel(LightCNN(8)).usage().layer_sizes.values()) == 38_744
    for net in LightCNN(4), LeNet5(), MLP(), ResNet18(4):
        assert net(torch.randn(2, 3, 32, 32)).shape == (2, 10)


@pytest.mark.parametrize(("method", "tasks"), [(GRAPAPlus, 1), (AdaptCL, 2)])
def test_the_export_of_a_multi_head_model_is_called_as_the_model_is(method, tasks):
    benchmark = h.toy([(0, 1)] * tasks, count=32)
    model = h.trained(benchmark, MTSimpleMLP(192, 16), method).model.eval()
    x = h.tensors(benchmark.test_stream[0])[0]
    torch.testing.assert_close(model.export()(x), model(x))


def test_a_shared_head_that_is_too_narrow_names_the_option_that_helps():
    benchmark = h.two_tasks(count=32)
    with pytest.raises(IsolationError, match="shared_head=False"):
        h.trained(benchmark, MTSimpleMLP(192, 16), AdaptCL)
    model = h.trained(benchmark, MTSimpleMLP(192, 16), AdaptCL, shared_head=False).model
    assert h.logits(model, benchmark, 0).shape[1] == 3
