"""Users' usual training set-ups keep old tasks exact."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from avalanche.benchmarks import benchmark_with_validation_stream
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import accuracy_metrics, loss_metrics
from avalanche.training.plugins import (
    EarlyStoppingPlugin,
    LRSchedulerPlugin,
    LwFPlugin,
    ReplayPlugin,
)
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler

from avalanche_isolation import GRAPA, GRAPAPlus, RoutedAdaptCL
from avalanche_isolation.subnets import Classification
from avalanche_isolation.subnets.store import cache
from tests import helpers as h

methods = pytest.mark.parametrize(
    "method",
    [
        pytest.param(partial(GRAPA, min_retention=0.9), id="GRAPA"),
        GRAPAPlus,
        pytest.param(RoutedAdaptCL, marks=pytest.mark.slow),
    ],
)


def metrics():
    kinds = {"experience": True, "stream": True}
    return h.evaluator(accuracy_metrics(**kinds), loss_metrics(**kinds))


@methods
def test_parameter_groups(method):
    def grouped(net):
        groups = [{"params": net[:8].parameters()}, {"params": net[8].parameters()}]
        groups[1] |= {"lr": 0.03, "weight_decay": 0}
        return torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1)

    net = h.cnn()
    strategy = h.make(method, net, grouped)
    h.check_no_forgetting(strategy, h.toy())
    body, head = (group["params"] for group in strategy.optimizer.param_groups)
    assert [id(p) for p in head] == [id(p) for p in net[8].parameters()]
    assert len(body) == 8


class Rates(SupervisedPlugin):
    def __init__(self):
        self.seen = []

    def before_training_epoch(self, strategy, **kwargs):
        self.seen.append(strategy.optimizer.param_groups[0]["lr"])


@methods
@pytest.mark.parametrize("metric", [None, "train_loss", "val_loss"])
def test_schedulers_restart_for_each_task(method, metric):
    net, rates, benchmark = h.cnn(), Rates(), h.two_tasks()
    optimizer = h.adam(net)
    scheduler = lr_scheduler.StepLR(optimizer, 2, 0.5)
    if metric:  # Nothing counts as better than the first value.
        options = {"threshold": 1e9, "threshold_mode": "abs", "patience": 0}
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, **options)
    plugins = [LRSchedulerPlugin(scheduler, metric=metric), rates]
    strategy = h.make(
        method, net, lambda _: optimizer, plugins=plugins, eval_every=1, train_epochs=4
    )
    h.check_no_forgetting(strategy, benchmark)
    expected = [0.01, 0.01, 0.005, 0.0025 if metric else 0.005]
    assert rates.seen == pytest.approx(expected * 2)


@methods
@pytest.mark.parametrize("metric", ["Top1_Acc_Stream", "Top1_Acc_Exp"])
@pytest.mark.filterwarnings("ignore:Metric .* is not computed yet")
def test_early_stopping_on_an_easy_task_and_then_a_hard_one(method, metric):
    tasks = [(0, (0, 1), 0.1), (1, tuple(range(8)), 1.5)]
    train = [h.draw(i, classes, 160, noise=noise) for i, classes, noise in tasks]
    test = [h.draw(i, classes, 80, noise=noise, seed=1) for i, classes, noise in tasks]
    benchmark = h.benchmark_of(train, test, [0, 1])
    strategy = h.make(
        method,
        h.cnn(),
        partial(h.adam, lr=2e-3),
        plugins=[EarlyStoppingPlugin(2, "test_stream", metric)],
        evaluator=metrics(),
        eval_every=1,
        train_epochs=30,
    )
    epochs = []
    for index, experience in enumerate(benchmark.train_stream):
        watched = [benchmark.test_stream[index], benchmark.test_stream[0]]
        strategy.train(experience, [watched if "Exp" in metric else watched[:1]])
        epochs.append(strategy.clock.train_exp_epochs)
        assert h.accuracy(strategy.model, benchmark, index) > 0.9
    assert 2 < epochs[0] < epochs[1] < 30
    assert strategy.model.usage().tasks[0].owned < 0.8 * 6468  # It was pruned.


class Stop(SupervisedPlugin):
    def after_training_iteration(self, strategy, **kwargs):
        if strategy.clock.train_iterations == 15:  # In the first task's last epoch.
            strategy.stop_training()


def test_a_stop_in_the_last_epoch_does_not_skip_the_next_experience():
    strategy = h.trained(h.two_tasks(), plugins=[Stop()])
    assert strategy.clock.train_iterations == 16 + 18


@pytest.mark.parametrize("labels", [[0, 1], [0, 0]])
def test_periodic_evaluation_sees_the_task_in_training(labels):
    benchmark = h.two_tasks(labels=labels)
    strategy = h.make(h.quick, h.cnn(), evaluator=metrics(), eval_every=1)
    strategy.train(benchmark.train_stream, [benchmark.test_stream])
    curves = strategy.evaluator.get_all_metrics()
    for index, label in enumerate(labels):
        key = f"Top1_Acc_Exp/eval_phase/test_stream/Task{label:03}/Exp{index:03}"
        assert curves[key][1][-1] == 1
    assert curves[key][1][3] < 0.8  # Before its own experience.


@methods
def test_a_validation_stream_that_drops_task_labels(method):
    benchmark = h.two_tasks(count=128)
    split = benchmark_with_validation_stream(benchmark, 0.25, shuffle=True)
    strategy = h.make(method, h.cnn(), router=False, evaluator=metrics(), eval_every=2)
    strategy.train(split.train_stream, [split.valid_stream])
    results = strategy.eval(split.valid_stream)
    assert strategy.model.subnetworks == {0: 0, 1: 1}
    assert results["Top1_Acc_Stream/eval_phase/valid_stream"] > 0.95


class Mixer(SupervisedPlugin):
    """Adds the previous experience's samples, some batches holding nothing else."""

    previous = None

    def after_train_dataset_adaptation(self, strategy, **kwargs):
        own = strategy.adapted_dataset
        if self.previous is not None:
            strategy.adapted_dataset = self.previous.concat(own)
        self.previous = own

    def before_training_iteration(self, strategy, **kwargs):
        keeps = {1: 0, 2: 1}.get(strategy.clock.train_epoch_iterations)
        own = strategy.mb_task_id == strategy.experience.task_label
        if keeps is not None and not own.all():
            rows = ~own | (own.cumsum(0) <= keeps)
            strategy.mbatch = [part[rows] for part in strategy.mbatch]


