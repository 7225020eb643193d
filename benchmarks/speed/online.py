"""The time for each sample of an online stream whose boundaries are hidden."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.training import Naive

from avalanche_isolation import GRAPAPlus
from avalanche_isolation.benchmarks import named_benchmark, online_stream
from avalanche_isolation.models import LightCNN
from benchmarks.speed.rivals import Method, build
from benchmarks.speed.timing import Ratios, Turns

_TASK = 10_000


class _TakingTurns(SupervisedPlugin):
    """Notes the thread's processor time after each small experience."""

    def __init__(self, turns: Turns):
        super().__init__()
        self.turns, self.times = turns, list[float]()

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self.times.append(time.thread_time())
        self.turns.step()


def _train(method: Method, stream: Any, size: int, timer: _TakingTurns) -> None:
    net = LightCNN(in_channels=1, width=8)
    strategy = build(method, net, train_mb_size=size, plugins=[timer])
    strategy.train(stream, eval_streams=[])
    getattr(strategy, "finish", lambda: None)()


def _race(
    methods: list[Method], stream: Any, size: int
) -> tuple[dict[str, float], dict[str, list[float]]]:
    """Each method's whole time, and its clock after each small experience."""
    turns = Turns(20)
    timers = {method.__name__: _TakingTurns(turns) for method in methods}
    jobs: dict[str, Callable[[], object]] = {
        m.__name__: partial(_train, m, stream, size, timers[m.__name__])
        for m in methods
    }
    return turns.run(jobs), {name: timer.times for name, timer in timers.items()}


def per_sample(data_root: str) -> Ratios:
    """``cnn8`` on MNIST and its permutation. Ending each task is included."""
    whole = named_benchmark("mnist-strong", data_root=data_root, train_limit=_TASK)
    ratios = {}
    for size in 32, 10:
        stream = online_stream(whole.train_stream[:2], size)
        seconds, _ = _race([Naive, GRAPAPlus], stream, size)
        key = f"GRAPAPlus, batches of {size} / Avalanche's `Naive`"
        ratios[key] = [seconds["GRAPAPlus"] / seconds["Naive"]]
    return ratios | _growth(data_root)


def _growth(data_root: str) -> Ratios:
    """One task of 50,000 samples. ``Naive`` takes the machine's changing load out."""
    whole = named_benchmark("mnist-strong", data_root=data_root, train_limit=5 * _TASK)
    _, clocks = _race([Naive, GRAPAPlus], online_stream(whole.train_stream[:1], 64), 64)
    ours, theirs = clocks["GRAPAPlus"], clocks["Naive"]
    short, long = (
        (ours[end] - ours[0]) / (theirs[end] - theirs[0])
        for end in (len(ours) // 10, -1)
    )
    return {"GRAPAPlus over 50,000 samples / over the first 5,000": [long / short]}
