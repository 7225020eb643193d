"""A cell's state after its last finished experience, in its scratch folder."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

from avalanche.training.templates import SupervisedTemplate

from avalanche_isolation._errors import refusal
from avalanche_isolation.experiments.results import Result, Stored, read


class _Checkpoint(Stored):
    """The measurements so far, and the hash of the strategy's file."""

    results: list[Result]
    sha256: str


def exists(scratch: Path) -> bool:
    """Whether a checkpoint was completed in ``scratch``."""
    return (scratch / "checkpoint.json").exists()


def save(scratch: Path, strategy: SupervisedTemplate, results: list[Result]) -> None:
    """Save a strategy that can be restored, and then the file that vouches for it."""
    if not (hasattr(strategy, "save") and hasattr(strategy, "restore")):
        return
    done = len(results[0].matrix)
    strategy.save(path := scratch / f"{done}.safetensors")
    _Checkpoint(results=results, sha256=_hash(path)).write(scratch / "checkpoint.json")
    (scratch / f"{done - 1}.safetensors").unlink(missing_ok=True)


def restore(
    scratch: Path, strategy: SupervisedTemplate, empty: list[Result]
) -> list[Result]:
    """Restore ``strategy`` and return the measurements so far.

    :param empty: The cell's results before any training.
    :raises IsolationError: If the checkpoint is damaged, or another run's.
    """
    checkpoint = read(_Checkpoint, scratch / "checkpoint.json")
    remedy = "start the cell again"
    if list(map(_origin, checkpoint.results)) != list(map(_origin, empty)):
        reason = "it is of another cell, device or version of a library"
        raise refusal(str(scratch), reason, remedy)
    path = scratch / f"{len(checkpoint.results[0].matrix)}.safetensors"
    if _hash(path) != checkpoint.sha256:
        raise refusal(str(path), "it is damaged", remedy)
    strategy.restore(path)
    return checkpoint.results


def _origin(result: Result) -> tuple[Any, ...]:
    return result.cell.key, result.libraries, result.device.partition(":")[0]


def _hash(path: Path) -> str:
    content = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            content.update(block)
    return content.hexdigest()
