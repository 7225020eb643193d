"""Regression, multi-label, segmentation and a user's own objective."""

from functools import partial

import pytest
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.evaluation.metrics import accuracy_metrics, loss_metrics
from sklearn import metrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from avalanche_isolation import (
    GRAPA,
    AdaptCL,
    GRAPAPlus,
    IsolatedModel,
    IsolationError,
    Objective,
    RoutedAdaptCL,
)
from avalanche_isolation.subnets import MultiLabel, Regression, Segmentation
from avalanche_isolation.training import H2, WSN, LoRA, check_strategy
from tests import helpers as h


def stream(*tasks):
    def dataset(label, rows):
        labels = DataAttribute([label] * len(rows), "targets_task_labels", True)
        return AvalancheDataset([rows], data_attributes=[labels])

    datasets = [dataset(*task) for task in enumerate(tasks)]
    return benchmark_from_datasets(train=datasets, test=datasets)


def task(objective, index, count=96):
    generator = torch.Generator().manual_seed(index)
    if objective == "segmentation":  # A pixel's class follows from its colour.
        y = torch.randint(3 - index, (count, 6, 6), generator=generator) * (
            1 + 2 * index
        )
        colours = torch.eye(3)[y // (1 + 2 * index)].movedim(3, 1)
        y[:, 0] = 255
        noise = 0.1 * torch.randn(count, 3, 6, 6, generator=generator)
        return TensorDataset(colours + noise + index, y)
    x = torch.randn(count, 8, generator=generator)
    y = x[:, : 3 - 2 * index] + x[:, 7:]
    y = (y > 0).long() if objective == "multilabel" else y.squeeze(1)
    return TensorDataset(x + 3 * index * torch.eye(8)[5], y)


def benchmark(objective):
    return stream(task(objective, 0), task(objective, 1))


def network(objective):
    if objective != "segmentation":
        return nn.Sequential(nn.Linear(8, 48), nn.ReLU(), nn.Linear(48, 2))
    body = [nn.Conv2d(3, 24, 1), nn.BatchNorm2d(24), nn.ReLU()]
    return nn.Sequential(*body, nn.Conv2d(24, 2, 1))


OBJECTIVES = pytest.mark.parametrize(
    "objective", ["regression", "multilabel", "segmentation"]
)


@OBJECTIVES
@pytest.mark.parametrize(
    "method",
    [
        GRAPAPlus,
        *(
            pytest.param(m, marks=pytest.mark.slow)
            for m in (GRAPA, RoutedAdaptCL, H2, WSN, LoRA)
        ),
    ],
)
def test_every_promise_holds(method, objective):
    options = {
        "objective": objective,
        "train_mb_size": 16,
        "train_epochs": 6,
        "router": False,
    }
    build = partial(network, objective)
    check_strategy(
        partial(method, **options), network=build, benchmark=benchmark(objective)
    )


@OBJECTIVES
def test_tasks_are_learned_routed_and_joined(objective, tmp_path):
    torch.manual_seed(0)
    watcher = h.evaluator(loss_metrics(stream=True))
    options = {"objective": objective, "evaluator": watcher, "train_epochs": 12}
    strategy = h.trained(
        benchmark(objective), network(objective), GRAPA, min_retention=0.9, **options
    )
    model, tasks = strategy.model, [task(objective, i).tensors for i in (0, 1)]
    for label, (x, y) in enumerate(tasks):
        assert model.objective.score(model(x, label), model.objective.targets(y)) > 0.85
        assert 0.6 < strategy.records[label].base_accuracy <= 1
    assert (
        0 < next(iter(strategy.eval(benchmark(objective).test_stream).values())) < 0.4
    )
    x = torch.cat([x for x, _ in tasks])
    mixed = model(x, torch.arange(2).repeat_interleave(96))
    narrow = int(objective != "segmentation")
    own = model(tasks[narrow][0], narrow)
    rows, width = slice(96 * narrow, 96 * narrow + 96), own.shape[1]
    torch.testing.assert_close(mixed[rows, :width], own)
    padding = mixed[rows, width:]
    assert (
        padding.isnan().all() if objective == "regression" else (padding == -1e4).all()
    )
    torch.testing.assert_close(model.export()(x), model(x), equal_nan=True)
    model.save(tmp_path / "model")
    assert (
        IsolatedModel.load(tmp_path / "model", network(objective)).objective
        == model.objective
    )


def test_adaptcl_regresses_with_its_one_head():
    net = nn.Sequential(nn.Linear(8, 48), nn.ReLU(), nn.Linear(48, 1), nn.Flatten(0))
    x, y = task("regression", 1).tensors
    options = {"objective": "regression", "train_epochs": 9}
    model = h.trained(stream(TensorDataset(x, y)), net, AdaptCL, **options).model
    assert metrics.r2_score(y, model(x).detach()) > 0.8


def scored(objective, output, y):
    meter = objective.meter()
    for part in zip(output.split(7), y.split(7), strict=True):
        meter.update(*part)
    return pytest.approx(meter.compute(), abs=1e-5)


def test_scores_over_batches_equal_scikit_learns():
    torch.manual_seed(0)
    y, noise = torch.randn(2, 30, 3)
    assert scored(Regression(), y + noise / 2 + 1e3, y + 1e3) == metrics.r2_score(
        (y + 1e3).double(), (y + noise / 2 + 1e3).double()
    )
    f1 = metrics.f1_score(y > 0, y + noise > 0, average="micro")
    assert scored(MultiLabel(), y + noise, (y > 0).float()) == f1
    logits, mask = torch.randn(30, 4, 5, 5), torch.randint(5, (30, 5, 5))
    true, said = mask[mask != 4], logits.argmax(1)[mask != 4]
    iou = metrics.jaccard_score(true, said, average="macro")
    assert scored(Segmentation(ignore_index=4), logits, mask) == iou


@pytest.mark.parametrize("ignored", [255, 0])
def test_ignored_pixels_and_absent_classes_add_nothing_to_the_loss(ignored):
    logits, y = torch.randn(2, 4, 3, 3), torch.tensor([1, 3, ignored]).expand(2, 3, 3)
    objective = Segmentation(ignored)
    loss = objective.loss(objective.criterion(), logits, y, (1, 3))
    expected = F.cross_entropy(logits[:, [1, 3], :, :2], y[..., :2] // 2)
    assert loss == pytest.approx(expected)


def test_a_criterion_that_ignores_another_index_is_refused_and_the_remedy_works():
    options = {"criterion": nn.CrossEntropyLoss(ignore_index=7)}
    with pytest.raises(IsolationError, match=r"Segmentation\(ignore_index=7\)"):
        h.make(h.quick, network("segmentation"), objective="segmentation", **options)
    x, y = task("segmentation", 0, 16).tensors
    data = stream(TensorDataset(x, y.masked_fill(y == 255, 7)))
    model = h.trained(
        data, network("segmentation"), objective=Segmentation(7), **options
    ).model
    assert model(x).shape == (16, 3, 6, 6)


@pytest.mark.parametrize(
    ("data", "given"),
    [
        ("regression", "classification"),
        ("multilabel", "classification"),
        ("segmentation", "classification"),
        ("regression", "multilabel"),
        ("multilabel", "regression"),
        ("regression", "segmentation"),
        ("segmentation", "regression"),
    ],
)
def test_unsuitable_targets_are_refused_with_the_objective_that_suits(data, given):
    strategy = h.make(h.quick, network(data), objective=given)
    with pytest.raises(IsolationError, match=f"give objective='{data}'"):
        strategy.train(benchmark(data).train_stream)
    assert strategy.clock.train_iterations == 0


@pytest.mark.parametrize(
    "change", [torch.Tensor.float, torch.Tensor.int, lambda y: y[:, None]]
)
def test_class_ids_of_any_type_and_shape_work(change):
    x, y = h.draw(0, (0, 2), 32)
    data, watcher = (
        stream(TensorDataset(x, change(y))),
        h.evaluator(accuracy_metrics(stream=True)),
    )
    strategy = h.trained(data, h.mlp(), evaluator=watcher, router=False)
    assert list(strategy.eval(data.test_stream).values()) == [1]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["ant", "bee"], "type str.* class id from 0"),
        ([0, 10**9], "1,000,000,000 would need a head"),
        ([0, -1], "negative"),
        ([0.0, float("nan")], "NaN"),
    ],
)
def test_labels_that_cannot_work_are_refused(labels, message):
    rows = list(zip(torch.randn(8, *h.IMAGE), labels * 4, strict=True))
    with pytest.raises(IsolationError, match=message):
        h.trained(stream(rows), h.mlp())


