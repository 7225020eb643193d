"""AdaptCL and fine-tuning on three domains of digits, without task labels."""

import torch
from avalanche.benchmarks import ni_benchmark
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.models import SimpleMLP
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset

from adaptcl import AdaptCL


def domains(rows: slice) -> TensorDataset:
    """The digits as they are, then with their pixels permuted, then inverted."""
    x, y = (torch.as_tensor(array[rows]) for array in load_digits(return_X_y=True))
    x = x.float() / 8 - 1
    order = torch.randperm(64, generator=torch.Generator().manual_seed(0))
    dataset = TensorDataset(torch.cat([x, x[:, order], -x]), y.repeat(3))
    dataset.targets = y.tolist() * 3
    return dataset


def main():
    train, test = domains(slice(1400)), domains(slice(1400, None))
    thirds = torch.arange(len(train)).view(3, -1).tolist()
    benchmark = ni_benchmark(train, test, 3, fixed_exp_assignment=thirds)
    for method in Naive, AdaptCL:
        torch.manual_seed(0)
        model = SimpleMLP(input_size=64, hidden_size=256, drop_rate=0)
        strategy = method(
            model=model,
            optimizer=torch.optim.SGD(model.parameters(), 0.02, momentum=0.9),
            train_epochs=4,
            train_mb_size=32,
            eval_mb_size=128,
            evaluator=EvaluationPlugin(accuracy_metrics(stream=True), loggers=[]),
        )
        strategy.train(benchmark.train_stream)
        (accuracy,) = strategy.eval(benchmark.test_stream).values()
        print(f"{method.__name__}: {accuracy:.1%} on all three domains")


if __name__ == "__main__":
    main()
