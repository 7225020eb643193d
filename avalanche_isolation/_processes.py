"""Calling a function on many items in other processes, for studies and ``learn``."""

from __future__ import annotations

import ctypes
import os
import platform
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

from joblib import Parallel, cpu_count, delayed, parallel_config
from joblib.externals.loky.process_executor import TerminatedWorkerError

T = TypeVar("T")
_MOST_JOBS = 4  # Each process holds its own PyTorch, network and data.


class Failure(NamedTuple):
    """Why a call gave no result, with a traceback if there is one."""

    reason: str
    details: str = ""


def default_jobs(device: str) -> int:
    """How many processes to use. Several would compete for one accelerator's memory."""
    return min(cpu_count(), _MOST_JOBS) if device == "cpu" else 1


def map_in_processes(
    function: Callable[[Any], T], items: Sequence[Any], jobs: int, threads: int = 1
) -> Iterator[tuple[int, T | Failure]]:
    """Yield each item's position and result as it ends. One job runs in this process.

    An item whose process dies gets a :class:`Failure`, and stops no other.

    :param threads: The most that each process may use.
    """

    def start(calls: dict[int, Any], jobs: int) -> Iterator[tuple[int, T]]:
        with parallel_config("loky", inner_max_num_threads=threads):
            pool = Parallel(
                jobs, return_as="generator_unordered", batch_size=1, max_nbytes=None
            )
        return pool(delayed(_call)(function, *c, os.getpid()) for c in calls.items())

    left = dict(enumerate(items))
    try:
        for position, result in start(dict(left), jobs if len(items) > 1 else 1):
            del left[position]
            yield position, result
    except TerminatedWorkerError:
        # A dead worker takes the pool with it. One item at a time shows which is
        # to blame, and may leave the memory that was lacking.
        for position, item in left.items():
            try:
                yield from start({position: item}, jobs)
            except TerminatedWorkerError:
                reason = "its process died, most likely for lack of memory"
                yield position, Failure(reason)


def _call(function: Any, position: int, item: Any, parent: int) -> tuple[int, Any]:
    prepare_process(parent)
    return position, function(item)


def keep_freed_memory() -> None:
    """Stop glibc from mapping and unmapping every large activation at every step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-1, 2**30)  # M_TRIM_THRESHOLD
        mallopt(-3, 2**25)  # M_MMAP_THRESHOLD, at its maximum


@cache
def prepare_process(parent: int) -> None:
    """Set up the allocator, and have a worker end with the process ``parent``."""
    keep_freed_memory()
    if os.getpid() != parent and os.name == "posix":
        threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _exit_with(parent: int) -> None:
    """End this worker once its parent is killed, which joblib's would outlive."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
