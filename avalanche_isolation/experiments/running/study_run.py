"""Running the cells that have no result: tuning first, then the winners' seeds."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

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
from avalanche_isolation.experiments.running.planning import Candidate, plan_study
from avalanche_isolation.experiments.running.progress import show_progress
from avalanche_isolation.experiments.running.ray_backend import RayBackend


class _Wanted(NamedTuple):
    """A cell that a study needs. Trials have turn 0, and the seeds follow."""

    turn: int
    cell: Cell
    label: str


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
        groups, wanted = [], list[_Wanted]()
        for group, candidates in plans:
            group, cells = _state(group, candidates, out, failures)
            groups.append(group)
            wanted += cells
        study = Study(title=protocol.title, reference=protocol.reference, groups=groups)
        save_study(out, protocol.name, study)
        if not (missing := _missing(wanted, out, site, failures)):
            return list(failures.values())
        labels = {key: each.label for key, each in missing.items()}
        with show_progress(out, labels, console) as finish:
            to_run = [each.cell for each in missing.values()]
            for key, fault in run_cells(to_run, out, site, backend):
                if fault is not None:
                    failures[key] = f"{labels[key]}: {fault}"
                finish(key, "failed" if fault else _outcome(out, key))


def _outcome(out: Path, key: str) -> str:
    result = stored_result(out, key)
    assert result is not None
    return f"{result.acc:.2f}% in {result.train_seconds:.0f} s"


def _state(
    group: Group, candidates: list[Candidate], out: Path, failures: dict[str, str]
) -> tuple[Group, list[_Wanted]]:
    """Fill in a group as far as its trials have come, and list the cells it needs.

    The first of the best candidates wins, once each has run or has failed.
    """
    group, wanted = group.model_copy(deep=True), []
    for values, trial, _ in candidates:
        if trial is not None:
            result = stored_result(out, trial.key)
            score = result and result.acc
            group.tuning.append({"values": values, "cell": trial.key, "acc": score})
            label = f"{group.title} / trying {describe_point(values)}"
            wanted.append(_Wanted(0, trial, label))
    scores = {i: t["acc"] for i, t in enumerate(group.tuning) if t["acc"] is not None}
    ended = all(t["acc"] is not None or t["cell"] in failures for t in group.tuning)
    if not group.tuning or (ended and scores):
        group.chosen, _, cells = candidates[
            max(scores, key=scores.__getitem__, default=0)
        ]
        for turn, cell in enumerate(cells, 1):
            group.cells[cell.seed] = cell.key
            wanted.append(_Wanted(turn, cell, f"{group.title} / seed {cell.seed}"))
    return group, wanted


def _missing(
    wanted: list[_Wanted], out: Path, site: Site, failures: dict[str, str]
) -> dict[str, _Wanted]:
    """The cells to run now by key, seed after seed, so that methods stay paired."""
    missing = {}
    for each in sorted(wanted, key=lambda each: each.turn):
        key, unsaved = each.cell.key, each.turn and lacks_model(each.cell, out, site)
        if key not in failures and (unsaved or stored_result(out, key) is None):
            missing[key] = each
    for each in list(missing.values()):
        for free in measured_cells(each.cell, site)[:-1]:
            missing.pop(free.key, None)
    return missing
