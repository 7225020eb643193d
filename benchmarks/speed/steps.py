"""One training step against another strategy's, on every task but the first."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torchvision
from avalanche.training import Naive
from torch import nn

from avalanche_isolation import AdaptCL, GRAPAPlus, RoutedAdaptCL
from avalanche_isolation.models import LightCNN, ResNet18
from avalanche_isolation.training import IsolatedPackNet
from benchmarks.speed.rivals import (
    Method,
    build,
    sequential_lenet,
    stock_packnet,
    tasks,
)
from benchmarks.speed.timing import Ratios, StepTimer, Turns

_FIXED_GATE = partial(IsolatedPackNet, router=False, post_prune_epochs=0)


def _against(
    reference: Method,
    methods: Mapping[str, Method],
    network: Callable[[], nn.Module],
    benchmark: Any,
    turn: int = 8,
    skip: int = 1,
    **options: Any,
) -> Ratios:
    """Each later task is a repeat. Its first ``skip`` batches allocate, untimed."""
    turns, timers, jobs = Turns(turn), {}, {}
    for name, method in {"reference": reference, **methods}.items():
        torch.manual_seed(0)
        timers[name] = StepTimer(turns)
        strategy = build(method, network(), plugins=[timers[name]], **options)
        jobs[name] = partial(strategy.train, benchmark.train_stream)
    turns.run(jobs)
    theirs = timers["reference"].steps
    return {
        name: [
            sum(timers[name].steps[task][skip:]) / sum(theirs[task][skip:])
            for task in range(1, len(theirs))
        ]
        for name in methods
    }


def cnn(data_root: str) -> Ratios:
    """With one epoch a task, the gates act in every step."""
    methods = {
        "fixed gate, cnn": _FIXED_GATE,
        "thresholds": partial(
            AdaptCL, variant="paper", shared_head=False, router=False
        ),
        "learned reuse": partial(GRAPAPlus, router=False, post_prune_epochs=0),
        "thresholds and learned reuse": partial(RoutedAdaptCL, router=False),
    }
    return _against(Naive, methods, LightCNN, tasks(data_root, 6, 33), turn=2)


def resnet(data_root: str) -> Ratios:
    """At its full width."""
    methods = {"fixed gate, resnet18": _FIXED_GATE}
    return _against(Naive, methods, ResNet18, tasks(data_root, 6, 4), turn=1)


def packnet(data_root: str) -> Ratios:
    """One epoch before pruning and one after."""
    ours, benchmark = partial(_FIXED_GATE, post_prune_epochs=1), tasks(data_root, 6, 24)
    ratios: Ratios = {}
    for name, fused in {"packnet": True, "packnet, unfused Adam": False}.items():
        options = {"train_epochs": 2, "fused": fused}
        ratios |= _against(
            stock_packnet, {name: ours}, sequential_lenet, benchmark, **options
        )
    return ratios


def options(data_root: str) -> Ratios:
    """On torchvision's ResNet-18, since this package's networks choose their layout."""
    plain = partial(GRAPAPlus, router=False, post_prune_epochs=0)
    methods = {
        "bf16": partial(plain, precision="bf16"),
        "accumulate": partial(plain, accumulate=4),
        "channels_last": partial(plain, channels_last=True),
    }
    network = partial(torchvision.models.resnet18, num_classes=10)
    return _against(plain, methods, network, tasks(data_root, 4, 12, 64), 1, skip=4)
