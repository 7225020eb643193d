"""Teach a pretrained model several image tasks with Graft, and predict with it.

    python examples/pretrained.py photos/birds photos/parts

Each source is a folder with a subfolder for each class. This needs the package's
``pretrained`` extra, and downloads the backbone unless that is a local folder.
"""

import argparse

import torch

from avalanche_isolation import Graft, IsolatedModel
from avalanche_isolation.benchmarks import heterogeneous_benchmark
from avalanche_isolation.models import Backbone

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sources", nargs="+")
parser.add_argument("--backbone", default="timm/resnet18.a1_in1k")
parser.add_argument("--image-size", type=int, default=64)
parser.add_argument("--train-limit", type=int, default=500)
args = parser.parse_args()

backbone = Backbone.open(args.backbone)
benchmark = heterogeneous_benchmark(
    args.sources,
    backbone=backbone,  # Images get the backbone's own crop and normalisation.
    image_size=args.image_size,
    train_limit=args.train_limit,
    test_limit=500,
)


def network() -> torch.nn.Module:
    return backbone.classifier(benchmark.n_classes, args.image_size)


torch.manual_seed(0)
net = network()
strategy = Graft(
    model=net,
    optimizer=torch.optim.AdamW(net.parameters()),  # Graft sets its own rates.
    train_epochs=3,  # An upper limit: held-out samples choose when to stop.
    train_mb_size=32,
    evaluator=None,
)
strategy.train(benchmark.train_stream)
print(strategy.model.usage())

strategy.model.save("grafted.safetensors")
model = IsolatedModel.load("grafted.safetensors", network())
for task, name in enumerate(benchmark.info.names):
    dataset = benchmark.test_stream[task].dataset
    x, y, _ = dataset.collate_fn(list(dataset))
    with torch.no_grad():
        accuracy = (model(x, task).argmax(1) == y).float().mean()
        routed = (model.route(x) == task).float().mean()
    print(f"{name}: {accuracy:.1%} correct, {routed:.1%} routed to this task")
