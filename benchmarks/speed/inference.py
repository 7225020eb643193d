"""Predicting with a finished model, against the bare module."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from avalanche_isolation.benchmarks import named_benchmark
from avalanche_isolation.models import MLP, LightCNN, ResNet18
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


def _with_copies(model: Any, count: int) -> Any:
    """Repeat the last task under new labels: the time does not depend on its values."""
    store = model.engine.store
    last = store.subnetworks[store.next_id - 1]
    for label in range(store.next_id, count):
        masks = {name: bits.clone() for name, bits in last.masks.items()}
        store = store.added(replace(last, label=label, masks=masks), store.ledger)
    model.engine.commit(store)
    return model


def many_tasks(data_root: str, repeats: int = 3, tasks: int = 50) -> Ratios:
    """A batch of 256 from 50 tasks, in networks of which the cache holds few copies."""
    benchmark = named_benchmark("digits", train_limit=16)
    x, labels = torch.randn(256, 3, 32, 32), torch.arange(256) % tasks
    groups, ratios = [x[labels == label] for label in range(tasks)], {}
    for name, net in {"ResNet-18": ResNet18(), "MLP": MLP(2000)}.items():
        strategy = build(IsolatedPackNet, net, router=False, post_prune_epochs=0)
        strategy.train(benchmark.train_stream[:2])
        model, bare = _with_copies(strategy.model, tasks), strategy.model.export(1)
        key = f"50 tasks, {name} / the bare module on each task's samples"
        with torch.no_grad():
            ratios[key] = alternate(
                lambda model=model: model(x, labels),
                lambda bare=bare: [*map(bare, groups)],
                repeats,
            )
    return ratios
