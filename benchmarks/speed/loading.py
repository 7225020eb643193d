"""How much faster an augmented sample loads than on Avalanche's per-sample PIL path.

Run ``python benchmarks/speed/loading.py``. Each side shifts, mirrors and normalises
the same 32x32 colour images in shuffled batches, without worker processes.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterable
from typing import Any

import torch
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute, TransformGroups
from avalanche.benchmarks.utils.data_loader import TaskBalancedDataLoader
from PIL import Image
from torchvision import transforms

from avalanche_isolation.benchmarks import heterogeneous_benchmark
from avalanche_isolation.benchmarks.loading import batch_loader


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


def _seconds(loader: Iterable[Any]) -> float:
    start = time.process_time()
    for _ in loader:
        pass
    return time.process_time() - start


def loading_speedup(repeats: int = 9, batch_size: int = 64) -> dict[str, float]:
    """Return the PIL path's processor time over ours, the median of interleaved epochs.

    :return: The ratio for ``batch_loader``, and for our datasets in
        ``avalanche_loader``, which stock strategies use.
    """
    benchmark = heterogeneous_benchmark(["digits_coloured"], augment="flip")
    dataset = benchmark.train_stream[0].dataset
    options: dict[str, Any] = {"batch_size": batch_size, "shuffle": True}
    reference = TaskBalancedDataLoader(_pil_dataset(dataset), **options)
    ours: dict[str, Any] = {
        "batch_loader": batch_loader(dataset, **options),
        "avalanche_loader": TaskBalancedDataLoader(dataset, **options),
    }
    ratios: dict[str, list[float]] = {name: [] for name in ours}
    for _ in range(1 + repeats):  # The first round warms up.
        baseline = _seconds(reference)
        for name, loader in ours.items():
            ratios[name].append(baseline / _seconds(loader))
    return {name: statistics.median(found[1:]) for name, found in ratios.items()}


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, ratio in loading_speedup().items():
        print(f"{name}: {ratio:.1f} times as fast as the PIL path")
