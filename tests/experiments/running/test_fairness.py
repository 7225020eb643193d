"""Avalanche's strategies and the user's own, beside this package's."""

import numpy as np
import pytest
import torch
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.training import DER, ER_ACE, Naive
from torch import nn

from avalanche_isolation.benchmarks import heterogeneous_benchmark
from avalanche_isolation.experiments import load_runs
from avalanche_isolation.experiments.running.fairness import treat_equally
from tests.experiments.helpers import DOMAINS, MODEL, STREAM, TINY, cells, run

pytestmark = pytest.mark.slow
BASE = TINY + STREAM + MODEL
OWN = """
import torch
from functools import partial
from avalanche.training import Naive
from avalanche_isolation.training import NormCalibrationPlugin

class Plain(Naive):
    pass

class Careful(Naive):
    def __init__(self, *, plugins, **kwargs):
        super().__init__(plugins=[NormCalibrationPlugin(), *plugins], **kwargs)

    def make_optimizer(self, **kwargs):
        super().make_optimizer(reset_optimizer_state=True)

class Overflowing(Naive):
    def forward(self):
        return super().forward() * (1 if self.is_training else torch.inf)

def deaf(*, plugins, **kwargs):
    return Naive(**kwargs)

stock = partial(Naive)
"""


@pytest.fixture(autouse=True)
def own(tmp_path):
    (tmp_path / "own.py").write_text(OWN)


def results(folder):
    return [run.result for run in load_runs(folder / "out")]


def test_every_method_gets_fresh_momentum_and_measured_norms(tmp_path):
    methods = """methods = [
        "own.py:Careful",
        "avalanche.training:Naive",
        "own.py:Plain",
    ]"""
    text = TINY + DOMAINS + 'models = ["cnn8"]\n' + methods
    assert run(tmp_path, text).status == 0
    careful, stock, plain = results(tmp_path)
    assert stock.matrix == plain.matrix == careful.matrix


def test_short_training_does_not_cost_a_stock_strategy_its_norms(tmp_path):
    sweep = "sweep = {batch_statistics = [false, true]}"
    method = f'methods = [{{name = "avalanche.training:Naive", {sweep}}}]'
    text = "epochs = 2\nlr = 0.01\ntrain_limit = 384\ntest_limit = 192\n" + DOMAINS
    assert run(tmp_path, text + method).status == 0
    stored, by_batch = (result.matrix[-1][-1] for result in results(tmp_path))
    assert stored > by_batch - 7 > 50


@pytest.mark.parametrize("kind", [DER, ER_ACE])
def test_norms_are_measured_on_replayed_samples_too(kind):
    """The first domain is black and the second white, so the mean tells the mix."""
    labels = [0, 1] * 16
    shades = [[(np.full((8, 8), v, np.uint8), y) for y in labels] for v in (0, 255)]
    benchmark = heterogeneous_benchmark(
        [(s, s) for s in shades], scenario="domain", image_size=8
    )
    net = nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(192, 2))
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    strategy = kind(model=net, optimizer=optimizer, train_mb_size=16, evaluator=None)
    treat_equally(strategy)
    torch.manual_seed(0)
    strategy.train(benchmark.train_stream)
    black, white = (float(e.dataset[0][0].mean()) for e in benchmark.train_stream)
    whiteness = (float(net[0].running_mean[0]) - black) / (white - black)
    assert 0.6 < whiteness < 0.9  # Half of a batch is new, and half of the buffer.


def test_an_online_baseline_s_norms_are_those_of_its_newest_batches():
    benchmark = heterogeneous_benchmark(
        ["digits"], scenario="class", image_size=8, train_limit=32
    )
    net = nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(192, 10))
    net[0].running_mean.fill_(50)  # Two steps leave it far behind.
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    strategy = Naive(model=net, optimizer=optimizer, train_mb_size=16, evaluator=None)
    treat_equally(strategy, online=True)
    strategy.train(split_online_stream(benchmark.train_stream, 16))
    x = torch.stack([row[0] for row in benchmark.train_stream[0].dataset])
    torch.testing.assert_close(net[0].running_mean, x.mean((0, 2, 3)))