def test_a_loss_that_does_not_suit_the_objective_is_refused():
    with pytest.raises(
        IsolationError, match="Classification with BCEWithLogitsLoss fails"
    ):
        h.trained(h.two_tasks(), criterion=nn.BCEWithLogitsLoss())


class Gaussian(Objective):
    """A mean and a log variance for one target."""

    def criterion(self):
        return lambda output, y: F.gaussian_nll_loss(
            output[:, 0], y, output[:, 1].exp()
        )

    def score(self, output, y):
        return ((output[:, 0] - y).abs() < 0.5).float().mean()


def test_a_users_objective_is_searched_by_its_score_and_needed_to_load(tmp_path):
    x, y = task("regression", 1).tensors
    build = partial(
        h.make, GRAPA, objective=Gaussian(), train_epochs=15, min_retention=0.9
    )
    strategy = build(network("regression"))
    strategy.train(stream(TensorDataset(x, y)).train_stream)
    assert Gaussian().score(strategy.model(x), y) > 0.8
    assert strategy.records[0].base_accuracy > 0.7
    strategy.save(tmp_path / "run")
    with pytest.raises(
        IsolationError, match=r"objective Gaussian.*give that as objective="
    ):
        IsolatedModel.load(tmp_path / "run", network("regression"))
    loaded = IsolatedModel.load(
        tmp_path / "run", network("regression"), objective=Gaussian()
    )
    assert torch.equal(loaded(x), strategy.model(x))
    with pytest.raises(IsolationError, match="objective Gaussian"):
        h.make(GRAPA, network("regression")).restore(tmp_path / "run")