@methods
@pytest.mark.parametrize("plugin", [partial(ReplayPlugin, 32), Mixer, LwFPlugin])
def test_plugins_that_bring_in_old_tasks(method, plugin):
    h.check_no_forgetting(h.make(method, h.cnn(), plugins=[plugin()]), h.two_tasks())


def test_replay_on_a_class_incremental_stream():
    benchmark = h.toy([(2, 3), (0, 1)], [0, 0])
    h.check_no_forgetting(h.make(GRAPA, h.cnn(), plugins=[ReplayPlugin(32)]), benchmark)


def smoothed(logits, y):
    return F.cross_entropy(logits, y, label_smoothing=0.2)


def test_a_custom_criterion_on_a_task_that_lacks_classes():
    benchmark = h.toy([(0, 1), (2, 5)])
    strategy = h.make(GRAPA, h.cnn(), criterion=smoothed, evaluator=metrics())
    h.check_no_forgetting(strategy, benchmark)
    results = strategy.eval(benchmark.test_stream[1])
    assert 0.32 < results["Loss_Stream/eval_phase/test_stream/Task001"] < 0.6
    logits = h.logits(strategy.model, benchmark, 1)
    assert (logits[:, [0, 1, 3, 4]] == -1e4).all()


def test_absent_classes_add_nothing_to_the_loss():
    logits = torch.tensor([[1, -1e4, 2], [0.5, -1e4, 0], [3, -1e4, 1]])
    weight, y = torch.tensor([1.0, 2, 3, 4]), torch.tensor([2, 0, 1])
    criterion = nn.CrossEntropyLoss(weight, label_smoothing=0.1)
    expected = F.cross_entropy(
        logits[:2, [0, 2]], torch.tensor([1, 0]), weight[[0, 2]], label_smoothing=0.1
    )
    loss = Classification().loss(criterion, logits[:2], y[:2], (0, 2))
    assert loss == pytest.approx(expected)


