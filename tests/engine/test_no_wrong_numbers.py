"""What would otherwise go wrong without a word, or only after training."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import accuracy_metrics, loss_metrics
from avalanche.training import Naive
from torch import nn
from torch.nn import functional as F
from torch.utils.data import BatchSampler, SubsetRandomSampler, default_collate

from avalanche_isolation import (
    GRAPA,
    AdaptCL,
    GRAPAPlus,
    GRAPAPlusPlugin,
    IsolatedModel,
    IsolationError,
)
from avalanche_isolation.allocation import FixedRate
from avalanche_isolation.benchmarks import heterogeneous_benchmark
from avalanche_isolation.models import ResNet18, networks
from avalanche_isolation.routing import InputStatistics
from avalanche_isolation.training.isolation.forward import MISSED
from tests import helpers as h


def spoiled(value, count=64):
    train = [h.draw(i, (0, 1), count, seed=i) for i in range(2)]
    train[1][0][5, 0, 0, 0] = value
    return h.benchmark_of(
        train, [h.draw(i, (0, 1), 24, seed=9) for i in range(2)], [0, 1]
    )


class Cleans(nn.Sequential):
    def forward(self, x):
        return super().forward(x.nan_to_num().clamp(-9, 9))


@pytest.mark.parametrize("value", [1e30, 1e6, float("nan")])
def test_one_wild_input_that_the_network_copes_with_spoils_no_route(value):
    benchmark = spoiled(value)
    model = h.trained(benchmark, Cleans(*h.mlp()), GRAPA).model
    for index, experience in enumerate(benchmark.test_stream):
        x = h.tensors(experience)[0]
        x[0, 0, 0, 0] = float("nan")
        assert (model.route(x) == index).all()


def test_a_route_that_is_nan_takes_no_sample():
    benchmark = h.two_tasks(count=32)
    # Only a file of version 1 can hold one, and those have this router.
    model = h.trained(benchmark, h.mlp(), router=InputStatistics()).model
    model.predictor.store.subnetworks[1].route["blocks"][0]["mean"].fill_(float("nan"))
    assert (model.route(h.tensors(benchmark.test_stream[0])[0]) == 0).all()


def test_statistics_that_overflow_stop_the_first_epoch_and_are_not_frozen():
    epochs = []
    note = {
        "before_training_epoch": lambda _, s, **k: epochs.append(
            s.clock.train_exp_counter
        )
    }
    strategy = h.make(
        h.quick, h.cnn(), plugins=[type("Note", (SupervisedPlugin,), note)()]
    )
    with pytest.raises(IsolationError, match="NaN or infinite"):
        strategy.train(spoiled(1e22).train_stream)
    assert strategy.model.subnetworks == {0: 0}
    assert epochs.count(1) <= 1


@pytest.mark.parametrize(
    ("options", "undo"),
    [
        ({"method": h.quick, "allocation": FixedRate(0.9999)}, r"model\.forget\(0\)"),
        ({"method": AdaptCL, "alpha": 1e3, "optimizer": h.sgd}, "Start again"),
    ],
)
def test_a_task_at_chance_says_so(options, undo):
    benchmark = h.toy([(0, 1, 2)], count=48)
    with pytest.warns(UserWarning, match=f"no better than chance.*{undo}"):
        h.trained(benchmark, h.mlp(), **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*chance")
        h.trained(benchmark, h.mlp(), options["method"])


def test_the_loss_of_a_misrouted_sample_is_bounded():
    x, y = h.draw(0, (0, 1), 32)
    other = h.draw(1, (2, 3), 32)
    mixed = x[:8], torch.cat([y[:6], torch.tensor([2, 3])])
    benchmark = h.benchmark_of([(x, y), other], [mixed, other], [0, 0])
    strategy = h.trained(
        benchmark, h.mlp(), evaluator=h.evaluator(loss_metrics(stream=True))
    )
    (loss,) = strategy.eval(benchmark.test_stream[0]).values()
    right = F.cross_entropy(strategy.model(x[:6])[:, :2], y[:6], reduction="sum")
    assert loss == pytest.approx((right.item() + 2 * MISSED) / 8, rel=1e-4)


@pytest.mark.parametrize(
    "wrap", [nn.Sequential, partial(torch.compile, backend="eager")]
)
def test_a_wrapper_that_drops_the_labels_is_refused(wrap):
    benchmark = h.two_tasks(count=32)
    model = h.trained(benchmark, h.mlp()).model
    options = {
        "evaluator": h.evaluator(accuracy_metrics(stream=True)),
        "eval_mb_size": 24,
    }
    with pytest.raises(IsolationError, match="Avalanche gives it no task labels"):
        h.make(Naive, wrap(model), **options).eval(benchmark.test_stream)
    assert list(
        h.make(Naive, model, **options).eval(benchmark.test_stream).values()
    ) == [1]
    assert model(torch.randn(2, *h.IMAGE)).shape[0] == 2


def test_a_new_source_cannot_take_the_class_ids_of_an_old_label(tmp_path):
    def source(name, index, classes):
        x, y = h.draw(index, (0, 1), 40)
        images = (x.sigmoid() * 255).byte().movedim(1, 3).numpy()
        np.savez(tmp_path / name, x_train=images, y_train=y.numpy(), classes=classes)
        return partial(
            heterogeneous_benchmark, [tmp_path / f"{name}.npz"], image_size=8
        )

    strategy = h.trained(source("a", 0, ["ant", "bee"])(), h.mlp())
    new = source("b", 1, ["cat", "dog"])
    with pytest.raises(IsolationError, match=r"'ant' already.* first_label=1"):
        strategy.train(new().train_stream)
    strategy.train(new(first_label=1).train_stream)
    assert strategy.model.subnetworks == {0: 0, 1: 1}


def test_another_thread_gets_its_answer_in_every_callback():
    benchmark, answers = h.two_tasks(count=16), []
    strategy = h.make(h.quick, h.cnn(), train_epochs=2)
    strategy.train(benchmark.train_stream[0])
    expected = h.logits(strategy.model, benchmark, 0)

    def ask(*args, **kwargs):
        with ThreadPoolExecutor(1) as pool:
            answers.append(pool.submit(h.logits, strategy.model, benchmark, 0).result())

    names = [
        name for name in dir(SupervisedPlugin) if name.startswith(("before", "after"))
    ]
    strategy.plugins.insert(
        0, type("Asks", (SupervisedPlugin,), dict.fromkeys(names, ask))()
    )
    strategy.train(benchmark.train_stream[1])
    assert len(answers) > 20
    assert all(torch.equal(answer, expected) for answer in answers)


class MixUp(SupervisedPlugin):
    def before_forward(self, strategy, **kwargs):
        x, y = strategy.mb_x, F.one_hot(strategy.mb_y, 3).float()
        strategy.mbatch[:2] = [0.8 * each + 0.2 * each.roll(1, 0) for each in (x, y)]


def test_trials_work_with_a_loss_that_needs_a_plugins_targets():
    def soft(logits, y):
        return -(y * logits.log_softmax(1)).sum(1).mean()

    options = {"plugins": [MixUp()], "criterion": soft, "min_retention": 0.9}
    h.check_no_forgetting(h.make(GRAPA, h.mlp(), **options), h.two_tasks(count=48))


def test_an_optimizer_that_the_search_cannot_copy_is_refused_at_the_start():
    class Odd(torch.optim.SGD):
        def __init__(self, net, rate):
            super().__init__(net.parameters(), rate)

    benchmark, odd = h.toy([(0, 1)], count=32), partial(Odd, rate=0.1)
    with pytest.raises(IsolationError, match=r"the search needs.* GRAPAPlus"):
        h.trained(benchmark, h.mlp(), GRAPA, optimizer=odd, plugins=[h.Interrupt(0)])
    h.check_no_forgetting(h.make(GRAPAPlus, h.mlp(), odd, train_epochs=9), benchmark)


@pytest.mark.parametrize("kind", ["sampler", "batch_sampler"])
def test_a_sampler_and_a_collate_function_serve_the_loop_and_the_search(kind):
    def collate(rows):
        x, y, labels = default_collate([list(row) for row in rows])
        return x + 100, y, labels

    def note(layer, inputs):
        if torch.is_grad_enabled() and len(inputs[0]) > 4:  # The checks take four.
            seen.update(inputs[0][:, 0].round().tolist())

    x = torch.arange(60.0)[:, None].expand(60, 4)
    data, seen = (x, torch.arange(60) % 2), set()
    net = nn.Sequential(
        nn.Identity(), nn.BatchNorm1d(4), nn.Linear(4, 8), nn.Linear(8, 2)
    )
    net[0].register_forward_pre_hook(note)
    sampler = SubsetRandomSampler(range(30, 60))
    given = {kind: sampler if kind == "sampler" else BatchSampler(sampler, 15, False)}
    benchmark, watcher = (
        h.benchmark_of([data], [data], [0]),
        h.evaluator(accuracy_metrics(stream=True)),
    )
    strategy = h.make(GRAPA, net, eval_every=1, evaluator=watcher)
    strategy.train(benchmark.train_stream, collate_fn=collate, **given)
    assert seen == set(range(130, 160))


def test_arguments_of_train_that_would_be_ignored_are_refused():
    stream = h.two_tasks().train_stream
    with pytest.raises(IsolationError, match="batch_size: it would be ignored"):
        h.make(h.quick, h.mlp()).train(stream, batch_size=4)
    stock = h.make(Naive, IsolatedModel(h.mlp()), plugins=[GRAPAPlusPlugin()])
    with pytest.raises(IsolationError, match="collate_fn: Naive ignores it"):
        stock.train(stream, collate_fn=default_collate)


@pytest.mark.parametrize("width", [2, 4, 6, 8])
def test_a_narrow_resnet_has_the_gradients_of_a_contiguous_run(width, monkeypatch):
    torch.manual_seed(0)
    net, x = ResNet18(width).eval(), torch.randn(8, 3, 16, 16)
    monkeypatch.setattr(F, "relu", torch.tanh)  # Rounding could flip a ReLU.
    ours = torch.autograd.grad(net(x).square().sum(), list(net.parameters()))
    monkeypatch.setattr(networks, "_channels_last", lambda x: x)
    plain = torch.autograd.grad(net(x).square().sum(), list(net.parameters()))
    assert all(
        (a - b).norm() <= 1e-3 * b.norm() for a, b in zip(ours, plain, strict=True)
    )
    strided = [m for m in net.modules() if getattr(m, "stride", 0) == (2, 2)]
    assert {layer.kernel_size for layer in strided} == {(3, 3)}


def test_channels_last_is_left_off_where_its_kernel_is_faulty():
    net, layouts = h.cnn(), set()
    net[0] = nn.Conv2d(3, 12, 1, stride=2)
    net[0].register_forward_pre_hook(lambda _, x: layouts.add(x[0].is_contiguous()))
    with pytest.warns(UserWarning, match="channels_last is left off"):
        h.trained(h.toy([(0, 1)], count=32), net, channels_last=True)
    assert layouts == {True}


def test_classes_are_read_from_the_samples_if_a_transform_has_changed_them():
    x, y = h.draw(0, (5, 6), 32)
    benchmark = h.benchmark_of([(x, y)], [(x, y)], [0])
    y -= 5  # The experience still lists 5 and 6.
    model = h.trained(benchmark, h.mlp(), router=False).model
    assert torch.equal(model(x).argmax(1), y)
