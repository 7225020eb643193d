"""One clear error, before any training."""

import pickle
import subprocess
import sys

import pytest
import torch
from avalanche.training import Naive
from avalanche.training.plugins import EWCPlugin
from torch import nn

from avalanche_isolation import (
    GRAPA,
    AdaptCL,
    GRAPAPlugin,
    GRAPAPlus,
    IsolatedModel,
    IsolationError,
    RoutedAdaptCL,
)
from avalanche_isolation.allocation import FixedRate
from avalanche_isolation.training import H2, WSN, PackNetStar
from tests import helpers as h


def test_every_problem_is_listed_with_its_place():
    net = nn.Sequential(
        nn.Embedding(9, 4, max_norm=1), nn.LazyLinear(4), nn.Linear(4, 2)
    )
    options = {"head": "3", "budget": 2, "alpha": -1, "train_epochs": 0}
    with pytest.raises(IsolationError) as caught:
        GRAPA(model=net, optimizer=h.adam(h.mlp()), **options)
    error = pickle.loads(pickle.dumps(caught.value))
    places = ["0", "1", "head", "optimizer", "budget", "alpha", "train_epochs"]
    assert [problem.place for problem in error.problems] == places
    assert str(error).count("Fix: ") == 7


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (GRAPA, {"budget": 0}),
        (GRAPA, {"budget": float("nan")}),
        (GRAPA, {"min_retention": 60}),
        (GRAPA, {"post_prune_epochs": 3}),
        (GRAPA, {"post_prune_epochs": 0.5}),
        (GRAPA, {"reuse": "all"}),
        (GRAPA, {"allocation": FixedRate(), "beta": 2}),
        (GRAPAPlus, {"expected_tasks": 0}),
        (AdaptCL, {"alpha": "automatic"}),
        (RoutedAdaptCL, {"alpha": -1}),
        (H2, {"rate": [0.5, 1]}),
        (WSN, {"rate": "half"}),
        (PackNetStar, {"expected_tasks": True}),
    ],
)
def test_an_option_out_of_range_is_named(method, options):
    with pytest.raises(IsolationError) as caught:
        h.make(method, h.mlp(), **options)
    assert [problem.place for problem in caught.value.problems] == [next(iter(options))]


class Wordy(nn.Sequential):
    def forward(self, x):
        return str(super().forward(x))


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (lambda: nn.BatchNorm2d(3), "no linear or convolutional layer"),
        (lambda: nn.DataParallel(h.mlp()), "DataParallel hides"),
        (lambda: h.mlp(inputs=100), r"fails on a batch of shape \(4, 3, 8, 8\)"),
        (lambda: Wordy(*h.mlp()), "a str holds no tensor"),
    ],
)
def test_a_model_that_cannot_be_isolated(net, message):
    with pytest.raises(IsolationError, match=message):
        h.trained(h.two_tasks(), net())


def test_a_repeated_label_needs_the_router():
    benchmark = h.two_tasks(labels=[4, 4])
    strategy = h.make(h.quick, h.mlp(), router=False)
    with pytest.raises(IsolationError, match=r"label 4 is taken.*router=True"):
        strategy.train(benchmark.train_stream)
    assert strategy.clock.train_iterations == 3 * 6


def test_inputs_with_nan_are_refused():
    x, y = h.draw(0, (0, 1), 8)
    with pytest.raises(IsolationError, match="inputs: they hold NaN"):
        h.trained(h.benchmark_of([(x / 0, y)], [(x, y)], [0]))


def test_the_plugin_and_the_wrapper_need_each_other():
    benchmark, net = h.two_tasks(), h.mlp()
    with pytest.raises(IsolationError, match=r"IsolatedModel\(network\)"):
        h.trained(benchmark, net, Naive, plugins=[GRAPAPlugin()])
    with pytest.raises(IsolationError, match="no isolation plugin"):
        h.trained(benchmark, IsolatedModel(net), Naive)


def test_ewc_is_refused_and_the_callers_list_is_left_alone():
    plugins = [EWCPlugin(1.0)]
    with pytest.raises(IsolationError, match=r"EWCPlugin: .* remove it"):
        h.make(GRAPA, h.mlp(), plugins=plugins)
    assert len(plugins) == 1


def test_methods_that_share_differently_cannot_take_turns():
    benchmark = h.two_tasks()
    strategy = h.make(h.quick, h.mlp())
    strategy.train(benchmark.train_stream[0])
    with pytest.raises(IsolationError, match="keep that method"):
        h.make(AdaptCL, strategy.model).train(benchmark.train_stream[1])


@pytest.mark.parametrize("labels", [torch.zeros(3).long(), torch.zeros(2), "first"])
def test_bad_task_labels(labels):
    with pytest.raises(IsolationError, match=r"task label: .* one for each sample"):
        IsolatedModel(h.mlp())(torch.randn(2, *h.IMAGE), labels)


def test_importing_the_package_imports_neither_torch_nor_avalanche():
    code = "import sys, avalanche_isolation; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"False"