@methods
def test_channels_last(method):
    net = h.cnn().to(memory_format=torch.channels_last)
    strategy = h.make(method, net)
    h.check_no_forgetting(strategy, h.two_tasks())
    weight = strategy.model.export(1)[0].weight
    assert weight.is_contiguous(memory_format=torch.channels_last)
    assert strategy.model.usage().used_fraction < 1


@methods
def test_autocast(method):
    class Autocast(SupervisedPlugin):
        def before_forward(self, strategy, **kwargs):
            self.context = torch.autocast("cpu", torch.bfloat16)
            self.context.__enter__()

        def before_backward(self, strategy, **kwargs):
            assert strategy.mb_output.dtype == torch.bfloat16
            self.context.__exit__(None, None, None)

    benchmark = h.two_tasks()
    strategy = h.make(method, h.cnn(), plugins=[Autocast()])
    h.check_no_forgetting(strategy, benchmark)
    x = h.tensors(benchmark.test_stream[1])[0]
    with torch.autocast("cpu", torch.bfloat16):
        assert (strategy.model.route(x) == 1).all()
        assert strategy.model(x).dtype == torch.bfloat16


@methods
@pytest.mark.parametrize(
    "how", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_goes_on_alone(method, how):
    benchmark = h.two_tasks()
    strategy = h.make(method, h.cnn())
    strategy.train(benchmark.train_stream[0])
    twin = how(strategy.model)
    h.make(method, twin).train(benchmark.train_stream[1])
    assert (strategy.model.subnetworks, twin.subnetworks) == ({0: 0}, {0: 0, 1: 1})
    assert h.same_logits(strategy.model, twin, benchmark, [0])
    assert h.accuracy(twin, benchmark, 1) > 0.9


def test_another_dtype_and_device():
    benchmark = h.two_tasks()
    model = h.trained(benchmark).model
    x, expected = h.tensors(benchmark.test_stream[1])[0], h.logits(model, benchmark, 1)
    torch.testing.assert_close(
        model.double()(x.double(), 1), expected.double(), atol=1e-4, rtol=0
    )
    assert torch.equal(model(x.double()).argmax(1), expected.argmax(1))
    assert torch.equal(model.float()(x, 1), expected)
    assert torch.equal(model.bfloat16()(x.bfloat16()).argmax(1), expected.argmax(1))
    device = "cuda" if torch.cuda.is_available() else "meta"
    assert model.to(device)(x.bfloat16().to(device), 1).device.type == device


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@methods
def test_training_on_a_gpu(method):
    benchmark = h.two_tasks()
    model = h.trained(benchmark, method=method, device="cuda").model.cpu()
    assert [h.accuracy(model, benchmark, index) for index in (0, 1)] == [1, 1]


@methods
def test_a_last_batch_of_one_sample_under_batchnorm(method):
    h.check_no_forgetting(h.make(method, h.cnn()), h.two_tasks(count=97))


@methods
@pytest.mark.parametrize(("classes", "count"), [((3,), 20), ((0, 1), 2), ((0,), 1)])
def test_a_task_with_one_class_or_very_few_samples(method, classes, count):
    pairs = [h.draw(0, (0, 1), 64), h.draw(1, classes, count)]
    benchmark = h.benchmark_of(pairs, pairs, [0, 1])
    strategy = h.make(method, h.cnn(), train_epochs=12)
    h.check_no_forgetting(strategy, benchmark)
    assert (strategy.model.route(pairs[0][0]) == 0).all()


def test_threads_get_right_answers_even_while_a_task_trains(monkeypatch):
    monkeypatch.setattr(cache, "CACHE_BYTES", 1)  # Every switch rebuilds a copy.
    benchmark = h.toy()
    strategy = h.make(h.quick, h.cnn())
    strategy.train(benchmark.train_stream[:2])
    expected = [h.logits(strategy.model, benchmark, index) for index in (0, 1)]

    def right(call):
        return torch.equal(
            h.logits(strategy.model, benchmark, call % 2), expected[call % 2]
        )

    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(right, range(80))
        strategy.train(benchmark.train_stream[2])
        assert all(answers)
