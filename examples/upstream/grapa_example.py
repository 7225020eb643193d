"""GRAPA on five tasks of two digits each, with a multi-head network."""

import warnings

import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.evaluation.metrics import accuracy_metrics, forgetting_metrics
from avalanche.models import MTSimpleMLP
from avalanche.training.plugins import EvaluationPlugin
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset

from grapa import GRAPA


def digits(rows: slice) -> TensorDataset:
    x, y = (torch.as_tensor(array[rows]) for array in load_digits(return_X_y=True))
    dataset = TensorDataset(x.float() / 16, y)
    dataset.targets = y.tolist()
    return dataset


def main():
    warnings.filterwarnings("ignore", "No loggers")
    torch.manual_seed(0)
    # SplitMNIST(5, return_task_id=True) is the same benchmark on larger images.
    train, test = digits(slice(1400)), digits(slice(1400, None))
    benchmark = nc_benchmark(train, test, n_experiences=5, task_labels=True, seed=0)
    model = MTSimpleMLP(input_size=64, hidden_size=256)
    metrics = accuracy_metrics(stream=True), forgetting_metrics(stream=True)
    strategy = GRAPA(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=1e-4),
        train_epochs=6,
        train_mb_size=32,
        eval_mb_size=128,
        evaluator=EvaluationPlugin(*metrics, loggers=[]),
    )
    for task, experience in enumerate(benchmark.train_stream):
        strategy.train(experience)
        results = strategy.eval(benchmark.test_stream[: task + 1])
        best = max(strategy.grapa.probes[task], key=lambda probe: probe.reward)
        print(f"task {task}: pruned {best.rate:.0%} of the free weights")
    accuracy = results[f"Top1_Acc_Stream/eval_phase/test_stream/Task{task:03}"]
    print(f"accuracy: {accuracy:.1%}")
    print(f"forgetting: {results['StreamForgetting/eval_phase/test_stream']:.1%}")


if __name__ == "__main__":
    main()
