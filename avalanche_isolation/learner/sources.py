"""The sources that a user names: their task, their kind of input and their columns."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from avalanche_isolation._errors import IsolationError, refusal
from avalanche_isolation._text_table import one_line
from avalanche_isolation.benchmarks.sources.columns import learned_column
from avalanche_isolation.benchmarks.sources.labelled_tables import tables_of
from avalanche_isolation.benchmarks.sources.resolve import modalities
from avalanche_isolation.benchmarks.sources.source import (
    TEST_NAMES,
    TRAIN_NAMES,
    class_name,
    listed,
)
from avalanche_isolation.benchmarks.sources.tables import read_table
from avalanche_isolation.learner.folder.manifest import BaseEntry, Manifest

_LONGEST_NAME = 200  # Of a task. A longer one is a text that was given by mistake.
_SPLITS = (*TRAIN_NAMES, *TEST_NAMES)
# Names that say nothing of a task, so that unrelated sources often have them.
_GENERIC = (
    *("data", "dataset", "datasets", "labels", "labeled", "labelled", "annotations"),
    *("metadata", "export", "images", "img", "photos", "texts", "samples", "examples"),
    *("input", "raw", "processed", "book1", "sheet1", "untitled", *_SPLITS),
)


def check_modality(source: str, base: BaseEntry, text_column: str | None) -> None:
    """Refuse images for a model of text, and the reverse."""
    path = Path(source)
    if path.exists() and base.modality not in modalities(path, text_column):
        reason = f"it is no source of {base.modality}s, which {base.name} reads"
        remedy = "keep images and text in two model folders, each with its backbone"
        raise refusal(source, reason, remedy)


def remembered_columns(
    source: str,
    manifest: Manifest,
    task: str | None,
    text_column: str | None,
    label_column: str | None,
) -> dict[str, str | None]:
    """Fill the column options that the user left out with the columns of the task.

    :param task: ``None`` if any of the model's tasks may be meant.
    """
    learned, modality = manifest.columns(task), manifest.base.modality
    options = {"text_column": text_column, "label_column": label_column}
    named = [text_column, label_column, *(name for pair in learned for name in pair)]
    tables = []
    with suppress(IsolationError):  # Reading the source will report it.
        tables = [read_table(file, named) for file in tables_of(Path(source))]
    for position, role in enumerate(("text", "label")):
        option = f"{role}_column"
        if options[option] is None and role in ("label", modality):
            names = [pair[position] if pair else role for pair in learned]
            found = {learned_column(table, role, names, option) for table in tables}
            found = found - {text_column, label_column}
            options[option] = found.pop() if len(found) == 1 else None
    return options


def source_name(source: str) -> str:
    """The name of a source's task. ``birds/train`` is named after its folder."""
    return class_name(_stem(_without_split(source)))


def _task_name(given: Any, source: str) -> str:
    name = source_name(source) if given is None else given
    fits = isinstance(name, str) and name.strip() and len(name) <= _LONGEST_NAME
    if not fits or one_line(name) != name:
        remedy = f"pass task= with one line of up to {_LONGEST_NAME} characters"
        raise refusal("task", f"{name!r:.60} is no name for a task", remedy)
    return class_name(name)


def distinctive_folder(source: str) -> str:
    """The folder that tells ``spam/data.csv`` from other sources named ``data``.

    It is empty for a source whose own name says what it is.
    """
    if source_name(source).casefold() not in _GENERIC:
        return ""
    above = reversed(_without_split(source).parent.parts)
    return class_name(next((n for n in above if n.casefold() not in _GENERIC), ""))


def is_namesake(source: str, manifest: Manifest) -> bool:
    """Whether a task has the source's name, but was learned from unrelated sources."""
    folders = {part.folder for part in manifest.tasks.get(source_name(source), ())}
    folder = distinctive_folder(source)
    return bool(folder and folders) and not {folder, ""} & folders


def named_tasks(
    sources: Sequence[str], given: str | None, manifest: Manifest | None
) -> list[tuple[str, str]]:
    """Pair each source with its task's name, which is ``given`` or else its own.

    Unrelated sources that would become one task through their names are refused.
    """
    requests = [(_task_name(given, source), source) for source in sources]
    for task, source in requests if given is None else ():
        alike = [other for name, other in requests if name == task]
        if len(set(map(_without_split, alike))) > 1:
            reason = f"{listed(alike)} would all become the task {task!r}"
            remedy = (
                "learn each in a call of its own, with task= and a name for it; to "
                f"make one task of them, pass task={task}"
            )
            raise refusal("sources", reason, remedy)
        if manifest and is_namesake(source, manifest):
            reason = f"the task {task!r} was learned from a namesake in another folder"
            remedy = f"pass task= with a new name, or task={task} to improve that task"
            raise refusal(source, reason, remedy)
    return requests


def _stem(path: Path) -> str:
    return path.name if path.is_dir() else path.stem


def _without_split(source: str) -> Path:
    """``birds/train`` and ``birds/test`` are both of the source ``birds``."""
    path = Path(source)
    return (
        path.parent if _stem(path).casefold() in _SPLITS and path.parent.name else path
    )
