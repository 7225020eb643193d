"""The router of class statistics: pooling, blending and unknown inputs."""

import copy
from functools import cache

import pytest
import torch
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.evaluation.metrics import accuracy_metrics, loss_metrics
from sklearn.metrics import roc_auc_score
from torch import nn

from avalanche_isolation import Graft, GRAPAPlus, IsolatedModel, IsolationError
from avalanche_isolation.benchmarks import heterogeneous_benchmark
from avalanche_isolation.routing import ClassStatistics, InputStatistics, gaussians
from avalanche_isolation.routing.blending import Blend
from avalanche_isolation.routing.features.images import PatchFeatures
from avalanche_isolation.routing.moments import Moments
from tests import helpers as h

CLASSES = ((0, 1), (2, 3), (4, 5))


def overlapping(count, seed):
    """Six classes of one dataset, which differ by less than its strongest noise."""
    fixed, random = (
        torch.Generator().manual_seed(9),
        torch.Generator().manual_seed(seed),
    )
    means, loud = (
        torch.randn(6, 24, generator=fixed),
        torch.randn(4, 24, generator=fixed),
    )
    y = torch.arange(count) % 6
    noise = torch.randn(count, 4, generator=random) @ loud
    return 0.5 * means[y] + noise + torch.randn(count, 24, generator=random), y


def split(order=CLASSES):
    pairs = [
        [
            (x[torch.isin(y, torch.tensor(c))], y[torch.isin(y, torch.tensor(c))])
            for c in order
        ]
        for x, y in (overlapping(900, 0), overlapping(600, 1))
    ]
    return h.benchmark_of(*pairs, [0] * len(order))


@cache
def learned():
    options = {"train_epochs": 4, "train_mb_size": 32}
    return h.trained(split(), h.mlp(24, 48), GRAPAPlus, **options).model


def test_a_class_incremental_answer_is_a_calibrated_distribution():
    x, y = overlapping(1500, 2)
    model = learned()
    with torch.no_grad():
        output = model(x)
        hard = torch.stack([model.export(i)(x).argmax(1) for i in range(3)], 1)
    hard = hard.gather(1, model.route(x)[:, None])[:, 0]
    confidence, said = output.softmax(1).max(1)
    assert (said == y).float().mean() >= (hard == y).float().mean() - 0.01 > 0.7
    assert abs(confidence.mean() - (said == y).float().mean()) < 0.08
    loss = nn.functional.nll_loss(output.log_softmax(1).clamp(min=-9.2), y)
    assert loss < 0.5 * 9.2 * (hard != y).float().mean()  # That of a hard route.
    assert ((output > -100).sum(1) == 6).any()


def test_a_blend_is_the_same_alone_in_a_file_and_in_an_export(tmp_path):
    model, x = learned(), overlapping(60, 3)[0]
    expected = model(x)
    for row in range(0, 60, 10):
        alone = model(x[row : row + 1])[0]
        torch.testing.assert_close(
            alone, expected[row, : len(alone)], atol=1e-3, rtol=1e-4
        )
    torch.testing.assert_close(model.export()(x), expected, atol=1e-3, rtol=1e-4)
    model.save(tmp_path / "model")
    assert torch.equal(
        IsolatedModel.load(tmp_path / "model", h.mlp(24, 48))(x), expected
    )


def test_a_subnetwork_can_overturn_the_routers_choice():
    blend = Blend([(0, 1), (2, 3)], [(0, 1), (2, 3)], [0, 0])
    evidence = torch.tensor([[0.4, -9, 0, -9]])
    scores = evidence.view(1, 2, 2).logsumexp(2)
    agrees, objects = torch.tensor([[5.0, 0]]), torch.tensor([[0.0, 5]])
    second = torch.tensor([[0.0, 0, 5, 0]])
    said = [
        int(
            blend.by_class(
                scores, blend.pairs(scores, evidence, [first, second])
            ).argmax()
        )
        for first in (agrees, objects)
    ]
    assert said == [0, 2]


def test_no_more_than_a_shortlist_runs():
    blend = Blend([(i,) for i in range(50)], [(i,) for i in range(50)], [0] * 50)
    assert blend.shortlist(-0.01 * torch.arange(50.0)[None]).sum() == 2


@pytest.mark.parametrize("others", [0, 1])
def test_a_subnetwork_that_is_alone_or_sure_still_gets_the_routers_help(others):
    (x, y), (test, truth) = overlapping(900, 0), overlapping(1500, 1)
    tasks = [(x, y), (x + 50, y)][: 1 + others]
    benchmark = h.benchmark_of(tasks, tasks, range(len(tasks)))
    model = h.trained(benchmark, h.mlp(24, 8), GRAPAPlus, train_epochs=2).model.eval()
    reader, _ = model.predictor.reader([0], torch.device("cpu"))
    outputs = model(test), model(test, 0), reader.read(test).classes
    joined, alone, router = ((o.argmax(1) == truth).float().mean() for o in outputs)
    assert joined > alone + 0.05
    assert joined > router - 0.01
    assert torch.equal(model(test, 0), model.export(0)(test))
    torch.testing.assert_close(model.export()(test), model(test), atol=1e-3, rtol=1e-3)


