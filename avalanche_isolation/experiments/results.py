"""The files of an output folder. Reading them loads no PyTorch.

``cells/KEY.json`` holds one run's measurements and is never rewritten.
``studies/NAME.json`` lists the cells of one protocol under that protocol's labels. A
study that is replaced, or run with overriding flags, is kept as ``NAME~HASH``.
``partial/`` holds the checkpoints and tracebacks of unfinished cells.

``KEY`` hashes the cell's names, options, settings and seed, its data, a pretrained
model's revision, and the code without its comments and docstrings. It leaves out
labels, paths and the device, so protocols that share a folder reuse each other's cells,
even while both run. A cell that meets changed code or data during a study fails, and so
never stores a result under the old key. Each cell uses one thread, so its numbers do
not depend on ``--jobs``.

Your own modules count as code. Other libraries' versions, and files that your code
opens, do not. After a crash, a cell continues from its last finished experience, unless
it runs on Ray, its device or a library has changed, or its strategy has no ``save`` and
``restore``.
"""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from avalanche_isolation._errors import refusal, suggest
from avalanche_isolation._files import replace_file, user_path, write_text
from avalanche_isolation.evaluation import scores
from avalanche_isolation.evaluation.timeline import Timeline
from avalanche_isolation.experiments.protocol.cells import Cell, digest

VERSION = 1
Accuracies = list["float | None"]


class VersionedFile(BaseModel):
    """A JSON file with a format version."""

    version: int = VERSION

    def write(self, path: Path) -> None:
        """Write atomically, one top-level field a line."""
        lines = [
            f"{json.dumps(key)}:{json.dumps(value, separators=(',', ':'))}"
            for key, value in self.model_dump(mode="json").items()
        ]
        write_text(path, "{" + ",\n".join(lines) + "}\n")


