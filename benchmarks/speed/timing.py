"""Timing rivals in short turns, so that a machine's changing load hits them alike."""

from __future__ import annotations

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from avalanche.core import SupervisedPlugin

Ratios = dict[str, list[float]]
"""For each row of a table, its ratio in every repeat."""


def seconds(work: Callable[[], object]) -> float:
    """The processor time that this thread spends on ``work``."""
    start = time.thread_time()
    work()
    return time.thread_time() - start


def alternate(
    ours: Callable[[], object], theirs: Callable[[], object], repeats: int
) -> list[float]:
    """The ratios of two short jobs' times, after one round that warms up."""
    return [seconds(ours) / seconds(theirs) for _ in range(1 + repeats)][1:]


class Turns:
    """Runs long jobs on a thread each, of which one works at a time.

    :param steps: The number of :meth:`step` calls in a turn.
    """

    def __init__(self, steps: int):
        self._steps, self._count = steps, 0
        self._waiting: deque[threading.Event] = deque()

    def _hand_over(self) -> None:
        self._count = 0
        if self._waiting:
            self._waiting.popleft().set()

    def step(self) -> None:
        """Count a step of the running job, and let the others go if its turn is up."""
        self._count += 1
        if self._count == self._steps:
            self._waiting.append(turn := threading.Event())
            self._hand_over()
            turn.wait()

    def run(self, jobs: Mapping[str, Callable[[], object]]) -> dict[str, float]:
        """Run the jobs to their ends, and return each one's processor time."""

        def in_turns(job: Callable[[], object], turn: threading.Event) -> float:
            turn.wait()
            try:
                return seconds(job)
            finally:
                self._hand_over()

        self._waiting.extend(threading.Event() for _ in jobs)
        with ThreadPoolExecutor(len(jobs)) as pool:
            times = pool.map(in_turns, jobs.values(), list(self._waiting))
            self._hand_over()
            return dict(zip(jobs, times, strict=True))


class StepTimer(SupervisedPlugin):
    """Takes a strategy's turns, and times its steps without their loading.

    :ivar steps: The time of each step, by experience.
    :ivar last_epoch: The time of the latest epoch, loading included.
    """

    def __init__(self, turns: Turns):
        super().__init__()
        self._turns = turns
        self.steps: dict[int, list[float]] = defaultdict(list)

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self._epoch_start = time.thread_time()

    def after_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self.last_epoch = time.thread_time() - self._epoch_start

    def before_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        self._start = time.thread_time()

    def after_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        spent = time.thread_time() - self._start
        self.steps[strategy.clock.train_exp_counter].append(spent)
        self._turns.step()
