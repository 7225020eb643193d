"""The hashes that tie a cell to its data and its code."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from avalanche_isolation._errors import refusal
from avalanche_isolation.experiments.protocol.catalog import pretrained_source
from avalanche_isolation.experiments.protocol.cells import Cell
from avalanche_isolation.experiments.running.package_code import package_digest
from avalanche_isolation.experiments.running.user_code import code_digest


def sign(cell: Cell, benchmark: Any, folder: Path) -> Cell:
    """Return ``cell`` with the hashes of its data, its weights and all its code."""
    digests = tuple(digest for _, digest in _digests(cell, benchmark, folder))
    return cell.model_copy(update={"digests": digests})


def check_unchanged(cell: Cell, benchmark: Any, folder: Path) -> None:
    """Refuse to go on with other data or code than the cell's key stands for."""
    present = _digests(cell, benchmark, folder)
    if tuple(digest for _, digest in present) != cell.digests:
        changed = [name for name, digest in present if digest not in cell.digests]
        reason = "it has changed since the study started, or differs on this machine"
        raise refusal(", ".join(changed) or "the data", reason, "run the study again")


def _digests(cell: Cell, benchmark: Any, folder: Path) -> list[tuple[str, str]]:
    paths = [part.name for part in (cell.model, cell.method) if ":" in part.name]
    if pretrained_source(cell.model.name, folder):  # A folder may have a colon.
        paths = [path for path in paths if path != cell.model.name]
    inputs = benchmark.info.preprocessing
    base = (
        [(inputs["backbone"], inputs["revision"][:16])] if "backbone" in inputs else []
    )
    return [
        *((source.name, source.sha256[:16]) for source in benchmark.info.sources),
        *base,
        *((path, code_digest(path, folder)) for path in paths),
        ("avalanche_isolation", package_digest()),
    ]
