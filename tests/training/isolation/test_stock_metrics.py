"""Each of Avalanche's metrics gives the right value, or is refused by name."""

import io
import math
import warnings
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from avalanche.benchmarks import (
    benchmark_from_datasets,
    nc_benchmark,
    with_classes_timeline,
)
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.evaluation import metrics as stock
from avalanche.training import Naive
from avalanche.training.plugins.evaluation import default_evaluator
from sklearn.metrics import confusion_matrix
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from avalanche_isolation import GRAPAPlus, IsolatedModel, IsolationError
from avalanche_isolation.benchmarks import named_benchmark
from avalanche_isolation.subnets.io import files
from avalanche_isolation.training import GRAPAPlusPlugin
from tests import helpers as h
from tests.subnets import test_objectives as objectives

pytestmark = pytest.mark.filterwarnings("ignore:The inputs of subnetwork")
TEST = "eval_phase/test_stream"


def label_free():
    """Classes 0 and 4 look alike, so the third subnetwork takes some of the first's."""
    generator = torch.Generator().manual_seed(0)

    def dataset(classes, count):
        y = torch.tensor(classes).repeat(count)
        x = 3 * torch.eye(6)[y.masked_fill(y == 4, 0)]
        x += 0.3 * torch.randn(x.shape, generator=generator)
        targets = DataAttribute(y.tolist(), "targets")
        rows = TensorDataset(x, y)
        return AvalancheDataset([rows], data_attributes=[targets])

    streams = {
        name: [dataset(classes, count) for classes in ((0, 1), (2, 3), (4, 5))]
        for name, count in {"train": 32, "test": 24}.items()
    }
    return with_classes_timeline(benchmark_from_datasets(**streams))


STREAMS = {
    "tasks": partial(h.toy, count=64, shape=(6,), noise=1.0),
    "label-free": label_free,
}


def plugin_in_naive(*, model, objective="classification", **options):
    model = IsolatedModel(model, objective=objective)
    loss = model.objective.criterion()
    return Naive(model=model, criterion=loss, plugins=[GRAPAPlusPlugin()], **options)


METHODS = {"strategy": GRAPAPlus, "plugin": plugin_in_naive}


def make(*metrics, method=GRAPAPlus, net=None, **options):
    options = {"evaluator": h.evaluator(*metrics), "eval_mb_size": 20} | options
    return h.make(method, net or h.mlp(6, 16), **options)


def remembering():
    """The metrics whose values depend on earlier experiences."""
    return [
        *stock.accuracy_metrics(trained_experience=True),
        *stock.topk_acc_metrics(top_k=2, trained_experience=True),
        *stock.forgetting_metrics(experience=True, stream=True),
        *stock.bwt_metrics(experience=True, stream=True),
        *stock.forward_transfer_metrics(experience=True, stream=True),
        *stock.accuracy_matrix_metrics(),
        stock.CumulativeAccuracyPluginMetric(),
        stock.CumulativeForgettingPluginMetric(),
        stock.amca_metrics(),
        *stock.mean_scores_metrics(on_train=False, image_creator=None),
    ]


def others():
    spans = {"epoch": True, "experience": True, "stream": True}
    return [
        *stock.accuracy_metrics(**spans),
        *stock.loss_metrics(**spans),
        *stock.topk_acc_metrics(top_k=3, **spans),
        *stock.class_accuracy_metrics(**spans),
        *stock.confusion_matrix_metrics(stream=True, save_image=False),
        *stock.mean_scores_metrics(on_eval=False, image_creator=None),
        *stock.labels_repartition_metrics(image_creator=None),
        *stock.MAC_metrics(epoch=True, experience=True),
        *stock.timing_metrics(epoch=True),
        stock.WeightCheckpoint(),
    ]


def train(strategy, data, index):
    strategy.train(data.train_stream[index], eval_streams=[data.test_stream])
    return strategy.eval(data.test_stream)


@torch.no_grad()
def answers(model, data):
    """The logits, padded to six classes, and the targets of each test experience."""
    found = []
    for experience in data.test_stream:
        x, y = h.tensors(experience)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of task labels that are not trained yet.
            logits = model(x, *getattr(experience, "task_labels", []))
        found.append((F.pad(logits, (0, 6 - logits.shape[1]), value=-1e4), y))
    return found


def mean(values):
    return pytest.approx(float(torch.as_tensor(values).float().mean()), abs=1e-4)


def accuracy(logits, y):
    return float((logits.argmax(1) == y).float().mean())


