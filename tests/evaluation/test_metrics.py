import csv
import io

import pytest
import torch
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
from avalanche_isolation.training import IsolatedPackNet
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
    expected = {
        f"Routing_Acc/{TEST}": (counts[0][0] + counts[1][1]) / 200,
        f"Used_Fraction/{TRAIN}": 0.75,
        f"Used_Params/{TRAIN}": model.usage().used_params,
        f"Pruning_Rate/{TRAIN}": 0.5,
        f"Reuse/{TRAIN}": 1.0,
        f"Keep_Ratio/hidden1.weight/{TRAIN}": 0.75,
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
