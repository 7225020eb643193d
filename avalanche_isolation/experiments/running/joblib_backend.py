"""Running cells through joblib, so that no cell's failure stops another."""

from __future__ import annotations

import ctypes
import os
import platform
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from joblib import Parallel, delayed, parallel_config
from joblib.externals.loky.process_executor import TerminatedWorkerError

from avalanche_isolation._errors import IsolationError
from avalanche_isolation._files import write_text
from avalanche_isolation.experiments.protocol.cells import Cell
from avalanche_isolation.experiments.running.building import Site
from avalanche_isolation.experiments.running.cell_run import run_cell
from avalanche_isolation.experiments.running.progress import scratch_path

Outcome = tuple[str, "str | None"]
"""A cell's key, and what went wrong if anything did."""
Backend = Callable[[list[Cell], Path, Site], Iterator[Outcome]]
"""Runs cells, puts their results in a folder, and yields each as it ends."""


def execute(cells: list[Cell], out: Path, site: Site, jobs: int) -> Iterator[Outcome]:
    """Run cells, in this process if ``jobs`` is 1, and yield each as it ends."""
    left = {cell.key: cell for cell in cells}
    try:
        for key, error in _parallel(cells, out, site, jobs if len(cells) > 1 else 1):
            del left[key]
            yield key, error
    except TerminatedWorkerError:
        # A dead worker takes the pool with it. One cell at a time shows which is
        # to blame, and may leave the memory that was lacking.
        for key, cell in left.items():
            try:
                yield from _parallel([cell], out, site, jobs)
            except TerminatedWorkerError:
                yield key, "its process died, most likely for lack of memory"


def _parallel(cells: list[Cell], out: Path, site: Site, jobs: int) -> Iterator[Outcome]:
    with parallel_config("loky", inner_max_num_threads=1):
        parallel = Parallel(jobs, return_as="generator_unordered", batch_size=1)
    return parallel(delayed(_attempt)(cell, out, site, os.getpid()) for cell in cells)


def _attempt(cell: Cell, out: Path, site: Site, driver: int) -> Outcome:
    prepare_process(driver)
    try:
        run_cell(cell, out, site)
    except IsolationError as error:
        return cell.key, str(error)
    except Exception as error:
        log = scratch_path(out, cell.key) / "error.log"
        write_text(log, traceback.format_exc())
        return cell.key, f"{type(error).__name__}: {error} (traceback in {log})"
    return cell.key, None


def keep_freed_memory() -> None:
    """Stop glibc from mapping and unmapping every large activation at every step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-1, 2**30)  # M_TRIM_THRESHOLD
        mallopt(-3, 2**25)  # M_MMAP_THRESHOLD, at its maximum


@cache
def prepare_process(driver: int) -> None:
    """Set up the allocator, and have a worker end with the process ``driver``."""
    keep_freed_memory()
    if os.getpid() != driver and os.name == "posix":
        threading.Thread(target=_exit_with, args=(driver,), daemon=True).start()


def _exit_with(driver: int) -> None:
    """End this worker once the study is killed, which joblib's would outlive."""
    while os.getppid() == driver:
        time.sleep(0.5)
    os._exit(1)
