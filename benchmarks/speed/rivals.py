"""The strategies and data that the rows compare, set up alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from avalanche.models.packnet import PackNetModel, PackNetPlugin
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch import nn

from avalanche_isolation.benchmarks import heterogeneous_benchmark

BATCH = 64
Method = Callable[..., Any]
_TEN_CLASSES = ("mnist", "fashion_mnist", "kmnist", "usps", "cifar10", "food101")


def tasks(data_root: str, count: int, batches: int, size: int = 32) -> Any:
    """Up to six tasks of ten classes, so that one head suits them all."""
    return heterogeneous_benchmark(
        _TEN_CLASSES[:count],
        data_root=data_root,
        train_limit=batches * BATCH,
        test_limit=256,
        image_size=size,
    )


def build(method: Method, net: nn.Module, fused: bool = True, **options: Any) -> Any:
    """A strategy with the Adam that studies use, and an evaluator without metrics."""
    defaults = {
        "train_epochs": 1,
        "train_mb_size": BATCH,
        "evaluator": EvaluationPlugin,
    }
    optimizer = torch.optim.Adam(net.parameters(), lr=2e-3, fused=fused)
    return method(model=net, optimizer=optimizer, **defaults | options)


def stock_packnet(*, model: nn.Module, plugins: list[Any], **options: Any) -> Naive:
    """Avalanche's ``PackNet``, from its parts, since that class drops ``plugins``."""
    packed = PackNetModel(nn.Sequential(*model.children()))
    return Naive(model=packed, plugins=[*plugins, PackNetPlugin(1, 0.75)], **options)


def sequential_lenet() -> nn.Sequential:
    """LeNet-5 in a form that Avalanche's PackNet accepts."""
    return nn.Sequential(
        *(nn.Conv2d(3, 6, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU()),
        nn.Linear(84, 10),
    )
