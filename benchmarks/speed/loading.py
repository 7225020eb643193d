"""How much faster an augmented sample loads than on Avalanche's per-sample PIL path.

Each side shifts, mirrors and normalises the same 32x32 colour images in shuffled
batches, without worker processes.
"""

from __future__ import annotations

from collections import deque
from functools import partial
from typing import Any

import torch
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute, TransformGroups
from avalanche.benchmarks.utils.data_loader import TaskBalancedDataLoader
from PIL import Image
from torchvision import transforms

from avalanche_isolation.benchmarks import heterogeneous_benchmark
from avalanche_isolation.benchmarks.loading import batch_loader
from benchmarks.speed.rivals import BATCH
from benchmarks.speed.timing import Ratios, alternate


class _Pictures:
    """Arrays served as PIL images, as torchvision's CIFAR-10 serves them."""

    def __init__(self, dataset: Any):
        inputs = torch.stack([x for x, _, _ in dataset.eval()])
        pixels = (inputs * 127.5 + 127.5).round().byte()
        self.images = pixels.permute(0, 2, 3, 1).contiguous().numpy()
        self.labels = list(dataset.targets)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[Image.Image, int]:
        return Image.fromarray(self.images[row]), self.labels[row]


def _pil_dataset(dataset: Any) -> AvalancheDataset:
    steps = [
        transforms.RandomCrop(32, padding=4),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.5] * 3, [0.5] * 3),
    ]
    tasks = DataAttribute([0] * len(dataset), "targets_task_labels", True)
    return AvalancheDataset(
        [_Pictures(dataset)],
        data_attributes=[tasks],
        transform_groups=TransformGroups({"train": transforms.Compose(steps)}),
    )


def speedup(data_root: str, repeats: int = 9) -> Ratios:
    """The PIL path's time over ours, in our loader and in stock strategies' own."""
    benchmark = heterogeneous_benchmark(
        ["cifar10"], data_root=data_root, train_limit=2000, augment="flip"
    )
    dataset = benchmark.train_stream[0].dataset
    options: dict[str, Any] = {"batch_size": BATCH, "shuffle": True}
    theirs = TaskBalancedDataLoader(_pil_dataset(dataset), **options)
    ours: dict[str, Any] = {
        "loading": batch_loader(dataset, **options),
        "loading, stock loader": TaskBalancedDataLoader(dataset, **options),
    }
    return {
        name: alternate(partial(deque, theirs, 0), partial(deque, loader, 0), repeats)
        for name, loader in ours.items()
    }
