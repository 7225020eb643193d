"""Finding the reader for whatever the user gave as a source."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..._errors import IsolationError, refusal, suggest
from ..._files import user_path
from ...subnets.objectives import Classification, Objective
from .arrays import read_npz
from .columns import find_column
from .digits import DIGITS, read_digits
from .folders import read_folder, read_mask_folder
from .image_lists import image_columns, image_finder
from .labelled_tables import Reading, read_tables, tables_of
from .limits import MAX_HELD
from .public_datasets import KNOWN, read_known
from .sequence_tables import read_sequences
from .source import Source
from .tables import CellError, cell_text, read_table
from .targets import name_of
from .torch_datasets import is_dataset, read_datasets

_TABLE_LAYOUT = (
    "give a .csv, .tsv, .xlsx, .parquet, .json or .jsonl file, or a folder with such "
    "files named train and test"
)


def open_source(
    source: Any,
    reading: Reading,
    objective: Objective = Classification(),  # noqa: B008 (It is frozen.)
    root: Path = Path("data"),
    download: bool = False,
    position: int = 0,
) -> Source:
    """Check a source and list what it holds, without decoding any image.

    :param root: The folder of the known sources. A relative path that leads nowhere
        from here is sought there too.
    :param position: Names a source that is no file.
    """
    if isinstance(source, str) and reading.modality == "image":
        public = source in KNOWN or source in DIGITS
        if os.path.isfile(path := root / f"{source}.npz"):
            return replace(read_npz(path, objective), public=public)
        if source in DIGITS:
            return replace(read_digits(source, objective), public=True)
        if source in KNOWN:
            _need_classes(source, objective)
            return replace(read_known(source, root, download), public=True)
    if isinstance(source, str | os.PathLike) and source:
        for path in filter(os.path.exists, [user_path(source), root / source]):
            return _open_path(path, reading, objective)
        if reading.modality == "text":
            remedy = f"check the path, and {_TABLE_LAYOUT}"
            raise refusal(str(user_path(source)), "does not exist", remedy)
        reason = f"is not a path, a known name or an .npz file in {root.absolute()}"
        remedy = f"check the path, or {suggest(source, [*KNOWN, *DIGITS])}"
        raise refusal(str(source), reason, remedy)
    name, this = f"source {position}", f"this {type(source).__name__}"
    if reading.modality == "text":
        reason = f"{this} is not a table, which a tokenizer needs"
        raise refusal(name, reason, _TABLE_LAYOUT)
    if is_dataset(source):
        return read_datasets(name, [source], objective)
    pair = isinstance(source, tuple | list) and len(source) == 2
    if pair and all(is_dataset(part) or isinstance(part, list) for part in source):
        return read_datasets(name, source, objective)
    remedy = "give a known name, a path, a dataset or a (train, test) pair of datasets"
    raise refusal(name, f"{this} is not a source", remedy)


def _open_path(path: Path, reading: Reading, objective: Objective) -> Source:
    if reading.modality == "text":
        if tables_of(path) and objective.per_token:
            return read_sequences(path, reading, objective)
        if tables_of(path):
            return read_tables(path, reading)
        lack = "has no table named train" if path.is_dir() else "is not a table"
        raise refusal(str(path), f"{lack}, which a tokenizer needs", _TABLE_LAYOUT)
    if "image" not in modalities(path):
        remedy = (
            "name a model for text, as backbone= or with --model, or pass tokenizer="
        )
        raise refusal(str(path), "holds text, not images", remedy)
    if path.is_dir() and objective.per_pixel:
        return read_mask_folder(path.resolve().name, path)
    if _is_tabular(path):
        _need_classes(str(path), objective)
        return read_tables(path, reading)
    if path.is_dir():
        _need_classes(str(path), objective)
        return read_folder(path.resolve().name, path)
    if not path.is_file():  # Opening a pipe would wait for ever.
        raise refusal(str(path), "is neither a file nor a folder", "save it as a file")
    return read_npz(path, objective)


def modalities(path: Path, text_column: str | None = None) -> tuple[str, ...]:
    """What a source can be read as, ``"image"`` or ``"text"``, the likelier first."""
    if not _is_tabular(path):
        return ("image",)
    with suppress(IsolationError):  # Reading the source will report it.
        table = read_table(tables_of(path)[0], [text_column])
        if not (images := image_columns(table)):
            return ("text",)
        if find_column(table, "text", text_column) in (None, *images):
            return ("image",)
    return "text", "image"


def _is_tabular(path: Path) -> bool:
    """Whether a source is its tables. Beside class folders they are mere extras."""
    if not (tables := tables_of(path)):
        return False
    if not any(entry.is_dir() for entry in path.glob("[!.]*")):
        return True
    with suppress(IsolationError, CellError):
        table = read_table(tables[0], most=MAX_HELD)
        for column in image_columns(table)[:1]:
            find, place = image_finder(table, column), table.columns.index(column)
            names = (cell_text(row[place]) for _, row in table.rows if row)
            files = filter(os.path.isfile, map(find, names))
            return len({file.parent for file in files}) == 1
    return False


def _need_classes(place: str, objective: Objective) -> None:
    if not objective.has_classes:
        reason = f"gives each image one class, unfit for {name_of(objective)}"
        remedy = "pass objective='classification', or give an .npz file or a dataset"
        raise refusal(place, reason, remedy)
