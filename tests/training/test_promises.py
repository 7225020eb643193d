"""The seven promises of the manual."""

import math
import random
from functools import partial

import pytest
import torch
from avalanche.training import Naive
from torchvision.models.resnet import BasicBlock, ResNet

from avalanche_isolation import (
    GRAPA,
    AdaptCL,
    GRAPAPlugin,
    GRAPAPlus,
    IsolatedModel,
    IsolationError,
    RoutedAdaptCL,
)
from avalanche_isolation.allocation import Bisection, LinearDecay, RandomSearch
from avalanche_isolation.reuse import RandomReuse, ReuseNone
from avalanche_isolation.training import H2, WSN, GrowBrain, IsolatedPackNet
from tests import helpers as h


def torchvision_resnet():
    torch.manual_seed(0)
    return ResNet(BasicBlock, [1] * 4)


@pytest.mark.parametrize("optimizer", [h.sgd, h.adam, h.adamw])
@pytest.mark.parametrize(
    "network", [h.mlp, h.cnn, pytest.param(torchvision_resnet, marks=pytest.mark.slow)]
)
def test_later_tasks_leave_earlier_logits_unchanged(network, optimizer):
    if network is torchvision_resnet:
        optimizer = partial(optimizer, lr=3e-3 if optimizer is h.sgd else 3e-4)
        benchmark = h.two_tasks(count=96, noise=0.05)
    else:
        benchmark = h.toy()
    strategy = h.make(GRAPA, network(), optimizer, min_retention=0.9, train_epochs=6)
    h.check_no_forgetting(strategy, benchmark)


@pytest.mark.parametrize(
    "method",
    [
        GRAPAPlus,
        RoutedAdaptCL,
        IsolatedPackNet,
        H2,
        GrowBrain,
        WSN,
        partial(h.quick, reuse=ReuseNone(), allocation=LinearDecay(3)),
        partial(h.quick, reuse=RandomReuse(), allocation=Bisection()),
        partial(h.quick, allocation=RandomSearch(min_retention=0.9)),
    ],
)
def test_every_isolation_method_forgets_nothing(method):
    h.check_no_forgetting(h.make(method, h.cnn(), h.adamw, train_epochs=5), h.toy())


def plugin_alone(*plugins):
    net = h.cnn()
    return Naive(
        model=IsolatedModel(net),
        optimizer=h.adamw(net),
        train_mb_size=16,
        train_epochs=3,
        plugins=[*plugins, GRAPAPlugin(min_retention=0.9)],
        evaluator=h.evaluator(),
    )


def test_the_plugin_alone_works_in_a_stock_strategy():
    h.check_no_forgetting(plugin_alone(), h.toy())


def test_adaptcl_keeps_frozen_weights_exact():
    benchmark = h.toy([(0, 1, 2)] * 3, [0, 0, 0])
    strategy = h.make(AdaptCL, h.cnn(), h.adamw)
    strategy.train(benchmark.train_stream[0])
    first, owners = strategy.model.export(0).state_dict(), strategy.model.ownership()
    strategy.train(benchmark.train_stream[1:])
    last = strategy.model.export(2).state_dict()
    assert "8.weight" in owners  # The head is frozen like any layer.
    for name, tensor in first.items():
        frozen = owners[name] == 0 if name in owners else ...
        assert torch.equal(last[name][frozen], tensor[frozen]), name
    assert any(not torch.equal(first[name], last[name]) for name in owners)


@pytest.mark.parametrize("method", [GRAPA, GRAPAPlus, RoutedAdaptCL, AdaptCL])
def test_evaluating_changes_nothing(method):
    benchmark = h.two_tasks()
    plain = h.trained(benchmark, method=method)
    streams = torch.rand(1), random.getstate()
    watched = h.make(method, h.cnn(), eval_every=1)
    watched.eval(benchmark.test_stream)
    for experience in benchmark.train_stream:
        watched.train(experience, eval_streams=[benchmark.test_stream])
        watched.eval(benchmark.test_stream)
    assert h.same_logits(plain.model, watched.model, benchmark)
    assert torch.equal(torch.rand(1), streams[0])
    assert random.getstate() == streams[1]
    assert watched.model.subnetworks == {0: 0, 1: 1}


def test_an_unseen_label_gets_a_temporary_head_and_a_warning():
    benchmark = h.two_tasks()
    model = h.trained(benchmark).model
    before = model.usage()
    with pytest.warns(UserWarning, match=r"label 7.*\[0, 1\]"):
        assert model(torch.randn(2, *h.IMAGE), 7).shape == (2, 5)
    assert model.usage() == before