class Result(VersionedFile):
    """What one cell measured. Accuracies are in percent, ``None`` if not measured.

    :param metric: What the accuracies are: another objective gives its own score.
    :param matrix: ``matrix[i][j]`` is the accuracy on ``j`` after training ``i``.
    :param untrained: The accuracies before any training, where FWT applies.
    :param curves: A row like the matrix's for every epoch, if the protocol asks.
    :param timeline: With ``online`` or ``rounds``, the accuracies over the samples
        seen. The matrix then has the rows of the last round.
    :param routing: ``routing[j][k]`` counts the samples of ``j`` routed to ``k``.
    :param told_experience: The method was given each test sample's experience.
    :param told_task: Where a router chose the subnetwork, each experience's final
        accuracy from its own subnetwork.
    :param exact_matches: In generation, whose score is ROUGE-L, each experience's final
        share of answers that are right word for word.
    :param calibration_error: The expected calibration error of the final class
        probabilities, in 15 bins over all test samples.
    :param unknown_auroc: With ``unknown_inputs``, how well ``familiarity`` tells the
        learned half of the stream from the other half.
    :param task_bytes: The bytes that each experience added, if it has its own.
    :param task_cpu_seconds: The processor time of each experience's training.
    :param steps: Gradient steps, those of votes and searches included.
    :param layers: The number of shared weights in each layer.
    :param tasks: For each experience of an isolation method, what it chose and owns.
    :param ownership: A packed sample of some layers' owners.
    """

    cell: Cell
    libraries: dict[str, str]
    device: str
    scenario: str
    experiences: list[str]
    sources: list[dict[str, Any]]
    metric: str = "accuracy"
    told_experience: bool = False
    matrix: list[Accuracies] = []
    untrained: Accuracies = []
    curves: list[Accuracies] = []
    timeline: Timeline | None = None
    routing: list[list[int]] = []
    told_task: Accuracies = []
    exact_matches: Accuracies = []
    calibration_error: float | None = None
    unknown_auroc: float | None = None
    task_bytes: list[int] = []
    task_cpu_seconds: list[float] = []
    train_seconds: float = 0.0
    cpu_seconds: float = 0.0
    steps: int = 0
    used_params: int = 0
    stored_bytes: int = 0
    router_bytes: int = 0
    used_fraction: float | None = None
    warnings: list[str] = []
    layers: dict[str, int] = {}
    tasks: list[dict[str, Any]] = []
    ownership: dict[str, dict[str, Any]] = {}

    @property
    def acc(self) -> float | None:
        """The final accuracy, averaged over experiences."""
        return scores.average_accuracy(self.matrix)

    @property
    def bwt(self) -> float | None:
        """Backward transfer, in points."""
        return scores.backward_transfer(self.matrix)

    @property
    def fwt(self) -> float | None:
        """Forward transfer, in points."""
        return scores.forward_transfer(self.matrix, self.untrained)

    @property
    def told_task_acc(self) -> float | None:
        """The final accuracy if told each sample's task, averaged over experiences."""
        known = [value for value in self.told_task if value is not None]
        return fmean(known) if known else None

    @property
    def exact_match(self) -> float | None:
        """The mean of ``exact_matches``."""
        known = [value for value in self.exact_matches if value is not None]
        return fmean(known) if known else None

    @property
    def bytes_per_task(self) -> float | None:
        """The mean of ``task_bytes``."""
        return fmean(self.task_bytes) if self.task_bytes else None

    @property
    def subnetworks(self) -> int | None:
        """Their number, where it need not be that of the experiences."""
        return len(self.tasks) if self.timeline and self.tasks else None

    @property
    def delays(self) -> list[int | None]:
        """The samples that each boundary took to detect, or ``None`` if it was not."""
        settings = self.cell.settings
        detects = settings.online and not settings.boundaries and self.subnetworks
        timeline = self.timeline if detects and self.scenario != "task" else None
        return timeline.delays(settings.blur // 2) if timeline else []

    @property
    def longest_delay(self) -> int | None:
        """The most samples that a boundary took to detect, of those that were."""
        return max((d for d in self.delays if d is not None), default=None)

    @property
    def routing_acc(self) -> float | None:
        """The share of samples routed to their own experience, averaged over those."""
        shares = [100 * row[j] / sum(row) for j, row in enumerate(self.routing)]
        return sum(shares) / len(shares) if shares else None


class Group(BaseModel):
    """The cells of one stream, model and method, by seed, under their labels.

    :param sweeps: For each of the three that is swept, its label and its point.
    :param tuning: Each candidate's values, with its cell and validation accuracy.
    :param chosen: The candidate that won.
    """

    stream: str
    model: str
    method: str
    cells: dict[int, str]
    sweeps: dict[str, dict[str, Any]] = {}
    tuning: list[dict[str, Any]] = []
    chosen: dict[str, Any] = {}

    @property
    def title(self) -> str:
        """The three labels, as messages give them."""
        return f"{self.stream} / {self.model} / {self.method}"


class Study(VersionedFile):
    """One protocol's cells."""

    title: str
    reference: str | None = None
    groups: list[Group]


@dataclass(frozen=True)
class Run:
    """A result under the labels that one study gives it."""

    study: str
    group: Group
    result: Result


_S = TypeVar("_S", bound=VersionedFile)


def read(kind: type[_S], path: Path) -> _S:
    """Read a result or a study, naming the file if it is damaged or too new."""
    try:
        content = json.loads(path.read_bytes())
        if content["version"] <= VERSION:
            return kind.model_validate(content)
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = "unexpected content" if isinstance(error, ValidationError) else error
        remedy = "restore it, or move it away and run the study again"
        raise refusal(str(path), f"it cannot be read ({cause})", remedy) from None
    reason = f"its format is version {content['version']}, and ours is {VERSION}"
    raise refusal(str(path), reason, "upgrade avalanche_isolation")


def result_path(folder: Path, key: str) -> Path:
    """Where the result of the cell ``key`` lies."""
    return folder / "cells" / f"{key}.json"


def model_path(folder: Path, key: str) -> Path:
    """Where ``run --save-models`` keeps the model of a cell."""
    return folder / "models" / key


def scratch_path(folder: Path, key: str) -> Path:
    """Where an unfinished cell keeps its checkpoint and its progress."""
    return folder / "partial" / key


def stored_result(folder: Path, key: str) -> Result | None:
    """Read the result of the cell ``key``, if it has one.

    :raises IsolationError: If its file is damaged, or holds another cell.
    """
    path = result_path(folder, key)
    if not path.exists():
        return None
    result = read(Result, path)
    if result.cell.key != key:
        reason = f"it holds the result of another cell, {result.cell.key}"
        raise refusal(str(path), reason, "move it away and run the study again")
    return result


def check_output(folder: Path) -> None:
    """Refuse a folder in which writing results would replace someone else's files."""
    listing = folder / "results.csv"
    ours = any(folder.glob("studies/*.json")) or (
        listing.is_file() and listing.read_bytes().startswith(b"method,stream,model,")
    )
    names = ("results.csv", "report.html", "tables", "figures")
    if not ours and (taken := [name for name in names if (folder / name).exists()]):
        reason = f"its {', '.join(taken)} did not come from a study"
        raise refusal(str(folder), reason, "give another folder with --out")


def load_studies(folder: Path, name: str | None = None) -> dict[str, Study]:
    """Read the study ``name`` of an output folder, or all of them."""
    paths = {p.stem: p for p in sorted((folder / "studies").glob("[!.]*.json"))}
    if not paths:
        remedy = "give the folder that `avalanche-isolation run --out` wrote"
        raise refusal(str(folder), "it holds no study", remedy)
    if name is not None and name not in paths:
        raise refusal(str(folder), f"it holds no study {name!r}", suggest(name, paths))
    return {n: read(Study, p) for n, p in paths.items() if name in (None, n)}


def load_runs(folder: str | os.PathLike[str], study: str | None = None) -> list[Run]:
    """Read the finished runs of one study in ``folder``, or of all its studies.

    :param study: The protocol file's name without ``.toml``.
    """
    root = user_path(folder)
    return [
        Run(name, group, result)
        for name, content in load_studies(root, study).items()
        for group in content.groups
        for key in group.cells.values()
        if (result := stored_result(root, key)) is not None
    ]


def save_study(folder: Path, name: str, study: Study) -> None:
    """Write a study. An earlier one with other results stays, as ``NAME~HASH``."""
    path = folder / "studies" / f"{name}.json"
    listed = {key for group in study.groups for key in group.cells.values()}
    for earlier in sorted(path.parent.glob("[!.]*.json")):
        if earlier != path and not earlier.stem.startswith(f"{name}~"):
            continue
        keys = {k for g in read(Study, earlier).groups for k in g.cells.values()}
        only_there = [k for k in keys - listed if result_path(folder, k).exists()]
        if earlier == path and only_there:
            replace_file(path, path.with_stem(f"{name}~{digest(sorted(keys))[:6]}"))
        elif earlier != path and not only_there:
            earlier.unlink()
    study.write(path)
