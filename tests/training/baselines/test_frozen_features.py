"""The classifiers that keep statistics of a frozen network's features."""

from functools import partial

import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch import nn

from avalanche_isolation import IsolationError
from avalanche_isolation.subnets.io import files
from avalanche_isolation.training.baselines import NearestMean, RanPAC, StreamingLDA
from tests import helpers as h
from tests.routing.test_class_statistics import overlapping, split


def said(method, x, net=None, benchmark=None):
    strategy = h.trained(benchmark or split(), net or nn.Linear(24, 6), method)
    return strategy.model.eval()(x).argmax(1)


def test_streaming_lda_equals_lda_on_everything_at_once():
    x, y = overlapping(300, 1)
    expected = LinearDiscriminantAnalysis().fit(*overlapping(900, 0)).predict(x)
    assert said(partial(StreamingLDA, shrinkage=1e-5), x).tolist() == expected.tolist()
    by_means = (said(NearestMean, x) == y).float().mean()
    assert 0.3 < by_means < (torch.tensor(expected) == y).float().mean() - 0.1


def test_ranpac_separates_what_no_linear_classifier_can():
    x = torch.randn(400, 2, generator=torch.Generator().manual_seed(0))
    y = (x.prod(1) > 0).long()
    benchmark = h.benchmark_of(
        [(x[:200], y[:200]), (x[200:], y[200:])], [(x, y)] * 2, [0, 0]
    )
    ranpac = partial(RanPAC, expansion=64, adapt=False)
    assert (said(ranpac, x, nn.Linear(2, 2), benchmark) == y).float().mean() > 0.9
    for linear in StreamingLDA, partial(RanPAC, expansion=0, adapt=False):
        assert (said(linear, x, nn.Linear(2, 2), benchmark) == y).float().mean() < 0.7


def test_ranpac_adapts_to_the_first_experience_alone_and_resumes(tmp_path):
    def build():
        net = nn.Sequential(h.mlp(24)[:-1], nn.BatchNorm1d(32), nn.Linear(32, 6))
        return net, h.make(RanPAC, net, expansion=64, train_epochs=1)

    (net, strategy), stream, states = build(), split().train_stream, []
    for index in range(3):
        states.append(torch.cat([t.flatten() for t in net.state_dict().values()]))
        strategy.train(stream[index])
    assert not torch.equal(states[0], states[1]) and torch.equal(states[1], states[2])
    assert not net[1].running_mean.any() and (net[1].running_var == 1).all()
    strategy.save(tmp_path / "run")
    (resumed := build()[1]).restore(tmp_path / "run")
    x = overlapping(20, 1)[0]
    assert torch.equal(resumed.model.eval()(x), strategy.model.eval()(x))


@pytest.mark.parametrize(
    ("method", "name", "own"),
    [
        (NearestMean, "NearestMean", []),
        (StreamingLDA, "StreamingLDA", ["products"]),
        (partial(RanPAC, expansion=8), "RanPAC", ["gram", "penalty", "projection"]),
    ],
)
def test_a_file_keeps_its_keys_and_restores_after_an_evaluation(
    method, name, own, tmp_path
):
    strategy = h.trained(split(), nn.Linear(24, 6), method)
    strategy.save(tmp_path / "run")
    saved = files.read(tmp_path / "run")["baseline"]
    keys = {f"statistics.{key}" for key in ("counts", "sums", *own)}
    assert saved["method"] == name
    assert set(saved["state"]) == keys | {"network.weight", "network.bias"}

    resumed, x = h.make(method, nn.Linear(24, 6)), overlapping(20, 1)[0]
    resumed.eval(split().test_stream)
    resumed.restore(tmp_path / "run")
    assert torch.equal(resumed.model.eval()(x), strategy.model.eval()(x))


def test_task_labels_are_refused():
    with pytest.raises(IsolationError, match="one label space"):
        h.trained(h.two_tasks(), h.mlp(), NearestMean)
