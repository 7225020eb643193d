"""Two regression tasks in one network, on plain PyTorch datasets.

python examples/regression.py
"""

import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_isolation import GRAPAPlus

FUNCTIONS = [
    lambda x: x[:, :1] * x[:, 1:2],  # One output.
    lambda x: torch.stack([x.sum(1).sin(), x.norm(dim=1)], 1),  # Two.
]


def dataset(task, count):
    x = 2 * torch.rand(count, 3) - 1
    labels = DataAttribute([task] * count, "targets_task_labels", use_in_getitem=True)
    pairs = TensorDataset(x, FUNCTIONS[task](x))
    return AvalancheDataset([pairs], data_attributes=[labels])


torch.manual_seed(0)
benchmark = benchmark_from_datasets(train=[dataset(0, 1000), dataset(1, 1000)])
hidden = [nn.Linear(3, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
net = nn.Sequential(*hidden, nn.Linear(64, 1))
strategy = GRAPAPlus(
    model=net,
    optimizer=torch.optim.Adam(net.parameters(), lr=1e-2),
    objective="regression",
    router=False,  # The tasks have the same inputs, so only a label tells them apart.
    evaluator=None,
)
strategy.train(benchmark.train_stream)

x, model = 2 * torch.rand(500, 3) - 1, strategy.model
for task, function in enumerate(FUNCTIONS):
    explained = model.objective.score(model(x, task), function(x))
    print(f"task {task}: {explained:.1%} of the variance explained")
