"""What a task remembers of its sources, so that later calls do not mistake them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from avalanche_isolation._errors import IsolationError, refusal
from avalanche_isolation.benchmarks.sources.columns import learned_column
from avalanche_isolation.benchmarks.sources.labelled_tables import tables_of
from avalanche_isolation.benchmarks.sources.source import (
    TEST_NAMES,
    TRAIN_NAMES,
    class_name,
    listed,
)
from avalanche_isolation.benchmarks.sources.tables import read_table

_SPLITS = (*TRAIN_NAMES, *TEST_NAMES)
# Names that say nothing of a task, so that unrelated sources often have them.
_GENERIC = (
    *("data", "dataset", "datasets", "labels", "labeled", "labelled", "annotations"),
    *("metadata", "export", "images", "img", "photos", "texts", "samples", "examples"),
    *("input", "raw", "processed", "book1", "sheet1", "untitled", *_SPLITS),
)


def remembered_columns(
    source: str,
    learned: Sequence[Sequence[str]],
    modality: str,
    text_column: str | None,
    label_column: str | None,
) -> dict[str, str | None]:
    """Fill the column options that the user left out with the columns of the task.

    :param learned: For each task that may be meant, its columns of inputs and labels.
    """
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


def telling_folder(source: str) -> str:
    """The folder that tells ``spam/data.csv`` from other sources named ``data``.

    It is empty for a source whose own name says what it is.
    """
    path = Path(source)
    names = [path.name if path.is_dir() else path.stem, *path.parent.parts[::-1]]
    own, *above = names[1:] if names[0].casefold() in _SPLITS and names[1:] else names
    telling = (name for name in above if name.casefold() not in _GENERIC)
    return class_name(next(telling, "")) if own.casefold() in _GENERIC else ""


def is_namesake(source: str, folders: Collection[str]) -> bool:
    """Whether a source only shares its name with a task's sources.

    :param folders: The :func:`telling_folder` of each of those.
    """
    folder = telling_folder(source)
    return bool(folder and folders) and not {folder, ""} & {*folders}


def check_default_names(
    requests: Sequence[tuple[str, str]], folders: dict[str, list[str]]
) -> None:
    """Refuse unrelated sources that would become one task through their names alone.

    :param requests: Each task's name, which the user did not give, and its source.
    :param folders: For each task of the model, its sources' :func:`telling_folder`.
    """
    for task, source in requests:
        alike = [other for name, other in requests if name == task]
        if len(set(map(_whole, alike))) > 1:
            reason = f"{listed(alike)} would all become the task {task!r}"
            remedy = (
                "learn each in a call of its own, with task= and a name for it; to "
                f"make one task of them, pass task={task}"
            )
            raise refusal("sources", reason, remedy)
        if is_namesake(source, folders.get(task, ())):
            reason = f"the task {task!r} was learned from a namesake in another folder"
            remedy = f"pass task= with a new name, or task={task} to improve that task"
            raise refusal(source, reason, remedy)


def _whole(source: str) -> Path:
    """``birds/train`` and ``birds/test`` are parts of one source."""
    path = Path(source)
    return path.parent if path.stem.casefold() in _SPLITS else path
