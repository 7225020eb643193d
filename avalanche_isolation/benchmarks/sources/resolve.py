"""Finding the reader for whatever the user gave as a source of images."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..._errors import IsolationError, refusal, suggest
from .arrays import read_npz
from .columns import find_column
from .digits import DIGITS, read_digits
from .folders import read_folder
from .image_lists import image_columns, image_finder
from .labelled_tables import Reading, read_tables, tables_of
from .limits import MAX_HELD
from .mask_folders import read_mask_folder
from .public_datasets import KNOWN, read_known
from .source import Source
from .tables import CellError, cell_text, read_table
from .torch_datasets import is_dataset, read_datasets


def open_source(
    position: int,
    source: Any,
    objective: str,
    root: Path,
    download: bool,
    reading: Reading,
) -> Source:
    """Check a source and list what it holds, without decoding any image.

    :param root: The folder of the known sources.
    """
    if isinstance(source, str):
        public = source in KNOWN or source in DIGITS
        if os.path.isfile(path := root / f"{source}.npz"):
            return replace(read_npz(path.stem, path, objective), public=public)
        if source in DIGITS:
            return replace(read_digits(source, objective), public=True)
        if source in KNOWN:
            _need_classification(source, objective)
            return replace(read_known(source, root, download), public=True)
    if isinstance(source, str | os.PathLike) and source:
        path = Path(os.path.expanduser(locate(source, root)))
        if "image" not in modalities(path):
            remedy = (
                "name a model for text, as backbone= or with --model, or pass "
                "tokenizer="
            )
            raise refusal(str(path), "holds text, not images", remedy)
        if os.path.isdir(path) and objective == "segmentation":
            return read_mask_folder(path.resolve().name, path)
        if _is_tabular(path):
            _need_classification(str(path), objective)
            return read_tables(path, "image", reading)
        if os.path.isdir(path):
            _need_classification(str(path), objective)
            return read_folder(path.resolve().name, path)
        if os.path.isfile(path):
            return read_npz(path.stem, path, objective)
        reason = f"is not a path, a known name or an .npz file in {root.absolute()}"
        remedy = f"check the path, or {suggest(source, [*KNOWN, *DIGITS])}"
        raise refusal(str(source), reason, remedy)
    name = f"source {position}"
    if is_dataset(source):
        return read_datasets(name, source, None, objective)
    pair = isinstance(source, tuple | list) and len(source) == 2
    if pair and all(is_dataset(part) or isinstance(part, list) for part in source):
        return read_datasets(name, source[0], source[1], objective)
    remedy = "give a known name, a path, a dataset or a (train, test) pair of datasets"
    raise refusal(name, f"this {type(source).__name__} is not a source", remedy)


def locate(source: Any, root: Path) -> Any:
    """Look below ``root`` for a relative path that leads nowhere from here."""
    if not isinstance(source, str | os.PathLike) or not source:
        return source
    elsewhere = not os.path.exists(os.path.expanduser(source))
    return root / source if elsewhere and os.path.exists(root / source) else source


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


def _need_classification(place: str, objective: str) -> None:
    if objective != "classification":
        reason = f"gives each image one class, unfit for {objective}"
        remedy = "pass objective='classification', or give an .npz file or a dataset"
        raise refusal(place, reason, remedy)