def test_forgetting_removes_a_tasks_part_of_the_statistics():
    model, x = copy.deepcopy(learned()), overlapping(60, 3)[0]
    before = model.route_scores(x)
    model.forget(2)
    options = {"train_epochs": 4, "train_mb_size": 32}
    never = h.trained(split(CLASSES[:2]), h.mlp(24, 48), GRAPAPlus, **options).model
    assert torch.equal(model.route_scores(x)[:, :2], never.route_scores(x))
    assert not torch.allclose(before[:, :2], never.route_scores(x))


def test_pooling_learns_a_tasks_noise_from_the_others():
    (x, y), (test, truth) = overlapping(3000, 0), overlapping(600, 1)
    few = gaussians.fit_gaussians(Moments.of(x[y < 2][:6], y[y < 2][:6]), 8)
    many = gaussians.fit_gaussians(Moments.of(x[y >= 2], y[y >= 2]), 8)
    right = [
        (
            gaussians.Discriminant(fits)(test[truth < 2])[:, :2].argmax(1)
            == truth[truth < 2]
        )
        for fits in ([few], [few, many])
    ]
    assert right[1].float().mean() > right[0].float().mean() + 0.03


def test_a_route_cannot_rebuild_its_samples():
    x = torch.randn(24, 64, generator=torch.Generator().manual_seed(0))
    fit = gaussians.fit_gaussians(Moments.of(x, torch.arange(24) % 2), 64)
    assert len(fit["axes"]["bytes"]) + len(fit["means"]["bytes"]) <= 24 / 3


def test_familiarity_tells_another_dataset_and_unseen_classes():
    options = {"image_size": 12, "train_limit": 500}
    seen = heterogeneous_benchmark(["digits"], classes=range(6), splits=2, **options)
    others = heterogeneous_benchmark(["digits"], classes=range(6, 10), **options)
    model = h.trained(seen, h.mlp(432), train_epochs=1, train_mb_size=64).model
    own = torch.cat([model.familiarity(h.tensors(e)[0]) for e in seen.test_stream])
    unseen = model.familiarity(h.tensors(others.test_stream[0])[0])
    noise = model.familiarity(torch.rand(50, 3, 12, 12))
    assert 0.7 < own.median() < 1.4 and (own < 0).float().mean() < 0.1
    assert (noise < 0).all()
    assert roc_auc_score([1] * len(own) + [0] * len(unseen), [*own, *unseen]) > 0.85


def test_input_statistics_cannot_tell_unknown_inputs():
    model = h.trained(h.two_tasks(), h.mlp(), router=InputStatistics()).model
    with pytest.raises(IsolationError, match=r"familiarity.*router=True"):
        model.familiarity(torch.zeros(1, *h.IMAGE))


def test_the_users_features_are_used_and_needed_to_load(tmp_path):
    def router():
        return ClassStatistics(nn.AdaptiveAvgPool2d(2))

    benchmark = h.two_tasks()
    model = h.trained(benchmark, h.mlp(), router=router()).model
    x = h.tensors(benchmark.test_stream[1])[0]
    assert (model.route(x) == 1).all() and model.usage().router_bytes < 1500
    model.save(tmp_path / "model")
    with pytest.raises(IsolationError, match=r"AdaptiveAvgPool2d.*router="):
        IsolatedModel.load(tmp_path / "model", h.mlp())
    loaded = IsolatedModel.load(tmp_path / "model", h.mlp(), router=router())
    assert torch.equal(loaded(x), model(x))


def test_tones_of_one_loudness_are_told_apart():
    net = nn.Sequential(
        nn.Conv1d(1, 4, 9),
        nn.ReLU(),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.Linear(4, 2),
    )
    time, phases = torch.arange(1024.0), 9 * torch.rand(64, 1, 1)
    clips = [((time * p + phases).sin(), torch.arange(64) % 2) for p in (0.5, 0.8)]
    benchmark = h.benchmark_of(clips, clips, [0, 1])
    router = ClassStatistics(screen=False)
    model = h.trained(benchmark, net, train_epochs=1, router=router).model
    assert [model.route(x[..., 5:900]).unique().tolist() for x, _ in clips] == [
        [0],
        [1],
    ]


def test_the_patch_features_that_files_rely_on_have_not_changed():
    x = (torch.arange(3 * 16 * 16.0).view(1, 3, 16, 16) ** 1.5).sin()
    features = PatchFeatures(16, 3, 16)(x)[0][0]
    assert [float(features.sum()), float(features[7])] == pytest.approx(
        [126.667, 0.3034], rel=1e-3
    )


