"""Predicting with Graft and with the router, against the bare module."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from avalanche_isolation import Graft
from avalanche_isolation.benchmarks import heterogeneous_benchmark, named_benchmark
from avalanche_isolation.models import Backbone, LightCNN
from avalanche_isolation.training import IsolatedPackNet
from benchmarks.speed.rivals import build
from benchmarks.speed.timing import Ratios, alternate

_BASE = "timm/resnet18.a1_in1k"
_PHOTOS = ["photos/caltech101", "photos/pacs_sketch", "kmnist", "food101"]


def _mixed(benchmark: Any, size: int) -> torch.Tensor:
    """A batch that takes the test images of all experiences in turn."""
    sets = [experience.dataset for experience in benchmark.test_stream]
    return torch.stack([sets[i % len(sets)][i // len(sets)][0] for i in range(size)])


def _ratio(model: Any, x: torch.Tensor, *label: int) -> list[float]:
    bare = model.export(0)
    with torch.no_grad():
        return alternate(lambda: model(x, *label), lambda: bare(x), 5)


def _all_masked(model: Any) -> Any:
    """Give the tasks that are only a head the mask of another."""
    store = model.engine.store
    changes = next(own.changes for own in store.subnetworks.values() if own.changes)
    for index, own in store.subnetworks.items():
        store = store.with_subnetwork(
            index, replace(own, changes=own.changes or changes)
        )
    model.engine.commit(store)
    return model


def graft(data_root: str) -> Ratios:
    """Batches of 128 images at 64 px, in a pretrained ResNet-18."""
    backbone, ratios = Backbone.open(_BASE), {}
    streams: dict[str, dict[str, Any]] = {
        "four datasets": {"sources": _PHOTOS, "train_limit": 300},
        "CIFAR-100 in 50 tasks": {
            "sources": ["cifar100"],
            "splits": 50,
            "train_limit": 2000,
        },
    }
    for name, options in streams.items():
        benchmark = heterogeneous_benchmark(
            scenario="class",
            data_root=data_root,
            backbone=backbone,
            image_size=64,
            test_limit=500,
            **options,
        )
        net = backbone.classifier(benchmark.n_classes, 64)
        strategy = build(Graft, net, train_epochs=1, train_mb_size=32)
        strategy.train(benchmark.train_stream)
        x = _mixed(benchmark, 128)
        ratios[f"no labels, {name} / the bare model"] = _ratio(strategy.model, x)
    ratios["the same if each has a mask / the bare model"] = _ratio(
        _all_masked(strategy.model), x
    )
    benchmark = heterogeneous_benchmark(
        ["kmnist"],
        data_root=data_root,
        backbone=backbone,
        image_size=64,
        train_limit=500,
    )
    strategy = build(Graft, backbone.classifier(10, 64), router=False, train_mb_size=32)
    strategy.train(benchmark.train_stream)
    labelled = _ratio(strategy.model, _mixed(benchmark, 128), 0)
    return {"one task, by its label / the bare model": labelled, **ratios}


def router(data_root: str) -> Ratios:
    """Mixed batches in ``cnn``, trained briefly: accuracy costs no time."""
    ratios = {}
    for name, stream in {"MFKT": "mfkt", "Split CIFAR-10": "split-cifar10"}.items():
        benchmark = named_benchmark(stream, data_root=data_root, train_limit=3000)
        strategy = build(IsolatedPackNet, LightCNN())
        strategy.train(benchmark.train_stream)
        x = _mixed(benchmark, 256)
        ratios[f"{name} / the bare module"] = _ratio(strategy.model, x)
    return ratios
