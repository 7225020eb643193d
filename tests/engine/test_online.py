"""Online streams: an open task, boundaries told or found, and tasks that return."""

import copy
import warnings
from functools import cache, partial

import pytest
import torch
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.evaluation.metrics import MAC_metrics
from avalanche.training import Naive
from torch import nn

from avalanche_isolation import (
    GRAPA,
    Graft,
    GRAPAPlus,
    GRAPAPlusPlugin,
    IsolatedModel,
    IsolationError,
    RoutedAdaptCL,
)
from avalanche_isolation.benchmarks import online_stream
from avalanche_isolation.engine.online import window
from avalanche_isolation.engine.online.detector import ChangeDetector
from avalanche_isolation.evaluation.metrics import AccuracyMatrix, RoutingAccuracy
from avalanche_isolation.evaluation.timeline import Timeline
from avalanche_isolation.subnets.io import files
from avalanche_isolation.training import LoRA, SupSup
from avalanche_isolation.training.baselines import FineTuning
from tests import helpers as h

SHAPE, COUNT = (12,), 320


def draw(task, classes=(0, 1, 2), count=COUNT, seed=0):
    return h.draw(task, classes, count, SHAPE, seed=seed)


def parts(pairs, told=False, labels=None, size=32):
    benchmark = h.benchmark_of(pairs, pairs, labels or [0] * len(pairs))
    stream = benchmark.train_stream
    return split_online_stream(stream, size, access_task_boundaries=told, seed=0)


def build(method=GRAPAPlus, **options):
    defaults = {"train_epochs": 1, "train_mb_size": 32, "evaluator": None}
    net = h.mlp(12, 48)
    return h.make(method, net, partial(h.adam, lr=2e-2), **defaults | options)


def score(model, pair):
    return float((model.eval()(pair[0]).argmax(1) == pair[1]).float().mean())


@cache
def three():
    return [draw(task, seed=task) for task in range(3)]


@pytest.mark.parametrize("method", [GRAPAPlus, RoutedAdaptCL, Graft, LoRA, SupSup])
def test_boundaries_are_found_and_the_open_task_answers(method):
    strategy = build(method)
    strategy.train(parts(three()))
    model = strategy.model
    assert len(model.subnetworks) == 2
    assert all(
        0 < found - true <= 160
        for found, true in zip(strategy.boundaries, (320, 640), strict=True)
    )
    assert min(score(model, pair) for pair in three()) > 0.9
    before = model.export(0)(three()[0][0])
    strategy.finish()
    assert len(model.subnetworks) == len(strategy.records) == 3
    assert min(score(model, pair) for pair in three()) > 0.9
    assert torch.equal(model.export(0)(three()[0][0]), before)


def test_told_boundaries_and_labels_need_no_router():
    strategy = build(router=False)
    strategy.train(parts(three(), told=True, labels=[0, 1, 2]))
    strategy.finish()
    assert strategy.boundaries == [320, 640]
    for label, (x, y) in enumerate(three()):
        assert (strategy.model(x, label).argmax(1) == y).float().mean() > 0.9


@pytest.mark.parametrize("told", [False, True])
def test_a_task_that_returns_costs_nothing(told):
    strategy = build()
    strategy.train(parts([*three()[:2], draw(0, seed=5), draw(1, seed=6)], told))
    strategy.finish()
    assert len(strategy.model.subnetworks) == 2 and len(strategy.boundaries) == 3


def test_new_classes_end_a_task_and_leave_no_trace_in_it():
    x, y = draw(0, (0, 1, 2, 3), 640)
    strategy = build()
    strategy.train(parts([(x[y < 2], y[y < 2]), (x[y > 1], y[y > 1])], size=10))
    strategy.finish()
    assert strategy.model.export(0)(x).shape[1] == 2
    assert score(strategy.model, (x, y)) > 0.9


def test_new_labels_for_the_same_inputs_show_in_the_error():
    x, y = draw(0, count=640)
    strategy = build()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        strategy.train(parts([(x, y), (x[:320], (y[:320] + 1) % 3)]))
        strategy.finish()
    assert len(strategy.boundaries) == 1 and len(strategy.model.subnetworks) == 2


