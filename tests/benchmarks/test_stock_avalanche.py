"""The benchmarks under Avalanche's own strategies and metrics."""

import pytest
import torch
from avalanche.benchmarks import benchmark_with_validation_stream
from avalanche.evaluation import metrics
from avalanche.models import MTSimpleMLP, SimpleMLP
from avalanche.models.packnet import PackNetModel
from avalanche.training import EWC, LwF, Naive, PackNet, Replay
from avalanche.training.plugins import EvaluationPlugin

from avalanche_isolation.benchmarks import heterogeneous_benchmark

pytestmark = pytest.mark.filterwarnings("ignore")
STRATEGIES = {
    Naive: {},
    Replay: {"mem_size": 100},
    LwF: {"alpha": 1, "temperature": 2},
    EWC: {"ewc_lambda": 1},
    PackNet: {"post_prune_epochs": 5, "prune_proportion": 0.5},
}


def build(scenario, **options):
    options |= {"image_size": 8, "channels": 1, "train_limit": 300, "test_limit": 100}
    return heterogeneous_benchmark(["digits"], splits=2, scenario=scenario, **options)


def run(kind, model, benchmark, *measures, **options):
    evaluator = EvaluationPlugin(metrics.accuracy_metrics(experience=True), *measures)
    strategy = kind(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), 0.005),
        criterion=torch.nn.CrossEntropyLoss(),
        train_mb_size=32,
        eval_mb_size=64,
        train_epochs=12,
        evaluator=evaluator,
        **STRATEGIES[kind],
        **options,
    )
    results = []
    for experience in benchmark.train_stream:
        strategy.train(experience, eval_streams=[benchmark.test_stream])
        results.append(strategy.eval(benchmark.test_stream[: len(results) + 1]))
    return results


def accuracy(result, task, position):
    return result[f"Top1_Acc_Exp/eval_phase/test_stream/Task{task:03}/Exp{position:03}"]


def mlp(classes=10):
    return SimpleMLP(classes, input_size=64, hidden_size=64, drop_rate=0)


@pytest.mark.parametrize("kind", STRATEGIES)
def test_stock_strategies_learn_each_task(kind):
    torch.manual_seed(0)
    model = PackNetModel(mlp(5)) if kind is PackNet else MTSimpleMLP(64, 64)
    first, second = run(kind, model, build("task"))
    assert accuracy(first, 0, 0) > 0.8 and accuracy(second, 1, 1) > 0.8


def test_replay_keeps_the_classes_that_stock_metrics_show_naive_to_forget():
    torch.manual_seed(0)
    benchmark = build("class", validation=0.1)
    measures = [
        metrics.forgetting_metrics(experience=True),
        metrics.bwt_metrics(stream=True),
        metrics.forward_transfer_metrics(experience=True),
        metrics.confusion_matrix_metrics(num_classes=10, save_image=False, stream=True),
    ]
    naive = run(Naive, mlp(), benchmark, *measures, eval_every=0)[-1]
    assert naive["ExperienceForgetting/eval_phase/test_stream/Task000/Exp000"] > 0.7
    assert naive["StreamBWT/eval_phase/test_stream"] < -0.7
    assert naive["ConfusionMatrix_Stream/eval_phase/test_stream"].sum() == 100
    assert accuracy(run(Replay, mlp(), benchmark)[-1], 0, 0) > 0.8


def test_avalanches_own_validation_split():
    benchmark = build("task")
    whole = len(benchmark.train_stream[1].dataset)
    split = benchmark_with_validation_stream(benchmark, 30, shuffle=True)
    assert len(split.train_stream[1].dataset) == whole - 30
    assert [t for _, _, t in split.valid_stream[1].dataset] == [1] * 30
