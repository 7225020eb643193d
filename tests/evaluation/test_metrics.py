import csv
import io
from types import SimpleNamespace

import pytest
import torch
from avalanche.benchmarks.scenarios import DatasetExperience
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.logging import CSVLogger, TensorboardLogger, TextLogger
from avalanche.training.plugins import EvaluationPlugin
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from avalanche_isolation.benchmarks import named_benchmark
from avalanche_isolation.evaluation.metrics import (
    AccuracyMatrix,
    Capacity,
    MetricsCSVLogger,
    RoutingAccuracy,
)
from avalanche_isolation.models import MLP
from avalanche_isolation.training import GRAPAPlus, IsolatedPackNet
from avalanche_isolation.training.baselines import FineTuning

pytestmark = pytest.mark.filterwarnings("ignore:No loggers specified")
TEST = "eval_phase/test_stream"
TRAIN = "train_phase/train_stream"


def make(kind, name, evaluator, **options):
    benchmark = named_benchmark(name, image_size=8, train_limit=300, test_limit=100)
    torch.manual_seed(0)
    net = MLP(32, image_size=8)
    strategy = kind(
        model=net,
        optimizer=torch.optim.Adam(net.parameters(), 0.01),
        train_epochs=3,
        train_mb_size=32,
        eval_mb_size=64,
        evaluator=evaluator,
        **options,
    )
    return strategy, benchmark


def batch(experience):
    samples = experience.dataset
    return samples.collate_fn([samples[i] for i in range(len(samples))])


def accuracies(model, benchmark):
    batches = [batch(experience) for experience in benchmark.test_stream]
    return [(model(x).argmax(1) == y).double().mean().item() for x, y, _ in batches]


def test_the_scores_match_accuracies_taken_by_hand():
    metric = AccuracyMatrix()
    evaluator = EvaluationPlugin(metric)
    strategy, benchmark = make(
        FineTuning, "digits-domains", evaluator, shared_head=True
    )
    strategy.eval(benchmark.test_stream)
    b, r = accuracies(strategy.model, benchmark), []
    for experience in benchmark.train_stream:
        strategy.train(experience)
        values = strategy.eval(benchmark.test_stream)
        r.append(accuracies(strategy.model, benchmark))
    assert metric.result().tolist() == [pytest.approx(row) for row in r]
    assert values[f"ACC/{TEST}"] == pytest.approx(sum(r[2]) / 3)
    bwt = (r[2][0] - r[0][0] + r[2][1] - r[1][1]) / 2
    assert values[f"BWT/{TEST}"] == pytest.approx(bwt)
    assert bwt < -0.05
    fwt = (r[0][1] - b[1] + r[1][2] - b[2]) / 2
    assert values[f"FWT/{TEST}"] == pytest.approx(fwt)


def test_periodic_evaluation_fills_the_same_matrix_and_new_tasks_have_no_fwt():
    matrices = []
    for every in (-1, 1):
        metric = AccuracyMatrix()
        evaluator = EvaluationPlugin(metric)
        strategy, benchmark = make(
            IsolatedPackNet, "digits", evaluator, eval_every=every
        )
        for experience in benchmark.train_stream:
            values = strategy.train(experience, eval_streams=[benchmark.test_stream])
            if every == -1:
                values = strategy.eval(benchmark.test_stream)
        matrices.append(metric.result())
        assert f"FWT/{TEST}" not in values
        assert values[f"BWT/{TEST}"] == 0
    assert matrices[0].isnan().sum() == 3
    assert torch.equal(matrices[0].nan_to_num(), matrices[1].nan_to_num())


