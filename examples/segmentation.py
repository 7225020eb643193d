"""Three segmentation tasks in one convolutional network.

python examples/segmentation.py
"""

import torch
from torch import nn

from avalanche_isolation import GRAPAPlus
from avalanche_isolation.benchmarks import named_benchmark


def block(inputs, outputs):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


torch.manual_seed(0)
benchmark = named_benchmark("digits-segmentation", image_size=8, train_limit=400)
net = nn.Sequential(block(3, 24), block(24, 24), nn.Conv2d(24, 2, 1))
strategy = GRAPAPlus(
    model=net,
    optimizer=torch.optim.Adam(net.parameters(), lr=1e-2),
    objective="segmentation",  # Pixels with the index 255 are ignored.
    train_mb_size=32,
    evaluator=None,
)
strategy.train(benchmark.train_stream)

model = strategy.model
for task, experience in enumerate(benchmark.test_stream):
    x, masks, _ = experience.dataset.collate_fn(list(experience.dataset))
    logits = model(x, task)  # Samples by classes by height by width.
    print(f"task {task}: {model.objective.score(logits, masks):.1%} mean IoU")
print(logits[0].argmax(0))
