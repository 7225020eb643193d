"""What routing costs: a mixed batch of 256 from four tasks, against a plain pass.

Run ``python benchmarks/speed/routing.py DATA_ROOT``. The tasks are MFKT's, in ``cnn``.
They train only briefly, since accuracy does not change the cost.
"""

from __future__ import annotations

import statistics
import sys
import time

import torch
from torch import Tensor, nn

from avalanche_isolation.benchmarks import named_benchmark
from avalanche_isolation.models import LightCNN
from avalanche_isolation.training import IsolatedPackNet


def _seconds(module: nn.Module, x: Tensor) -> float:
    start = time.process_time()
    with torch.no_grad():
        module(x)
    return time.process_time() - start


def routing_cost(data_root: str, repeats: int = 31) -> dict[str, float]:
    """The median of the routed pass's processor time over the plain one's.

    Routing splits the batch, and small batches suit a CPU's cache. So the plain
    network is also timed on four batches of 64.
    """
    benchmark = named_benchmark("mfkt", data_root=data_root, train_limit=512)
    net = LightCNN(32)
    optimizer = torch.optim.Adam(net.parameters())
    strategy = IsolatedPackNet(
        model=net, optimizer=optimizer, train_epochs=1, evaluator=None
    )
    strategy.train(benchmark.train_stream)
    rows = [e.dataset[row][0] for row in range(64) for e in benchmark.test_stream]
    x, routed, plain = torch.stack(rows), strategy.model, strategy.model.export(0)
    plains = {"in one batch": [x], "in four batches": list(x.split(64))}
    ratios: dict[str, list[float]] = {name: [] for name in plains}
    for _ in range(1 + repeats):  # The first round warms up.
        seconds = _seconds(routed, x)
        for name, parts in plains.items():
            ratios[name].append(seconds / sum(_seconds(plain, part) for part in parts))
    return {name: statistics.median(found[1:]) for name, found in ratios.items()}


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, ratio in routing_cost(sys.argv[1]).items():
        print(f"routed over plain {name}: {ratio:.2f}")
