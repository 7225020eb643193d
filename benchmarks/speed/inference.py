"""Predicting with a finished model, against the bare module."""

from __future__ import annotations

import torch

from avalanche_isolation.benchmarks import named_benchmark
from avalanche_isolation.models import LightCNN
from avalanche_isolation.training import IsolatedPackNet
from benchmarks.speed.rivals import build
from benchmarks.speed.timing import Ratios, alternate


def predicting(data_root: str, repeats: int = 31) -> Ratios:
    """A batch of 256 from MFKT in ``cnn``, trained briefly: accuracy costs no time.

    Routing splits the batch, and small batches suit a CPU's cache. So the bare module
    is also timed on four batches of 64.
    """
    benchmark = named_benchmark("mfkt", data_root=data_root, train_limit=512)
    strategy = build(IsolatedPackNet, LightCNN())
    strategy.train(benchmark.train_stream)
    rows = [e.dataset[row][0] for row in range(64) for e in benchmark.test_stream]
    x, labels = torch.stack(rows), torch.ones(len(rows), dtype=torch.long)
    model, bare = strategy.model, strategy.model.export(1)
    pairs = {
        "evaluating": (lambda: model(x, labels), lambda: bare(x)),
        "routed": (lambda: model(x), lambda: bare(x)),
        "routed, in parts": (lambda: model(x), lambda: [*map(bare, x.split(64))]),
    }
    with torch.no_grad():
        return {name: alternate(*pair, repeats) for name, pair in pairs.items()}