@pytest.fixture(
    scope="module",
    params=[(method, stream) for method in METHODS for stream in STREAMS],
    ids=", ".join,
)
def run(request):
    """Three experiences under all metrics, and the model's answers after each."""
    method, stream = request.param
    data, labelled = STREAMS[stream](), stream == "tasks"
    strategy = make(remembering(), others(), method=METHODS[method], eval_every=0)
    run = SimpleNamespace(data=data, labelled=labelled, model=strategy.model, rows=[])
    run.untrained = [accuracy(*pair) for pair in answers(run.model, data)]
    for index in range(3):
        run.results = train(strategy, data, index)
        run.rows.append(answers(run.model, data))
    run.matrix = torch.tensor([[accuracy(*pair) for pair in row] for row in run.rows])
    run.logits, run.y = map(torch.cat, zip(*run.rows[-1], strict=True))

    def value(name, index=None):
        """The one result of this name, for an experience if one is given."""
        end = "" if index is None else f"Exp{index:03}"
        keys = [k for k in run.results if k.startswith(f"{name}/") and k.endswith(end)]
        (key,) = keys
        return run.results[key]

    run.value = value
    return run


def test_accuracy(run):
    assert [run.value("Top1_Acc_Exp", i) for i in range(3)] == [
        *map(mean, run.matrix[2])
    ]
    assert run.value("Top1_Acc_Stream") == mean(run.matrix[2])
    assert run.value("Accuracy_On_Trained_Experiences") == mean(run.matrix[2])
    torch.testing.assert_close(run.value("EvalStream"), run.matrix)


def test_a_loss_counts_a_missing_class_as_a_probability_of_one_in_ten_thousand(run):
    for index, (logits, y) in enumerate(run.rows[-1]):
        losses = F.cross_entropy(logits, y, reduction="none")
        losses[losses > 1e3] = math.log(1e4)
        assert run.value("Loss_Exp", index) == mean(losses)


def test_top_k_works_on_narrow_heads_and_gives_nothing_for_a_missing_class(run):
    for index, (logits, y) in enumerate(run.rows[-1]):
        top = logits.topk(3)
        hits = ((top.indices == y[:, None]) & (top.values > -1e3)).any(1)
        assert run.value("Topk_3_Acc_Exp", index) == mean(hits)


def test_forgetting_and_backward_transfer(run):
    lost = (run.matrix.diagonal() - run.matrix[2])[:2]
    assert (lost[0] == 0) if run.labelled else (lost[0] > 0)
    assert run.value("ExperienceForgetting", 0) == mean(lost[0])
    assert run.value("ExperienceBWT", 0) == mean(-lost[0])
    assert run.value("StreamForgetting") == mean(lost)
    assert run.value("StreamBWT") == mean(-lost)


def test_forward_transfer(run):
    gains = run.matrix.diagonal(1) - torch.tensor(run.untrained[1:])
    assert run.value("ExperienceForwardTransfer", 2) == mean(gains[1])
    assert run.value("StreamForwardTransfer") == mean(gains)


def test_cumulative_accuracy_gives_nothing_for_a_missing_class(run):
    def among_first_classes(row):
        logits, y = map(torch.cat, zip(*row, strict=True))
        count = 3 if run.labelled else 2
        best = logits[y < count, :count].max(1)
        return ((best.indices == y[y < count]) & (best.values > -1e3)).float().mean()

    first, last = among_first_classes(run.rows[0]), among_first_classes(run.rows[2])
    assert run.value("CumulativeAccuracy", 0) == mean(last)
    assert run.value("CumulativeForgetting", 0) == mean(first - last)


def test_class_accuracies(run):
    def by_class(row):
        pairs = row[:1] if run.labelled else row
        logits, y = map(torch.cat, zip(*pairs, strict=True))
        return [accuracy(logits[y == c], y[y == c]) for c in y.unique()]

    for index, expected in enumerate(by_class(run.rows[2])):
        key = f"Top1_ClassAcc_Stream/{TEST}/Task000/{index}"
        assert run.results[key] == mean(expected)
    amca = run.results["Top1_AMCA_Stream/test_stream/Task000"]
    assert amca == mean([by_class(row) for row in run.rows])


def test_confusion_matrix(run):
    found = run.value("ConfusionMatrix_Stream")
    expected = confusion_matrix(run.y, run.logits.argmax(1), labels=range(len(found)))
    assert found.tolist() == expected.tolist()
    assert found.sum() == len(run.y)


def test_mean_scores_leave_out_samples_without_a_logit_for_their_class(run):
    def scores(row):
        logits, y = map(torch.cat, zip(*row, strict=True))
        true = logits.gather(1, y[:, None])[:, 0]
        new = torch.tensor(list(run.data.train_stream[2].classes_in_this_experience))
        return true[torch.isin(y, new) & (true > -1e3)]

    # Avalanche adds up every evaluation since train was called: one before, two after.
    expected = torch.cat([scores(run.rows[i]) for i in (1, 2, 2)])
    assert run.results[f"MeanScores/{TEST}/new_classes"] == mean(expected)
    assert all(abs(v) < 100 for k, v in run.results.items() if "MeanScores" in k)