def test_every_logger_gets_the_values(tmp_path):
    text, board = io.StringIO(), TensorboardLogger(tmp_path / "board")
    loggers = [TextLogger(text), board, MetricsCSVLogger(tmp_path / "all.csv")]
    routing = RoutingAccuracy()
    evaluator = EvaluationPlugin(
        *(AccuracyMatrix(), Capacity(), routing),
        loggers=[*loggers, CSVLogger(tmp_path / "stock")],
    )
    strategy, benchmark = make(IsolatedPackNet, "digits-domains", evaluator, rate=0.5)
    for experience in benchmark.train_stream[:2]:
        strategy.train(experience)
        values = strategy.eval(benchmark.test_stream)
    model = strategy.model.eval()
    routes = [model.route(batch(e)[0]) for e in benchmark.test_stream[:2]]
    counts = [r.bincount(minlength=2).tolist() for r in routes]
    assert routing.result().tolist() == counts
    owned = model.ownership()["hidden1.weight"] >= 0
    expected = {
        f"Routing_Acc/{TEST}": (counts[0][0] + counts[1][1]) / 200,
        f"Used_Fraction/{TRAIN}": 0.75,
        f"Used_Params/{TRAIN}": model.usage().used_params,
        f"Pruning_Rate/{TRAIN}": 0.5,
        f"Reuse/{TRAIN}": 1.0,
        f"Keep_Ratio/hidden1.weight/{TRAIN}": owned.float().mean().item(),
        f"ACC/{TEST}": values[f"ACC/{TEST}"],
    }
    board.writer.flush()
    events = EventAccumulator(str(tmp_path / "board")).Reload()
    with open(tmp_path / "all.csv", newline="") as file:
        written = {row["metric"]: float(row["value"]) for row in csv.DictReader(file)}
    for name, value in expected.items():
        assert values[name] == pytest.approx(value)
        assert written[name] == pytest.approx(value)
        assert events.Scalars(name)[-1].value == pytest.approx(value)
        assert f"{name} = " in text.getvalue()
    assert written[f"Routing_Confusion/{TEST}/1/1"] == counts[1][1]
    assert f"Accuracy_Matrix/{TEST}" in events.Tags()["images"]
    assert f"Accuracy_Matrix/{TEST} = \n[[0." in text.getvalue()


def shared_head():
    metric = AccuracyMatrix()
    evaluator = EvaluationPlugin(metric)
    return metric, *make(FineTuning, "digits-domains", evaluator, shared_head=True)


def mean(*values):
    return pytest.approx(sum(values) / len(values))


@pytest.mark.parametrize("boundaries", [True, False])
def test_the_parts_of_an_online_stream_count_as_their_experience(boundaries):
    metric, strategy, benchmark = shared_head()
    trained = benchmark.train_stream[:2]
    tested = list(split_online_stream(benchmark.test_stream, 60))
    rows = []
    for part in split_online_stream(trained, 160, access_task_boundaries=boundaries):
        strategy.train(part)
        strategy.eval(benchmark.test_stream)
        values = strategy.eval(tested)
        rows.append(accuracies(strategy.model, benchmark))
    _, first, _, last = rows
    for stream in "test", "test_online":
        assert metric.result(stream).tolist() == [first, last]
        assert values[f"ACC/eval_phase/{stream}_stream"] == mean(*last[:2])
        assert values[f"BWT/eval_phase/{stream}_stream"] == mean(last[0] - first[0])


def test_experiences_may_come_out_of_order_and_twice():
    metric, strategy, benchmark = shared_head()
    strategy.eval(benchmark.test_stream)
    b, r, scores = accuracies(strategy.model, benchmark), [], []
    for index in 2, 0, 2, 1:
        strategy.train(benchmark.train_stream[index])
        values = strategy.eval(benchmark.test_stream)
        r.append(accuracies(strategy.model, benchmark))
        scores.append([values.get(f"{name}/{TEST}") for name in ("ACC", "BWT", "FWT")])
    assert metric.result().tolist() == r
    assert scores[0] == [r[0][2], None, None]
    assert scores[2][:2] == [mean(r[2][0], r[2][2]), mean(r[2][0] - r[1][0])]
    assert scores[3] == [
        mean(*r[3]),
        mean(r[3][0] - r[1][0], r[3][2] - r[2][2]),
        mean(r[0][0] - b[0], r[2][1] - b[1]),
    ]


