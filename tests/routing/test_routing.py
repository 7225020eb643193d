"""Prediction without task labels."""

import warnings

import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.benchmarks.classic import cmnist
from avalanche.evaluation.metrics import accuracy_metrics
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_isolation import GRAPA, IsolationError, RoutedAdaptCL
from avalanche_isolation.routing import InputStatistics
from tests import helpers as h
from tests import zoo


def inputs(benchmark):
    x = [h.tensors(experience)[0] for experience in benchmark.test_stream]
    return torch.cat(x), torch.arange(len(x)).repeat_interleave(len(x[0]))


@pytest.mark.parametrize(
    ("net", "shape"),
    [
        (h.cnn, h.IMAGE),
        (h.mlp, (192,)),
        (lambda: h.mlp(700), (700,)),
        zoo.LIGHT["gru"],
        zoo.LIGHT["tied transformer"],
    ],
)
def test_each_sample_is_routed_alone(net, shape):
    benchmark = h.toy(shape=shape)
    model = h.trained(benchmark, net(), train_epochs=2).model
    x, expected = inputs(benchmark)
    order = torch.randperm(len(x))
    assert model.route(x).dtype == torch.long
    assert torch.equal(model.route(x[order]), expected[order])
    assert [int(model.route(row[None])) for row in x[::12]] == expected[::12].tolist()
    assert torch.equal(model.route_scores(x).argmax(1), expected)
    routed, told = model(x), model(x, expected)
    assert torch.equal(routed < -1e3, told < -1e3)  # It has only that task's classes.
    torch.testing.assert_close(model(x[::12]), routed[::12], atol=1e-2, rtol=1e-3)
    assert model.route(x[:0]).shape == (0,)


def test_one_rule_for_labels():
    benchmark = h.toy(labels=[5, 2, 5])
    model = h.trained(benchmark).model
    x, ids = inputs(benchmark)
    own = [model.export(index)(x) for index in range(3)]
    assert model.subnetworks == {0: 5, 1: 2, 2: 5}
    assert torch.equal(model(x, 2), own[1])  # Whatever the router thinks.
    shared = model(x, 5)
    for index in 0, 2:
        assert torch.equal(
            shared.argmax(1)[ids == index], own[index].argmax(1)[ids == index]
        )
    assert (shared[ids == 1, 2] > -1e3).all()  # Subnetwork 1 is no candidate.
    assert list(model(x, None)) == [2, 5]


def test_without_a_router_a_label_is_needed():
    benchmark = h.two_tasks()
    model = h.trained(benchmark, router=False).model
    with pytest.raises(IsolationError, match="give a task label"):
        model(inputs(benchmark)[0])


def test_an_input_of_another_kind_is_refused():
    model = h.trained(h.two_tasks()).model
    with pytest.raises(IsolationError, match=r"shape \(3, 8, 8\).*give a batch"):
        model(torch.randn(h.IMAGE))


@pytest.mark.parametrize("relabelled", [True, False])
def test_the_same_inputs_warn_only_under_new_labels(relabelled):
    first, (x, y) = h.draw(0, (0, 1, 2), 192), h.draw(0, (0, 1, 2), 192, seed=1)
    pairs = [first, (x, (y + relabelled) % 3)]
    benchmark = h.benchmark_of(pairs, pairs, [0, 0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = h.trained(benchmark).model
    assert any("cannot tell" in str(w.message) for w in caught) == relabelled
    if not relabelled:  # A task that comes back is answered by either subnetwork.
        assert h.accuracy(model, benchmark, 0) == 1


@pytest.mark.parametrize("classes", [2, 10])
def test_input_statistics_of_colour_images_take_under_100_kb(classes):
    x = torch.randn(1200, 3, 32, 32)
    router = InputStatistics()
    kind = {"name": "image", "size": 3}
    fit = router.fit(router.features(kind, None)(x), torch.arange(1200) % classes, kind)
    assert 50_000 < sum(t.nbytes for block in fit for t in block.values()) < 100_000


class Digits(TensorDataset):
    """The bundled digits in the shape of torchvision's MNIST."""

    def __init__(self, rows):
        digits = load_digits()
        x = torch.tensor(digits.images[rows], dtype=torch.float32)[:, None] / 16
        self.targets = digits.target[rows].tolist()
        super().__init__(
            torch.nn.functional.interpolate(x, 28), torch.tensor(self.targets)
        )


@pytest.mark.slow
@pytest.mark.parametrize("method", [GRAPA, RoutedAdaptCL])
@pytest.mark.parametrize("stream", ["SplitMNIST", "PermutedMNIST"])
def test_avalanches_own_streams_without_task_ids(stream, method, monkeypatch):
    splits = Digits(slice(900)), Digits(slice(1500, None))
    monkeypatch.setattr(cmnist, "get_mnist_dataset", lambda root: splits)
    plain = {"train_transform": None, "eval_transform": None, "seed": 0}
    benchmark = getattr(cmnist, stream)(5 if "Split" in stream else 2, **plain)
    watcher = h.evaluator(accuracy_metrics(stream=True))
    strategy = h.trained(
        benchmark, h.mlp(784, 64), method, evaluator=watcher, train_epochs=6
    )
    results = strategy.eval(benchmark.test_stream)
    assert set(strategy.model.subnetworks.values()) == {0}
    assert results["Top1_Acc_Stream/eval_phase/test_stream/Task000"] > 0.8


def test_a_class_incremental_stream_with_shuffled_class_ids():
    benchmark = nc_benchmark(
        Digits(slice(600)), Digits(slice(1500, None)), 5, task_labels=False, seed=1
    )
    model = h.trained(benchmark, h.mlp(784), train_epochs=2).model
    x, y = Digits(slice(1500, None)).tensors
    assert (model(x).argmax(1) == y).float().mean() > 0.75


def test_a_signal_is_routed_at_any_length():
    net = nn.Sequential(
        nn.Conv1d(2, 8, 3),
        nn.ReLU(),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.Linear(8, 3),
    )
    time = torch.arange(64.0)
    clips = [
        ((time * pace + 9 * torch.rand(64, 2, 1)).sin() * pace, torch.arange(64) % 2)
        for pace in (1, 3)
    ]
    model = h.trained(h.benchmark_of(clips, clips, [0, 0]), net, train_epochs=1).model
    for index, (x, _) in enumerate(clips):
        assert (model.route(x[..., :56]) == index).all()
