"""Isolation as one plugin among others, in Avalanche's Naive, on its own benchmark.

    python examples/plugin.py

The accuracy matrix goes to metrics.csv, and two figures to PDF files.
"""

import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin, LRSchedulerPlugin
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_isolation import GRAPAPlugin, IsolatedModel
from avalanche_isolation.evaluation import metrics, plots

x, y = (torch.as_tensor(array) for array in load_digits(return_X_y=True))
parts = []
for rows in slice(1400), slice(1400, None):
    parts.append(TensorDataset(x[rows].float() / 16, y[rows]))
    parts[-1].targets = y[rows].tolist()
benchmark = nc_benchmark(*parts, n_experiences=2, task_labels=True, seed=0)

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(64, 100), nn.ReLU(), nn.Linear(100, 10))
optimizer = torch.optim.AdamW(net.parameters(), lr=1e-2)
schedule = LRSchedulerPlugin(torch.optim.lr_scheduler.StepLR(optimizer, 4))
matrix, logger = metrics.AccuracyMatrix(), metrics.MetricsCSVLogger("metrics.csv")
strategy = Naive(
    model=IsolatedModel(net),
    optimizer=optimizer,
    train_epochs=6,
    train_mb_size=32,
    eval_mb_size=256,
    plugins=[schedule, grapa := GRAPAPlugin()],  # Isolation comes last.
    evaluator=EvaluationPlugin(matrix, metrics.Capacity(), loggers=[logger]),
)
for experience in benchmark.train_stream:
    strategy.train(experience)
    scores = strategy.eval(benchmark.test_stream)

print("ACC {:.1%}".format(scores["ACC/eval_phase/test_stream"]))
print("BWT {:.1%}".format(scores["BWT/eval_phase/test_stream"]))
plots.plot_capacity(strategy.model.usage()).savefig("capacity.pdf")
plots.plot_probes(grapa.records).savefig("probes.pdf")