def test_a_class_that_comes_late_widens_the_head():
    x, y = draw(0, (0, 1, 7), 600)
    order = torch.cat([(y < 7).nonzero()[:64, 0], torch.randperm(600)])
    stream = h.benchmark_of([(x[order], y[order])], [(x, y)], [0]).train_stream
    strategy = build()
    strategy.train(
        split_online_stream(stream, 32, shuffle=False, access_task_boundaries=True)
    )
    strategy.finish()
    assert score(strategy.model, (x, y)) > 0.95


def test_one_dataset_raises_no_alarm_that_is_confirmed():
    generator = torch.Generator().manual_seed(0)
    mixing = torch.randn(3, 40, generator=generator)  # Few factors, as in photos.
    rows = torch.randn(20_000, 3, generator=generator) @ mixing
    detector, batches = ChangeDetector(), iter(rows.split(32))
    for batch in batches:
        if detector.alarm(batch, []):
            batch = torch.cat([next(batches, batch) for _ in range(4)])
            assert not detector.confirms(batch, [], 0.0)
        detector.add(batch, [], len(batch))
    assert detector.alarm(rows[:32] + rows.std(0), [])


@pytest.mark.parametrize("method", [GRAPAPlus, RoutedAdaptCL, Graft])
def test_a_run_is_saved_in_the_middle_of_a_task_without_samples(method, tmp_path):
    stream, (x, _) = list(parts(three()[:2])), three()[1]
    strategy = build(method)
    strategy.train(stream[:17])
    strategy.save(tmp_path / "run")
    stored = files.flatten(files.read(tmp_path / "run"))[1].values()
    numbers = torch.cat([t.flatten() for t in stored if t.dtype == torch.float32])
    assert torch.isin(x, numbers).float().mean() < 0.01
    resumed, closed = build(method), build(method)
    closed.restore(tmp_path / "run")
    closed.finish()
    assert score(closed.model, three()[1]) > 0.8
    resumed.restore(tmp_path / "run")
    assert torch.equal(resumed.model.eval()(x), strategy.model.eval()(x))
    for each in strategy, resumed:
        torch.manual_seed(0)
        each.train(stream[17:])
    if method is not Graft:  # It measures the sizes of its gradients afresh.
        one, other = (s.model.predictor.run(1, x) for s in (strategy, resumed))
        assert torch.equal(one, other)
    resumed.finish()
    assert min(score(resumed.model, pair) for pair in three()[:2]) > 0.9


def test_evaluating_and_an_interruption_lose_nothing():
    stream, x = list(parts(three()[:1])), three()[0][0]
    outputs = []
    for disturbed in False, True:
        torch.manual_seed(0)
        strategy = build(plugins=[interrupt := h.Interrupt()])
        strategy.train(stream[:5])
        if disturbed:
            strategy.model(x)
            assert not copy.deepcopy(strategy.model).subnetworks
        strategy.train(stream[5:])
        outputs.append(strategy.model.eval()(x))
    assert torch.equal(*outputs)
    interrupt.step = 0
    with pytest.raises(KeyboardInterrupt):
        strategy.train(stream[0])
    with pytest.raises(IsolationError, match="after finish"):
        strategy.model.forget(0)
    strategy.finish()
    assert score(strategy.model, three()[0]) > 0.9


def test_the_plugin_takes_a_stream_and_then_a_whole_experience():
    net, plugin = IsolatedModel(h.mlp(12, 48)), GRAPAPlusPlugin()
    strategy = h.make(Naive, net, plugins=[plugin], criterion=nn.CrossEntropyLoss())
    strategy.train(list(parts(three()[:1])))
    strategy.train(h.benchmark_of(three()[1:2], three()[1:2], [0]).train_stream)
    assert [record.subnetwork for record in plugin.records] == [0, 1]
    assert min(score(net, pair) for pair in three()[:2]) > 0.9


def test_the_window_is_bounded():
    held = window.Window(torch.device("cpu"))
    for _ in range(300):
        held.add((torch.zeros(10, 2), torch.zeros(10)))
    assert sum(len(y) for _, y in held.batches(64)) == len(held) == 1030


@pytest.mark.parametrize(
    ("strategy", "remedy"),
    [
        (partial(build, GRAPA), "use GRAPAPlus"),
        (partial(build, router=False), "router=True"),
    ],
)
def test_what_cannot_take_an_online_stream_names_what_can(strategy, remedy):
    with pytest.raises(IsolationError, match=remedy):
        strategy().train(parts(three()))