def test_experiences_without_a_stream_are_taken_in_order():
    _, strategy, benchmark = shared_head()
    for experience in benchmark.train_stream[:2]:
        strategy.train(DatasetExperience(dataset=experience.dataset), eval_streams=[])
    values = strategy.eval(benchmark.test_stream)
    assert values[f"ACC/{TEST}"] == mean(*accuracies(strategy.model, benchmark)[:2])


def only(index, anonymous=False):
    """A benchmark of one domain. An anonymous one's streams do not refer to it."""
    benchmark = named_benchmark(
        "digits-domains",
        image_size=8,
        train_limit=300,
        test_limit=100,
        order=[index, (index + 1) % 3, (index + 2) % 3],
    )
    train, test = benchmark.train_stream[:1], benchmark.test_stream[:1]
    if anonymous:
        train[0].origin_stream.benchmark = test[0].origin_stream.benchmark = None
    return SimpleNamespace(train_stream=train, test_stream=test)


@pytest.mark.parametrize("anonymous", [False, True])
def test_a_second_benchmark_adds_columns(anonymous):
    metric, strategy, _ = shared_head()
    first, second = only(0, anonymous), only(1, anonymous)
    strategy.train(first.train_stream)
    strategy.eval(first.test_stream)
    (learned,) = accuracies(strategy.model, first)
    strategy.train(second.train_stream)
    strategy.evaluator.reset_last_metrics()
    assert f"ACC/{TEST}" not in strategy.eval(second.test_stream)
    values = strategy.eval(first.test_stream)
    last = accuracies(strategy.model, first) + accuracies(strategy.model, second)
    assert metric.result().nan_to_num(-1).tolist() == [[learned, -1], last]
    assert values[f"ACC/{TEST}"] == mean(*last)
    assert values[f"BWT/{TEST}"] == mean(last[0] - learned)


def test_a_restored_run_counts_its_earlier_experiences(tmp_path):
    earlier, benchmark = make(IsolatedPackNet, "digits", None)
    earlier.train(benchmark.train_stream[:2])
    earlier.save(tmp_path / "run")
    metric, routing = AccuracyMatrix(), RoutingAccuracy()
    strategy, benchmark = make(
        IsolatedPackNet, "digits", EvaluationPlugin(metric, routing)
    )
    strategy.restore(tmp_path / "run")
    strategy.train(benchmark.train_stream[2])
    values = strategy.eval(benchmark.test_stream)
    assert metric.result().isnan().sum(1).tolist() == [3, 3, 0]
    assert values[f"ACC/{TEST}"] == mean(*metric.result()[2].tolist())
    assert f"BWT/{TEST}" not in values
    assert routing.result().sum(1).tolist() == [100] * 3


@pytest.mark.parametrize("online", [False, True])
def test_routes_are_judged_by_the_experience_that_trained_a_subnetwork(online):
    routing, capacity = RoutingAccuracy(), Capacity()
    evaluator = EvaluationPlugin(routing, capacity)
    strategy, benchmark = make(GRAPAPlus, "digits-domains", evaluator)
    own = {}
    for index in 2, 1:
        stream = [benchmark.train_stream[index]]
        if online:
            stream = split_online_stream(
                stream, 160, access_task_boundaries=True, seed=0
            )
        before = set(strategy.model.subnetworks)
        strategy.train(stream)
        own[index] = sorted(set(strategy.model.subnetworks) - before)
    values = strategy.eval(benchmark.test_stream)
    model = strategy.model.eval()
    counts = [
        model.route(batch(e)[0]).bincount(minlength=len(model.subnetworks))
        for e in benchmark.test_stream
    ]
    counts[0].zero_()
    assert torch.equal(routing.result(), torch.stack(counts))
    shares = [int(counts[index][ids].sum()) / 100 for index, ids in own.items()]
    assert values[f"Routing_Acc/{TEST}"] == mean(*shares)
    assert min(shares) > 0.7
    assert capacity.result()["Used_Fraction"] == model.usage().used_fraction
