"""Running cells in this machine's processes or on Ray. No failure stops another."""

from __future__ import annotations

import shutil
import tempfile
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from avalanche_isolation._errors import IsolationError
from avalanche_isolation._files import user_path, write_text
from avalanche_isolation._processes import Failure, map_in_processes
from avalanche_isolation.experiments import results
from avalanche_isolation.experiments.protocol.cells import Cell
from avalanche_isolation.experiments.running.building import Site
from avalanche_isolation.experiments.running.cell_run import run_cell, store
from avalanche_isolation.experiments.running.ray_backend import RayBackend


def run_cells(
    cells: list[Cell], out: Path, site: Site, backend: int | RayBackend
) -> Iterator[tuple[str, str | None]]:
    """Put the results in ``out``. Yield each cell's key as it ends, and any fault.

    :param backend: Ray, or the number of this machine's processes.
    """
    outcomes: Iterator[tuple[int, Any]]
    if isinstance(backend, int):
        outcomes = map_in_processes(partial(_attempt, out, site), cells, backend)
    else:
        root = user_path(site.data_root or "data").absolute()
        there = replace(
            site, folder=site.folder.absolute(), data_root=root, device=backend.device
        )
        outcomes = backend.map(partial(_attempt_elsewhere, there), cells)
    for position, outcome in outcomes:
        key, fault = cells[position].key, None
        scratch = results.scratch_path(out, key)
        if isinstance(outcome, Failure):
            fault = outcome.reason
            if outcome.details:
                write_text(log := scratch / "error.log", outcome.details)
                fault += f" (traceback in {log})"
        elif outcome is not None:
            sent, model = outcome
            store(out, key, sent, partial(_write_files, model) if model else None)
            shutil.rmtree(scratch, ignore_errors=True)
        yield key, fault


def _attempt(out: Path, site: Site, cell: Cell) -> Failure | None:
    try:
        run_cell(cell, out, site)
    except IsolationError as error:
        return Failure(str(error))
    except Exception as error:
        return Failure(f"{type(error).__name__}: {error}", traceback.format_exc())
    return None


def _attempt_elsewhere(site: Site, cell: Cell) -> Any:
    """Return the results and the model's files, as a worker may have another disk."""
    with tempfile.TemporaryDirectory() as name:
        out = Path(name)
        model = results.model_path(out, cell.key)
        return _attempt(out, site, cell) or (
            [results.read(results.Result, path) for path in out.glob("cells/*.json")],
            {
                file.relative_to(model).as_posix(): file.read_bytes()
                for file in filter(Path.is_file, model.rglob("*"))
            },
        )


def _write_files(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