def test_der_stores_the_logits_of_measured_norms():
    benchmark = heterogeneous_benchmark(
        ["digits"], scenario="class", image_size=8, train_limit=32
    )
    net = nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(192, 10))
    net[0].running_mean.fill_(50)  # Two steps leave it far behind.
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    strategy = DER(model=net, optimizer=optimizer, train_mb_size=16, evaluator=None)
    treat_equally(strategy)
    torch.manual_seed(0)
    strategy.train(benchmark.train_stream[0])
    x, _, _, stored = strategy.storage_policy.buffer.eval()[0]
    assert torch.allclose(stored, net.eval()(x[None])[0], atol=0.5)


def test_a_method_that_is_treated_differently_says_so(tmp_path):
    methods = """methods = [
        "own.py:Plain",
        "own.py:stock",
        {name = "avalanche.training:MER", n_inner_steps = 1},
    ]"""
    assert run(tmp_path, BASE + methods, "--epochs", 1).status == 0
    plain, stock, meta = (" ".join(r.warnings) for r in results(tmp_path))
    assert "One head serves all its tasks" in plain
    assert stock == ""
    assert "its learning rate stayed constant" in meta


def test_a_diverged_method_fails_and_cannot_win(tmp_path):
    method = """optimizer = "sgd"
        methods = [{name = "ewc", lr = 0.1, tune = {ewc_lambda = [1e30, 1]}}]"""
    ended = run(tmp_path, BASE + method)
    assert ended.status == 1
    assert "ewc_lambda=1e+30: the method diverged: its loss" in ended.err
    (only,) = load_runs(tmp_path / "out")
    assert only.group.chosen == {"ewc_lambda": 1}
    assert only.group.tuning[0]["acc"] is None
    assert len(cells(tmp_path / "out")) == 2


def test_infinite_outputs_fail_the_cell(tmp_path):
    ended = run(tmp_path, BASE + 'methods = ["own.py:Overflowing"]')
    assert ended.status == 1
    assert "its outputs for experience 0 are NaN or infinite" in ended.err
    assert not cells(tmp_path / "out")


def test_what_cannot_run_is_refused_before_any_training(tmp_path):
    methods = """methods = [
        "naive",
        "avalanche.training:DER",
        "avalanche.training:JointTraining",
        "avalanche.training:BiC",
        {name = "avalanche.training:LFL", lambda_e = 1.0},
        "own.py:deaf",
    ]"""
    ended = run(tmp_path, BASE + methods)
    assert ended.status == 2
    for expected in [
        "5 problems",
        'scenario = "class" or "domain"',
        "avalanche.training:Cumulative",
        "BiC only supported for Class",
        "NotImplementedError: BaseModel.get_features",
        "deaf: plugins: the strategy drops",
    ]:
        assert expected in ended.err
    assert not (tmp_path / "out").exists()


def test_the_stored_size_counts_replayed_samples(tmp_path):
    methods = """methods = [
        "avalanche.training:Naive",
        {name = "replay", mem_size = 30},
        {name = "der++", mem_size = 40},
        {name = "avalanche.training:AGEM", patterns_per_exp = 8, sample_size = 8},
        "avalanche.training:Cumulative",
    ]"""
    assert run(tmp_path, TINY + DOMAINS + MODEL + methods, "--epochs", 1).status == 0
    naive, *others = results(tmp_path)
    sample, logits = 3 * 8 * 8 + 8 + 8, 4 * 10
    expected = [30 * sample, 40 * (sample + logits), 24 * sample, 3 * 128 * sample]
    assert [r.stored_bytes - naive.stored_bytes for r in others] == expected


def test_calibration_and_unknown_inputs_are_measured(tmp_path):
    text = TINY + DOMAINS + MODEL + 'methods = ["grapa-plus", "naive"]\n'
    assert run(tmp_path, "unknown_inputs = true\n" + text).status == 0
    ours, naive = results(tmp_path)
    assert ours.unknown_auroc > 0.75 and naive.unknown_auroc is None
    assert 0 < ours.calibration_error < 1 and 0 < naive.calibration_error < 1