def test_mac_counts_the_task_that_is_still_open():
    watching = h.evaluator(*MAC_metrics(experience=True))
    strategy = build(evaluator=watching)
    strategy.train(parts(three()[:1]))
    results = strategy.eval(h.benchmark_of(three()[:1], three()[:1], [0]).test_stream)
    assert list(results.values()) == [12 * 48 + 48 * 48 + 48 * 3]


def test_metrics_follow_the_samples_and_know_whose_a_subnetwork_is():
    benchmark = h.benchmark_of(three(), three(), [0, 0, 0])
    matrix, routing = AccuracyMatrix(), RoutingAccuracy()
    strategy = build(evaluator=h.evaluator(matrix, routing))
    stream = online_stream(benchmark.train_stream)
    for start in range(0, 30, 5):
        strategy.train(stream[start : start + 5])
        strategy.eval(benchmark.test_stream)
    strategy.finish()
    scores = strategy.eval(benchmark.test_stream)
    timeline = matrix.timeline()
    assert timeline.samples == list(range(160, 961, 160))
    assert timeline.boundaries == [320, 640] and len(timeline.detected) == 2
    assert timeline.detected == strategy.boundaries
    assert timeline.accuracies[1][1] < 60 < 90 < timeline.accuracies[3][1]
    assert timeline.accuracies[-1] == pytest.approx(100 * matrix.result()[-1])
    assert scores["Routing_Acc/eval_phase/test_stream"] > 0.9


def test_a_delay_is_that_of_the_first_change_before_the_next_boundary():
    timeline = Timeline(boundaries=[100, 200, 300], detected=[90, 120, 150, 310])
    assert timeline.delays() == [20, None, 10] and timeline.delays(20)[0] == -10


@pytest.mark.parametrize("options", [{"blur": 1000}, {"stray": 0.1}])
def test_a_gradual_change_or_strays_cost_no_subnetwork(options):
    pairs = [draw(task, count=1600, seed=task) for task in range(2)]
    strategy = build()
    whole = h.benchmark_of(pairs, pairs, [0, 0]).train_stream
    strategy.train(online_stream(whole, **options))
    strategy.finish()
    assert len(strategy.model.subnetworks) == 2
    assert min(score(strategy.model, pair) for pair in pairs) > 0.9


def test_the_end_of_a_gradual_change_is_no_further_change():
    generator, detector = (
        torch.Generator().manual_seed(0),
        ChangeDetector(drifting=True),
    )
    for seen in range(0, 4000, 32):
        old = torch.rand(32, 1, generator=generator) < 0.45 - seen / 3000
        rows = torch.randn(32, 40, generator=generator) + 6 * old
        read = rows[:count] if (count := detector.wanted(32)) else None
        assert seen < 1504 or not detector.alarm(read, [])
        detector.add(read, [], 32)


def test_the_detector_reads_a_quarter_of_a_known_task():
    detector = ChangeDetector()
    detector.add(torch.randn(64, 4), [], 64)
    for size in 1, 10, 64:
        assert abs(sum(detector.wanted(size) for _ in range(640 // size)) - 160) <= 10


def test_fine_tuning_keeps_its_momentum_across_parts():
    strategy = build(FineTuning, shared_head=True)
    strategy.train(list(parts(three()[:1])))
    assert {int(state["step"]) for state in strategy.optimizer.state.values()} == {10}


def test_a_short_task_is_not_judged_by_its_errors_before_it_learned():
    strategy = build(train_epochs=3)
    strategy.train(parts([draw(0, count=180)], size=180))
    strategy.finish()
    assert strategy.records[0].base_accuracy > 0.8


@pytest.mark.parametrize("batches", [6, 18], ids=["first task", "second task"])
def test_an_open_task_is_exported_as_it_stands(batches):
    strategy = build()
    strategy.train(list(parts(three()))[:batches])
    model, (x, y) = strategy.model.eval(), three()[batches // 10]
    assert model.open_subnetwork == batches // 10
    for exported in model.export(), model.export(model.open_subnetwork):
        assert (exported(x).argmax(1) == y).float().mean() > 0.9
    torch.testing.assert_close(model.export()(x), model(x))
