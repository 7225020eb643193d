"""Labelled texts: one table, or a folder with ``train`` and ``test`` tables."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from ..._errors import refusal
from ..._names import suggest
from .source import (
    TABLE_SUFFIXES,
    TEST_NAMES,
    TRAIN_NAMES,
    Source,
    Split,
    class_name,
    listed,
    sorted_classes,
    tables_in,
)
from .tables import read_table

# The first name of each role wins over the others.
_NAMES = {
    "text": (
        *("text", "sentence", "content", "body", "message", "review", "comment"),
        *("utterance", "question", "query", "tweet", "document", "description"),
    ),
    "label": (
        *("label", "labels", "class", "category", "target", "intent", "sentiment"),
        *("topic", "tag"),
    ),
    "path": ("path", "file", "filename", "file_name", "image", "photo", "input"),
}
ROW_NUMBERS = ("", "id", "idx", "index", "unnamed: 0")
_TOTALS = ("total", "totals", "grand total", "sum")
_LAYOUT = (
    "give a .csv, .tsv or .jsonl file, or a folder with such files named train and "
    'test; from a spreadsheet, save as "CSV UTF-8"'
)


def open_texts(
    position: int, source: Any, text_column: str | None, label_column: str | None
) -> Source:
    """Read the texts and labels of a table, or of a folder of tables."""
    if not isinstance(source, str | os.PathLike):
        reason = f"this {type(source).__name__} is not a table, which a tokenizer needs"
        raise refusal(f"source {position}", reason, _LAYOUT)
    path = Path(os.path.expanduser(source))
    if not os.path.exists(path):
        raise refusal(str(path), "does not exist", f"check the path, and {_LAYOUT}")
    name, files, notes = path.stem, [path], []
    if path.is_dir():
        name, tables = path.resolve().name, tables_in(path)
        files = _train_and_test(path, tables)
        if unused := [table.name for table in tables if table not in files]:
            notes.append(f"{len(unused)} table(s) are not used: {listed(unused)}")
    elif path.suffix.lower() not in TABLE_SUFFIXES:
        raise refusal(str(path), "is not a table, which a tokenizer needs", _LAYOUT)

    parts: list[list[tuple[str, str]]] = []
    unreadable = {}
    for file in files:
        parts.append([])
        rows = list(_rows(file, text_column, label_column, notes))
        counts = Counter(label for _, _, label in rows)
        for row, text, label in rows:
            place = f"{file}, row {row}"
            if not (text and label):
                unreadable[place] = "has no single label" if text else "has no text"
            elif text.casefold() in _TOTALS and counts[label] == 1:
                unreadable[place] = "looks like a spreadsheet's row of totals"
            else:
                parts[-1].append((text, label))
    classes = sorted_classes(label for part in parts for _, label in part)
    spellings = Counter(map(_folded, classes))
    if alike := [label for label in classes if spellings[_folded(label)] > 1]:
        how = "case, width or a final full stop"
        notes.append(
            f"labels that differ only in {how} are kept apart: {listed(alike)}"
        )
    train, *test = (Split(part.copy, len(part)) for part in parts)
    return Source(
        name,
        train,
        test[0] if test else None,
        classes,
        str(path),
        notes=tuple(dict.fromkeys(notes)),
        unreadable=unreadable,
    )


def _train_and_test(folder: Path, tables: list[Path]) -> list[Path]:
    def first(names: Sequence[str]) -> list[Path]:
        return [t for name in names for t in tables if t.stem.casefold() == name][:1]

    if not (train := first(TRAIN_NAMES)):
        raise refusal(str(folder), "has no table named train", _LAYOUT)
    return train + first((*TEST_NAMES, "dev"))


def _rows(
    file: Path, text_column: str | None, label_column: str | None, notes: list[str]
) -> Iterator[tuple[int, str, str]]:
    """Return each row's number, text and label. A guess is added to ``notes``."""
    table = read_table(file)
    columns = list(table.columns)
    found = {
        "text": find_column(file, columns, "text", text_column, label_column),
        "label": find_column(file, columns, "label", label_column, text_column),
    }
    others = [
        name
        for name in columns
        if name not in found.values() and name.casefold() not in ROW_NUMBERS
    ]
    missing = [role for role, name in found.items() if name is None]
    if len(missing) == len(others) == 1:
        found[missing.pop()] = others.pop()
    if missing or found["text"] == found["label"]:
        roles = missing or list(found)
        reason = f"has no evident {' or '.join(roles)} column among {listed(columns)}"
        options = " and ".join(f"{role}_column=" for role in roles)
        remedy = f"pass {options}, and check that the first row names the columns"
        raise refusal(str(file), reason, remedy)
    if twice := [name for name in found.values() if columns.count(name) > 1]:
        raise refusal(str(file), f"has two columns named {twice[0]!r}", "rename one")
    if others and None in (text_column, label_column):
        notes.append(
            f"the text is read from {found['text']!r} and the label from "
            f"{found['label']!r}; {listed(others)} is not used"
        )
    if table.empty:
        raise refusal(str(file), "has no row below its header", "save the table again")
    for role, name in found.items():
        if not any(table[name]):
            remedy = f"fill it, or name another as {role}_column="
            raise refusal(str(file), f"its column {name!r} is empty", remedy)
    labels = map(_label, table[found["label"]])
    return zip(table.index, table[found["text"]], labels, strict=True)


def _label(cell: str) -> str:
    """Undo a spreadsheet's formats of a whole number: 1.0 and 1.00E+00 are class 1."""
    if re.fullmatch(r"-?\d([.,]\d+)?[eE][+-]\d\d", cell):
        number = Decimal(cell.replace(",", "."))
        cell = str(int(number)) if number == int(number) else cell
    if whole := re.fullmatch(r"(-?\d+)([.,]0{1,2})?", cell):
        return unicodedata.normalize("NFKC", whole[1])
    return class_name(cell)


def _folded(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".")


def find_column(
    file: Path, columns: list[str], role: str, given: str | None, taken: str | None
) -> str | None:
    """Find the column that was asked for, or the only one with a usual name."""
    if given is not None:
        alike = [
            name for name in columns if name.casefold() == given.strip().casefold()
        ]
        if not alike:
            remedy = f"for {role}_column, {suggest(given, columns)}"
            raise refusal(str(file), f"has no column {given!r}", remedy)
        return given if given in alike else alike[0]
    free = [name for name in columns if name.casefold() != (taken or "").casefold()]
    usual = [name for name in free if name.casefold() == role]
    usual = usual[:1] or [name for name in free if name.casefold() in _NAMES[role]]
    return usual[0] if len(usual) == 1 else None