def test_a_prediction_does_not_depend_on_its_batch():
    benchmark = h.toy()
    model = h.trained(benchmark).model.train()
    x = torch.cat([h.tensors(e)[0][:4] for e in benchmark.test_stream])
    labels = torch.arange(3).repeat_interleave(4)
    told, routed = model(x, labels), model(x)
    assert told.shape == routed.shape == (12, 4)
    for row, label in enumerate(labels.tolist()):
        alone = model(x[row : row + 1], label)[0]
        assert len(alone) == (3, 2, 4)[label]
        torch.testing.assert_close(told[row, : len(alone)], alone)
        found = model(x[row : row + 1])[0]
        torch.testing.assert_close(routed[row].exp(), found.exp())
        assert all((mixed[row, len(alone) :] == -1e4).all() for mixed in (told, routed))


@pytest.mark.parametrize("method", [GRAPA, GRAPAPlus])
def test_no_decision_reads_test_data(method):
    benchmark = h.two_tasks()
    train = [h.tensors(experience) for experience in benchmark.train_stream]
    garbage = [(x * 0, y.flip(0)) for x, y in train]
    runs = []
    for each in benchmark, h.benchmark_of(train, garbage, [0, 1]):
        runs.append(h.make(method, h.cnn(), eval_every=1))
        runs[-1].train(each.train_stream, eval_streams=[each.test_stream])
    assert runs[0].records == runs[1].records
    assert h.same_logits(runs[0].model, runs[1].model, benchmark)


@pytest.mark.parametrize("step", [0, 8, 15])  # Before, and after, pruning.
@pytest.mark.parametrize("alone", [False, True])
def test_an_interrupted_experience_leaves_no_trace(step, alone):
    benchmark, runs = h.two_tasks(), []
    for breaks in False, True:
        stop = h.Interrupt()
        run = plugin_alone(stop) if alone else h.make(GRAPA, h.cnn(), plugins=[stop])
        run.train(benchmark.train_stream[0])
        if breaks:
            stop.step = step
            with pytest.raises(KeyboardInterrupt):
                run.train(benchmark.train_stream[1])
            assert run.model.subnetworks == {0: 0}
            assert h.same_logits(run.model, runs[0].model, benchmark, [0])
        torch.manual_seed(5)
        run.train(benchmark.train_stream[1])
        runs.append(run)
    assert h.same_logits(runs[0].model, runs[1].model, benchmark)
    assert runs[1].clock.train_iterations == runs[0].clock.train_iterations


@pytest.mark.parametrize("alone", [False, True])
def test_a_nan_loss_stops_the_run_and_names_the_learning_rate(alone):
    benchmark = h.two_tasks()
    strategy = h.make(h.quick, h.mlp(), h.sgd)
    if alone:
        plugins = [GRAPAPlugin(reuse=ReuseNone(), allocation=LinearDecay(3))]
        strategy = h.make(Naive, IsolatedModel(h.mlp()), h.sgd, plugins=plugins)
    strategy.train(benchmark.train_stream[0])
    expected = h.logits(strategy.model, benchmark, 0)
    strategy.optimizer.param_groups[0]["lr"] = 1e12
    with pytest.raises(IsolationError, match=r"NaN.*lr=1e\+12"):
        strategy.train(benchmark.train_stream[1])
    assert torch.equal(h.logits(strategy.model, benchmark, 0), expected)
    strategy.optimizer.param_groups[0]["lr"] = 0.03
    strategy.train(benchmark.train_stream[1])
    assert h.accuracy(strategy.model, benchmark, 1) == 1


def test_the_reported_size_counts_masks_and_private_state(tmp_path):
    model = h.trained(h.two_tasks(), h.mlp(), router=False).model
    usage, shared = model.usage(), 192 * 32 + 32 * 32
    heads, biases = (3 + 2) * 33, 64
    owned = sum(int((owner >= 0).sum()) for owner in model.ownership().values())
    assert math.isclose(usage.used_fraction, 0.4 + 0.6 * 0.4, abs_tol=1e-3)
    assert usage.used_params == owned + heads + 2 * biases
    initial = biases + 5 * 33
    numbers = shared + initial + heads + 2 * biases
    assert usage.stored_bytes == 4 * numbers + 2 * shared // 8
    assert usage.router_bytes == 0
    model.save(tmp_path / "m")
    header = int.from_bytes((tmp_path / "m").read_bytes()[:8], "little")
    assert (tmp_path / "m").stat().st_size == 8 + header + usage.stored_bytes
    assert f"{usage.stored_bytes:,} bytes" in str(usage)


@pytest.mark.parametrize(
    "method", [GRAPA, GRAPAPlus, RoutedAdaptCL, H2, GrowBrain, WSN]
)
def test_equal_seeds_give_equal_results(method):
    benchmark, runs = h.two_tasks(count=32), []
    for seed in 1, 1, 2:
        net = h.cnn()
        torch.manual_seed(seed)
        runs.append(h.trained(benchmark, net, method).model)
    assert h.same_logits(runs[0], runs[1], benchmark)
    assert not h.same_logits(runs[0], runs[2], benchmark)