def test_mac_is_that_of_the_subnetwork_that_answers(run):
    body = 6 * 16 + 16 * 16
    for index, experience in enumerate(run.data.test_stream):
        x = h.tensors(experience)[0]
        first_of_last_batch = x[len(x) // 20 * 20][None]
        owner = index if run.labelled else int(run.model.route(first_of_last_batch))
        width = ((3, 2, 4) if run.labelled else (2, 4, 6))[owner]
        assert run.value("MAC_Exp", index) == body + 16 * width
    in_training = [v for k, v in run.results.items() if k.startswith("MAC_Epoch")]
    assert in_training[-1] == body + 16 * (4 if run.labelled else 6)


def test_a_weight_checkpoint_holds_the_finished_tasks(run):
    file = io.BytesIO(run.value("WeightCheckpoint", 2))
    model = torch.load(file, weights_only=False).eval()
    torch.testing.assert_close(answers(model, run.data), run.rows[2], rtol=0, atol=0)


def test_labels_are_counted(run):
    counts = run.results["Repartition/train_phase/train_stream/Task_000"]
    assert max(counts[1]) == (21 if run.labelled else 32)


def test_metrics_of_the_machine_work(tmp_path):
    (tmp_path / "file").write_bytes(bytes(2048))
    strategy = make(
        stock.timing_metrics(stream=True),
        stock.cpu_usage_metrics(stream=True),
        stock.ram_usage_metrics(every=0.01, stream=True),
        stock.disk_usage_metrics(paths_to_monitor=[tmp_path / "file"], stream=True),
    )
    found = train(strategy, label_free(), 0)
    assert found.pop(f"DiskUsage_Stream/{TEST}") == 2
    assert len(found) == 3
    assert all(0 <= value < math.inf for value in found.values())


def test_confusion_matrices_for_plots_take_heads_of_different_widths():
    x, y = h.draw(0, range(5), 40, (6,))
    rows = TensorDataset(x, y)
    rows.targets = y.tolist()
    options = {"class_ids_from_zero_in_each_exp": True, "per_exp_classes": {0: 3, 1: 2}}
    data = nc_benchmark(rows, rows, 2, task_labels=True, shuffle=False, **options)
    draw = mock.Mock()
    both = stock.confusion_matrix_metrics(stream=True, wandb=True, image_creator=draw)
    strategy = make(both)
    strategy.train(data.train_stream)
    with mock.patch.object(stock.confusion_matrix, "wandb") as wandb:
        strategy.eval(data.test_stream)
    given = wandb.plot.confusion_matrix.call_args.kwargs
    expected = confusion_matrix(given["y_true"], given["preds"])
    assert draw.call_args.args[0].tolist() == expected.tolist()
    assert expected.sum(1).tolist() == [16, 16, 8]
    with mock.patch.object(stock.confusion_matrix, "wandb"):
        strategy.eval(data.test_stream[1])
    assert draw.call_args.args[1] == [0, 1]


def test_sample_images_are_shown():
    data = named_benchmark("digits", train_limit=40, image_size=8)
    strategy = make(stock.images_samples_metrics(n_rows=1, n_cols=2), net=h.mlp())
    (grid,) = strategy.train(data.train_stream[0]).values()
    assert grid.image.shape == (3, 12, 22)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A run saved after two experiences, and its results after the third."""
    path, data = tmp_path_factory.mktemp("saved") / "run", label_free()
    strategy = make(remembering(), eval_every=0)
    for index in 0, 1:
        train(strategy, data, index)
    strategy.save(path)
    strategy.evaluator.reset_last_metrics()
    return path, train(strategy, data, 2)


def test_a_restored_run_gives_the_values_of_an_uninterrupted_one(saved):
    strategy = make(remembering(), eval_every=0)
    strategy.restore(saved[0])
    torch.testing.assert_close(train(strategy, label_free(), 2), saved[1])
    assert saved[1][f"StreamForgetting/{TEST}"] > 0


@pytest.mark.parametrize("way", ["a file without history", "a loaded model"])
def test_a_lost_history_gives_nan_and_no_false_zero(saved, way, tmp_path):
    tree = files.read(saved[0])
    del tree["run"]["metrics"]
    files.write(tmp_path / "old", tree)
    loads = way == "a loaded model"
    net = IsolatedModel.load(saved[0], h.mlp(6, 16)) if loads else None
    strategy = make(remembering(), net=net, eval_every=0)
    with pytest.warns(UserWarning, match="not measured by .*StreamForgetting"):
        if not loads:
            strategy.restore(tmp_path / "old")
        found = train(strategy, label_free(), 2)
    for name in "StreamForgetting", "StreamBWT", "StreamForwardTransfer":
        assert math.isnan(found[f"{name}/{TEST}"])
    assert math.isnan(found[f"CumulativeForgetting/{TEST}/Exp000"])
    assert found["EvalStream/Acc_Matrix"][0, 0].isnan()
    for name in "CumulativeAccuracy", "ExperienceForgetting":
        key = f"{name}/{TEST}/Exp001"
        assert found[key] == pytest.approx(saved[1][key], abs=0.1)


def test_forgetting_is_nan_if_nothing_was_evaluated_between_experiences():
    strategy, data = make(stock.forgetting_metrics(stream=True)), label_free()
    strategy.train(data.train_stream[:2])
    assert math.isnan(strategy.eval(data.test_stream)[f"StreamForgetting/{TEST}"])


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
@pytest.mark.parametrize(
    ("objective", "name"),
    [("regression", "R2"), ("multilabel", "F1"), ("segmentation", "mIoU")],
)
def test_the_default_evaluator_prints_the_objectives_score(
    method, objective, name, capsys
):
    torch.manual_seed(0)
    data, net = objectives.benchmark(objective), objectives.network(objective)
    options = {"objective": objective, "evaluator": default_evaluator}
    strategy = make(method=method, net=net, train_epochs=2, **options)
    strategy.train(data.train_stream)
    found, model, scores = strategy.eval(data.test_stream), strategy.model, []
    for index in 0, 1:
        x, y = objectives.task(objective, index).tensors
        scores.append(
            model.objective.score(model(x, index), model.objective.targets(y))
        )
        assert found[f"{name}_Exp/{TEST}/Exp00{index}"] == mean(scores[-1])
    assert found[f"{name}_Stream/{TEST}"] == mean(scores)
    printed = capsys.readouterr().out
    assert f"{name}_Epoch/train_phase" in printed
    assert "Top1" not in printed


def refused(strategy, data):
    with pytest.raises(IsolationError) as error:
        strategy.train(data.train_stream)
    assert strategy.clock.train_iterations == 0
    return {problem.place: problem.remedy for problem in error.value.problems}


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_metrics_of_classes_are_refused_by_name_under_regression(method):
    metrics, net = [*remembering(), *others()], objectives.network("regression")
    strategy = make(metrics, method=method, net=net, objective="regression")
    names = refused(strategy, objectives.benchmark("regression"))
    strategy.evaluator.metrics = [m for m in metrics if type(m).__name__ not in names]
    strategy.train(objectives.benchmark("regression").train_stream[0])
    assert {key.split("/")[0] for key in strategy.evaluator.get_last_metrics()} == {
        *("Loss_Epoch", "MAC_Epoch", "Time_Epoch", "WeightCheckpoint")
    }


def test_forward_transfer_is_refused_without_an_evaluation_before_training():
    remedies = refused(make(stock.StreamForwardTransfer()), label_free())
    assert "eval_every=0" in remedies["StreamForwardTransfer"]


def test_the_stock_accuracy_matrix_is_refused_before_any_training():
    with pytest.raises(
        IsolationError, match=r"AccuracyMatrixPluginMetric.*train first"
    ):
        make(stock.accuracy_matrix_metrics()).eval(label_free().test_stream)


def test_metrics_that_the_data_cannot_serve_are_refused():
    data = objectives.stream(TensorDataset(*h.draw(0, (0, 1), 8, (6,))))
    metrics = stock.images_samples_metrics(), stock.CumulativeAccuracyPluginMetric()
    remedies = refused(make(*metrics), data)
    assert remedies.keys() == {"ImagesSamplePlugin", "CumulativeAccuracyPluginMetric"}
    assert "with_classes_timeline" in remedies["CumulativeAccuracyPluginMetric"]


@pytest.mark.filterwarnings("ignore:LVIS")
def test_detection_metrics_are_refused():
    from avalanche.evaluation.metrics.detection import DetectionMetrics

    metric = DetectionMetrics(evaluator_factory=mock.Mock(), gt_api_def=())
    assert refused(make(metric), label_free()).keys() == {"DetectionMetrics"}


def test_counting_macs_changes_no_answer():
    def trained(*metrics):
        net = nn.Sequential(nn.Dropout(0.2), h.mlp(6, 16))
        strategy = make(*metrics, net=net)
        strategy.train(label_free().train_stream[0])
        return answers(strategy.model, label_free())

    counted = trained(stock.MAC_metrics(minibatch=True))
    torch.testing.assert_close(counted, trained(), rtol=0, atol=0)
