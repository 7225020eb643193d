"""Start from ImageNet weights, and measure the gain on PACS, task by task.

    python examples/pretrained.py DATA_ROOT

Needs ``pip install timm``, and downloads ``timm/resnet18.a1_in1k``. Nothing but the
network changes: free weights keep the values that it has when training starts.
"""

import sys

import timm
import torch
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training.plugins import EvaluationPlugin

from avalanche_isolation import GRAPAPlus
from avalanche_isolation.benchmarks import named_benchmark
from avalanche_isolation.training import LinearDecayPlugin

benchmark = named_benchmark(
    "pacs", data_root=sys.argv[1], scenario="task", train_limit=1000
)


def accuracies(pretrained: bool) -> list[float]:
    """Each task's test accuracy in percent, after the whole stream."""
    torch.manual_seed(0)
    net = timm.create_model("resnet18.a1_in1k", pretrained=pretrained)
    strategy = GRAPAPlus(
        model=net,
        optimizer=torch.optim.Adam(net.parameters(), lr=2e-3, fused=True),
        train_epochs=5,
        router=False,
        plugins=[LinearDecayPlugin()],
        evaluator=EvaluationPlugin(accuracy_metrics(experience=True)),
    )
    strategy.train(benchmark.train_stream)
    return [100 * value for value in strategy.eval(benchmark.test_stream).values()]


print("| task | random | pretrained | gain |\n| --- | --- | --- | --- |")
rows = zip(benchmark.info.names, accuracies(False), accuracies(True), strict=True)
for name, random, pretrained in rows:
    print(f"| {name} | {random:.1f} | {pretrained:.1f} | {pretrained - random:+.1f} |")