@pytest.mark.parametrize("mirror", [True, False])
def test_mirror_gives_an_image_and_its_mirror_image_one_route(mirror, tmp_path):
    router = ClassStatistics(mirror=mirror, screen=False)
    model = h.trained(h.two_tasks(), h.mlp(), router=router).model
    model.save(tmp_path / "model")
    model, x = IsolatedModel.load(tmp_path / "model", h.mlp()), torch.rand(8, *h.IMAGE)
    scores = model.route_scores(x), model.route_scores(x.flip(3))
    assert torch.allclose(*scores, atol=1e-3) == mirror


def test_mirror_needs_images():
    with pytest.raises(IsolationError, match="mirror=True needs images"):
        h.trained(split(), h.mlp(24), router=ClassStatistics(mirror=True))


def test_more_axes_follow_correlated_noise_better():
    x, y = overlapping(1500, 2)

    def routed_right(axes):
        router = ClassStatistics(axes=axes, screen=False)
        model = h.trained(split(), h.mlp(24), train_epochs=1, router=router).model
        return (model.route(x) == y // 2).float().mean()

    assert routed_right(4) > routed_right(2) + 0.02


@pytest.mark.parametrize(
    "options", [{"size": 0}, {"size": 10**6}, {"axes": 1.5}, {"features": "pixels"}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(IsolationError, match=next(iter(options))):
        ClassStatistics(**options)


def table_route(y, **options):
    """Rows of numbers, and the class statistics that a model stores of them."""
    x = torch.randn(len(y), 6) + (y[:, None] == 1)
    net = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))
    benchmark = h.benchmark_of([(x, y)], [(x, y)], [0])
    model = h.trained(benchmark, net, GRAPAPlus, train_epochs=2, **options).model
    return x, model.predictor.store.get(0).route["blocks"]["gaussians"]


def test_a_class_of_one_row_is_not_stored_as_that_row():
    y = torch.arange(64) % 2
    y[7] = 2
    x, fit = table_route(y)
    assert torch.cdist(gaussians.means_of(fit).float(), x).min() > 0.3


def test_a_rare_class_has_a_route_however_many_samples_the_others_have(monkeypatch):
    monkeypatch.setattr("avalanche_isolation.routing.base._FIT_SAMPLES", 64)
    y = torch.arange(2000) % 2
    y[:4] = 2
    _, fit = table_route(y, train_mb_size=256)
    assert fit["classes"] == [0, 1, 2]
    assert fit["count"] < 300


@pytest.mark.parametrize("scenario", ["class", "task"])
def test_a_stream_without_task_labels_is_joined_from_its_first_experience(scenario):
    benchmark = heterogeneous_benchmark(["digits"], scenario=scenario, image_size=8)
    metrics = h.evaluator(accuracy_metrics(stream=True))
    strategy = h.trained(benchmark, h.mlp(192, 4), train_epochs=1, evaluator=metrics)
    (found,) = strategy.eval(benchmark.test_stream).values()
    x, y = h.tensors(benchmark.test_stream[0])
    joined, alone = (
        float((strategy.model(x, *label).argmax(1) == y).float().mean())
        for label in ([], [0])
    )
    assert joined > alone + 0.1
    assert found == pytest.approx(alone if scenario == "task" else joined)


def test_an_open_task_is_evaluated_as_it_predicts():
    benchmark = heterogeneous_benchmark(["digits"], scenario="domain", image_size=8)
    metrics = h.evaluator(accuracy_metrics(stream=True))
    strategy = h.make(GRAPAPlus, h.mlp(192, 4), train_epochs=1, evaluator=metrics)
    strategy.train(split_online_stream(benchmark.train_stream, 128), eval_streams=[])
    (found,) = strategy.eval(benchmark.test_stream).values()
    x, y = h.tensors(benchmark.test_stream[0])
    right = strategy.model(x).argmax(1) == y
    assert found == pytest.approx(float(right.float().mean())) and found > 0.8


class _GivesADict(nn.Sequential):
    def forward(self, x):
        return {"logits": super().forward(x)}


@pytest.mark.parametrize("method", [GRAPAPlus, Graft])
def test_a_criterion_that_reads_a_dict_survives_joined_answers(method):
    def criterion(output, y):
        return nn.functional.cross_entropy(output["logits"], y)

    metrics = h.evaluator(loss_metrics(stream=True))
    options = {"criterion": criterion, "train_epochs": 1, "evaluator": metrics}
    strategy = h.trained(split(), _GivesADict(*h.mlp(24, 48)), method, **options)
    (loss,) = strategy.eval(split().test_stream).values()
    assert 0 < loss < 2


def test_joining_works_where_double_precision_is_the_default():
    model, x = copy.deepcopy(learned()), overlapping(60, 3)[0]
    torch.set_default_dtype(torch.float64)
    try:
        said = model.double()(x.double()).argmax(1)
    finally:
        torch.set_default_dtype(torch.float32)
    assert (said == learned()(x).argmax(1)).float().mean() > 0.95
