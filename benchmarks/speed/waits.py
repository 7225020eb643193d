"""How often a training step makes the host wait for the device.

These are counts and not ratios. They come from the tests' fake device, so they need no
GPU. A step includes loading its batch.
"""

from __future__ import annotations

import multiprocessing
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import median_high
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.training.templates import SupervisedTemplate
from torch import nn

from avalanche_isolation import training
from avalanche_isolation.benchmarks import named_benchmark
from avalanche_isolation.training import baselines
from benchmarks.speed.rivals import Method, build
from benchmarks.speed.timing import Ratios

_BATCH, _STEPS = 16, 16
_TRIALS = {
    "avalanche_isolation.reuse": "vote step",
    "avalanche_isolation.training.methods": "vote step",  # H2 holds its own.
    "avalanche_isolation.allocation": "probe step",
}
_PRUNE_IN_STEPS = "GRAPAPlus", "RoutedAdaptCL"
#: These add up statistics of a frozen network, in place of training steps.
STEPLESS = "NearestMean", "StreamingLDA", "RanPAC"
_OPTIONS: dict[str, dict[str, Any]] = {
    "GRAPA": {"min_retention": 0.9},
    "PackNetStar": {"expected_tasks": 3},
    "FairPackNet": {"expected_tasks": 3},
    "RanPAC": {"expansion": 100},
}


def methods() -> dict[str, Method]:
    """Every strategy of the package by name, with the options that it needs."""
    found = {n: getattr(m, n) for m in (baselines, training) for n in m.__all__}
    return {
        name: partial(kind, **_OPTIONS.get(name, {}))
        for name, kind in found.items()
        if isinstance(kind, type)
        and issubclass(kind, SupervisedTemplate)
        and kind is not training.IsolatingStrategy
    }


def stepping() -> list[str]:
    """The names of the methods that take training steps."""
    return [name for name in methods() if name not in STEPLESS]


def _calling_policy() -> tuple[str, str] | None:
    """The kind of trial that is running, and the policy's function that runs it."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__package__") not in _TRIALS:
        frame = frame.f_back
    return frame and (_TRIALS[frame.f_globals["__package__"]], frame.f_code.co_name)


class _WaitCounter(SupervisedPlugin):
    """Counts the waits from each step's end to the next one's.

    Trials call no plugin, so there a step ends when the criterion is called.

    :ivar steps: By kind of step, then by task and epoch or trial: each step's count.
    """

    def __init__(self, total: Callable[[], int]):
        super().__init__()
        self._total, self._last, self._task = total, 0, -1
        self.steps: dict[str, dict[Any, list[int]]] = defaultdict(dict)

    def _end_step(self, kind: str, stretch: int | str) -> None:
        before, self._last = self._last, self._total()
        counts = self.steps[kind].setdefault((self._task, stretch), [])
        counts.append(self._last - before)

    def on_loss(self, *_: Any) -> None:
        if trial := _calling_policy():
            self._end_step(*trial)

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self._task += 1

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self._last = self._total()

    def after_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        self._end_step("ordinary step", strategy.clock.train_exp_epochs)


def _network() -> nn.Module:
    body = nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*body, nn.Linear(72, 32), nn.ReLU(), nn.Linear(32, 10))


def count(name: str) -> Ratios:
    """Train a method on two tasks on the fake device, which changes this process.

    :return: The median step of each epoch or trial. For a method that prunes within
        its steps, also the most in any step of each task.
    """
    from tests.devices import fake_device

    torch.manual_seed(0)
    stream = named_benchmark("digits", train_limit=_BATCH * _STEPS, image_size=8)
    counter, criterion = _WaitCounter(fake_device.waits.total), nn.CrossEntropyLoss()
    criterion.register_forward_hook(counter.on_loss)
    options = {"train_epochs": 2, "train_mb_size": _BATCH, "criterion": criterion}
    strategy = build(methods()[name], _network(), device=fake_device.DEVICE, **options)
    # After the method's own plugin, whose work between epochs is no part of a step.
    strategy.plugins.insert(strategy.plugins.index(strategy.clock), counter)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Such short runs learn little, and say so.
        strategy.train(stream.train_stream[:2])
    found: Ratios = {
        f"waits, {name}, {kind}": [median_high(steps) for steps in stretches.values()]
        for kind, stretches in counter.steps.items()
    }
    if name in _PRUNE_IN_STEPS:
        epochs = counter.steps["ordinary step"]
        found[f"waits, {name}, pruning step"] = [max(epochs[t, 0]) for t in (0, 1)]
    return found


def waits(data_root: str) -> Ratios:
    """Every method, on scikit-learn's digits, which need no ``data_root``."""
    with multiprocessing.get_context("spawn").Pool(
        1, torch.set_num_threads, [1]
    ) as pool:
        return {k: v for each in pool.map(count, stepping()) for k, v in each.items()}
