"""Running the cells that have no result: tuning first, then the winners' seeds."""

from __future__ import annotations

import math
from pathlib import Path

from rich.console import Console

from avalanche_isolation._errors import refusal
from avalanche_isolation._files import write_text
from avalanche_isolation.experiments.protocol.cells import Cell
from avalanche_isolation.experiments.protocol.parsing import Protocol, describe_point
from avalanche_isolation.experiments.results import (
    Group,
    Study,
    check_output,
    save_study,
    stored_result,
)
from avalanche_isolation.experiments.running.backends import run_cells
from avalanche_isolation.experiments.running.building import Site
from avalanche_isolation.experiments.running.cell_run import lacks_model
from avalanche_isolation.experiments.running.cell_training import measured_cells
from avalanche_isolation.experiments.running.planning import Candidate, Plan, plan_study
from avalanche_isolation.experiments.running.progress import show_progress
from avalanche_isolation.experiments.running.ray_backend import RayBackend


def run_study(
    protocol: Protocol,
    out: Path,
    site: Site,
    backend: int | RayBackend,
    console: Console,
) -> list[str]:
    """Run the cells of ``protocol`` that have no result in ``out``.

    :param backend: Ray, or the number of this machine's processes.
    :return: For each cell that failed, its label and the reason.
    :raises IsolationError: Before any training, if any cell cannot be built.
    """
    check_output(out)
    plans = plan_study(protocol, site)
    try:
        write_text(out / "partial" / ".gitignore", "*\n")
    except OSError as error:
        reason = f"it cannot be written ({error.strerror})"
        raise refusal(str(out), reason, "give another folder with --out") from None
    failures: dict[str, str] = {}
    while True:
        choices = [_choose(plan, out, failures) for plan in plans]
        groups = [_group(p, c, out) for p, c in zip(plans, choices, strict=True)]
        study = Study(title=protocol.title, reference=protocol.reference, groups=groups)
        save_study(out, protocol.name, study)
        cells, labels = _missing(plans, choices, out, site, failures)
        if not cells:
            return list(failures.values())
        with show_progress(out, labels, console) as finish:
            for key, fault in run_cells(cells, out, site, backend):
                if fault is not None:
                    failures[key] = f"{labels[key]}: {fault}"
                finish(key, "failed" if fault else _outcome(out, key))


def _accuracy(cell: Cell, out: Path) -> float | None:
    result = stored_result(out, cell.key)
    return None if result is None else result.acc


def _outcome(out: Path, key: str) -> str:
    result = stored_result(out, key)
    assert result is not None
    return f"{result.acc:.2f}% in {result.train_seconds:.0f} s"


def _choose(plan: Plan, out: Path, failures: dict[str, str]) -> Candidate | None:
    """Pick the first of the best candidates, once each has run or has failed."""
    best, highest = None, -math.inf
    for candidate in plan.candidates:
        if candidate.trial is None:
            return candidate
        accuracy = _accuracy(candidate.trial, out)
        if accuracy is None and candidate.trial.key not in failures:
            return None
        if accuracy is not None and accuracy > highest:
            best, highest = candidate, accuracy
    return best


def _group(plan: Plan, choice: Candidate | None, out: Path) -> Group:
    parts = {"stream": plan.stream, "model": plan.model, "method": plan.method}
    return Group(
        stream=plan.stream.label,
        model=plan.model.label,
        method=plan.method.label,
        cells={cell.seed: cell.key for cell in choice.cells} if choice else {},
        sweeps={
            kind: {"family": part.family, "point": part.point}
            for kind, part in parts.items()
            if part.point
        },
        tuning=[
            {"values": c.values, "cell": c.trial.key, "acc": _accuracy(c.trial, out)}
            for c in plan.candidates
            if c.trial
        ],
        chosen=choice.values if choice else {},
    )


def _missing(
    plans: list[Plan],
    choices: list[Candidate | None],
    out: Path,
    site: Site,
    failures: dict[str, str],
) -> tuple[list[Cell], dict[str, str]]:
    """List the cells to run now, seed by seed, so that methods stay paired."""
    wanted: list[tuple[int, Cell, str]] = []
    for plan, choice in zip(plans, choices, strict=True):
        name = f"{plan.stream.label} / {plan.model.label} / {plan.method.label}"
        for candidate in plan.candidates:
            if candidate.trial is not None:
                label = f"{name} / trying {describe_point(candidate.values)}"
                wanted.append((0, candidate.trial, label))
        for turn, cell in enumerate(choice.cells if choice else ()):
            wanted.append((turn + 1, cell, f"{name} / seed {cell.seed}"))
    cells, labels = {}, {}
    for turn, cell, label in sorted(wanted, key=lambda item: item[0]):
        key, unsaved = cell.key, turn > 0 and lacks_model(cell, out, site)
        if key not in failures and (unsaved or stored_result(out, key) is None):
            cells[key], labels[key] = cell, label
    for cell in list(cells.values()):
        for free in measured_cells(cell, site)[:-1]:
            cells.pop(free.key, None)
    return list(cells.values()), {key: labels[key] for key in cells}
