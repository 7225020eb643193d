"""A cell's files: its lock, its checkpoint, and in the end its results and model."""

from __future__ import annotations

import shutil
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from avalanche_isolation._files import file_hash, replace_file, staging_folder
from avalanche_isolation.experiments.protocol.cells import Cell
from avalanche_isolation.experiments.results import (
    Result,
    VersionedFile,
    model_path,
    read,
    result_path,
    scratch_path,
)
from avalanche_isolation.experiments.running.building import Site
from avalanche_isolation.experiments.running.cell_training import CellTraining

_CHECKPOINT = "checkpoint.json"


class _Checkpoint(VersionedFile):
    """The measurements so far, and the hash of the strategy's file."""

    results: list[Result]
    sha256: str


def lacks_model(cell: Cell, out: Path, site: Site) -> bool:
    """Whether models are kept, and this cell's is not there."""
    return site.save_model is not None and not model_path(out, cell.key).exists()


def run_cell(cell: Cell, out: Path, site: Site) -> None:
    """Write the result of ``cell`` below ``out``, unless another process has."""
    scratch = scratch_path(out, cell.key)
    scratch.parent.mkdir(parents=True, exist_ok=True)
    lock, threads = scratch.with_suffix(".lock"), torch.get_num_threads()
    with FileLock(lock), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", UserWarning)
        if not result_path(out, cell.key).exists() or lacks_model(cell, out, site):
            torch.set_num_threads(1)  # Sums round differently with more.
            try:
                training = _resumed(cell, site, scratch, caught)
                results = training.run(partial(_save_checkpoint, training))
                given = training.strategy, training.benchmark, cell, site
                save = site.save_model and partial(site.save_model, *given)
                store(out, cell.key, results, save)
            finally:
                torch.set_num_threads(threads)
        shutil.rmtree(scratch, ignore_errors=True)
    lock.unlink(missing_ok=True)


def store(
    out: Path, key: str, results: Iterable[Result], save: Callable[[Path], Any] | None
) -> None:
    """Add the results and the model that ``out`` lacks. Each appears whole.

    :param save: Writes the model of the cell ``key`` into an empty folder.
    """
    if save is not None and not (path := model_path(out, key)).exists():
        with staging_folder(path.parent) as staging:
            (staging / key).mkdir()
            save(staging / key)
            replace_file(staging / key, path)
    for result in results:
        if not (path := result_path(out, result.cell.key)).exists():
            result.write(path)


def _save_checkpoint(training: CellTraining) -> None:
    """Save a strategy that can be restored, and then the file that gives its hash."""
    strategy, scratch, results = training.strategy, training.scratch, training.results
    if hasattr(strategy, "save") and hasattr(strategy, "restore"):
        done = len(results[0].matrix)
        strategy.save(path := scratch / f"{done}.safetensors")
        _Checkpoint(results=results, sha256=file_hash(path)).write(
            scratch / _CHECKPOINT
        )
        (scratch / f"{done - 1}.safetensors").unlink(missing_ok=True)


def _resumed(cell: Cell, site: Site, scratch: Path, caught: list[Any]) -> CellTraining:
    """Go on from the checkpoint, unless it is damaged or another run's."""
    training = CellTraining(cell, site, scratch, caught)
    if not (scratch / _CHECKPOINT).exists():
        return training
    # A user's `restore` may raise anything, and stop half way.
    with suppress(Exception):
        saved = read(_Checkpoint, scratch / _CHECKPOINT)
        path = scratch / f"{len(saved.results[0].matrix)}.safetensors"
        same_run = _origins(saved.results) == _origins(training.results)
        if same_run and file_hash(path) == saved.sha256:
            training.strategy.restore(path)
            training.results = saved.results
            return training
    shutil.rmtree(scratch)
    return CellTraining(cell, site, scratch, caught)


def _origins(results: Iterable[Result]) -> list[tuple[Any, ...]]:
    return [(r.cell.key, r.libraries, r.device.partition(":")[0]) for r in results]