class Tagging(Objective):
    """A class for each token, with the classes last, as language models have them."""

    axis, padding = -1, -1e4

    def criterion(self):
        return lambda output, y: F.cross_entropy(output.mT, y)

    def score(self, output, y):
        return (output.argmax(-1) == y).float().mean()

    def outputs(self, targets):
        return torch.cat(list(targets)).unique().tolist()


def test_an_objective_says_on_which_axis_its_outputs_lie(tmp_path):
    def network():
        return nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))

    tags = [torch.tensor([0, 1, 2]), torch.tensor([1, 4, 6])]
    places = [torch.randint(3, (96, 5)) for _ in tags]
    x = [torch.eye(4)[p] + 3 * i * torch.eye(4)[3] for i, p in enumerate(places)]
    x = [each + 0.05 * torch.randn_like(each) for each in x]
    y = [own[p] for own, p in zip(tags, places, strict=True)]
    strategy = h.make(GRAPAPlus, network(), objective=Tagging(), train_epochs=9)
    strategy.train(stream(*map(TensorDataset, x, y)).train_stream)
    strategy.model.save(tmp_path / "model")
    model = IsolatedModel.load(tmp_path / "model", network(), objective=Tagging())
    assert [model(x[label], label).shape[1:] for label in (0, 1)] == [(5, 3), (5, 7)]
    assert (model(x[1], 1)[..., [0, 2, 3, 5]] == -1e4).all()
    mixed = model(torch.cat(x))
    assert (mixed.argmax(-1) == torch.cat(y)).float().mean() > 0.95
    torch.testing.assert_close(model.export()(torch.cat(x)), mixed)
