"""Labelled texts or image files, in a table or in ``train`` and ``test`` tables."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..._errors import refusal
from . import labels
from .columns import find_column, other_columns, place_of
from .folders import file_split
from .headers import USUAL_NAMES
from .image_lists import image_columns, image_finder, mostly_ends_in, only_image_column
from .limits import MAX_HELD
from .source import (
    TEST_NAMES,
    TRAIN_NAMES,
    Source,
    Split,
    counted_note,
    listed,
    sorted_classes,
)
from .tables import TABLE_SUFFIXES, CellError, Table, cell_text, read_table, tables_in

_TOTALS = ("total", "totals", "grand total", "sum")
_OTHER_FILES = (
    *(".txt", ".pdf", ".docx", ".eml", ".wav", ".mp3", ".flac", ".ogg", ".mp4", ".avi"),
    *(".dcm", ".nii", ".nii.gz", ".npy", ".svg"),
)


@dataclass(frozen=True)
class Reading:
    """How a source's tables are read.

    :param modality: ``"text"``, or ``"image"`` for tables that list image files.
    :param known: Names that are taken for classes, whatever they look like.
    :param subset: The user has chosen the classes, so other labels do not matter.
    """

    modality: str
    text_column: str | None = None
    label_column: str | None = None
    known: Collection[str] = ()
    subset: bool = False


@dataclass
class _Samples:
    """The rows of one table that have an input and a label, by their place."""

    columns: tuple[str, str]
    notes: list[str]
    rows: dict[str, tuple[Any, str]] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)


def tables_of(path: Path) -> list[Path]:
    """The training table of a source and any test table; none for other sources."""
    if not os.path.isdir(path):
        return [path] * (os.path.isfile(path) and path.suffix.lower() in TABLE_SUFFIXES)
    tables = tables_in(path)

    def first(names: Sequence[str]) -> list[Path]:
        return [t for name in names for t in tables if t.stem.casefold() == name][:1]

    train = first(TRAIN_NAMES)
    return train and train + first((*TEST_NAMES, "dev"))


def read_tables(path: Path, reading: Reading) -> Source:
    """Read a source's labels, and its texts or the paths of its images."""
    name, files = path.resolve().name if path.is_dir() else path.stem, tables_of(path)
    unused = [table.name for table in tables_in(path) if table not in files]
    notes = [*counted_note(unused, "table(s) are not used")]
    parts = [_samples(file, reading) for file in files]
    counts = Counter(label for part in parts for _, label in part.rows.values())
    known = {*map(labels.as_whole_number, counts if reading.subset else reading.known)}
    new = {label for label in counts if labels.as_whole_number(label) not in known}
    marks = labels.missing_marks(counts) & new
    names = labels.spellings(label for label in counts if label not in marks)
    if new - marks:
        kept = {label: counts[label] for label in names}
        labels.check_classes(str(path), parts[0].columns[1], kept)

    splits, unreadable = [], dict[str, str]()
    for part in parts:
        samples = []
        for place, (value, label) in part.rows.items():
            if label in marks:
                why = f"is marked as not labelled by {label!r} (rename such a class)"
                part.unreadable[place] = why
            else:
                samples.append((value, names[label]))
        texts = Split(samples.copy, len(samples))
        splits.append(texts if reading.modality == "text" else file_split(samples))
        unreadable |= part.unreadable
        notes += part.notes
    by_number = {labels.as_whole_number(name): name for name in names.values()}
    classes = tuple(by_number[number] for number in sorted_classes(by_number))
    return Source(
        name,
        splits,
        classes,
        str(path),
        notes=tuple(dict.fromkeys([*notes, *labels.alike_notes(classes)])),
        unreadable=unreadable,
        columns=parts[0].columns,
    )


def _samples(file: Path, reading: Reading) -> _Samples:
    modality = reading.modality
    table = read_table(file, [reading.text_column, reading.label_column], MAX_HELD)
    found = _Samples(*_columns(table, reading))
    at_input, at_label = (place_of(table, name) for name in found.columns)
    if not table.first:
        raise refusal(str(file), "has no row below its header", "save the table again")
    for number, row in table.rows:
        if not row:
            continue
        place, label = f"{file}, row {number}", row[at_label]
        if isinstance(label, list):
            if len(label) > 1:
                raise labels.several_labels(str(file), found.columns[1], label)
            label = label[0] if label else None
        try:
            text, label = cell_text(row[at_input]), cell_text(label)
        except CellError as error:
            found.unreadable[place] = f"holds {error}"
            continue
        if text and label:
            found.rows[place] = text, label
        else:
            found.unreadable[place] = f"has no {'label' if text else modality}"
    if not found.rows:
        place, why = next(iter(found.unreadable.items()))
        reason = f"{why}, nor is any row usable in the columns {listed(found.columns)}"
        raise refusal(place, reason, "correct them, or name others")
    counts = Counter(label for _, label in found.rows.values())
    for place, (text, label) in list(found.rows.items()):
        if text.casefold() in _TOTALS and counts[label] == 1:
            found.unreadable[place] = "looks like a spreadsheet's row of totals"
            del found.rows[place]
    if modality == "image":
        find = image_finder(table, found.columns[0])
        found.rows = {place: (find(x), y) for place, (x, y) in found.rows.items()}
        if not any(os.path.isfile(image) for image, _ in found.rows.values()):
            example = str(next(iter(found.rows.values()))[0])
            reason = f"none of the images that it lists exists, such as {example!r}"
            remedy = "give paths from the table's folder, or put images/ beside it"
            raise refusal(str(file), reason, remedy)
    return found


def _columns(table: Table, reading: Reading) -> tuple[tuple[str, str], list[str]]:
    """Choose the columns of the inputs and of the labels, with a note on a guess."""
    place, given, modality = str(table.path), reading.text_column, reading.modality
    if modality == "image" and not (given := only_image_column(table)):
        reason = f"has no evident column of image files among {listed(table.columns)}"
        raise refusal(place, reason, "name that one image, and rename any others")
    if len(table.columns) < 2:
        remedy = f"give it a {modality} and a label column, separated by commas or tabs"
        raise refusal(place, "has no row with two columns", remedy)
    found = {
        "text": find_column(table, "text", given, reading.label_column),
        "label": find_column(table, "label", reading.label_column, given),
    }
    others = other_columns(table, found.values())
    missing = [role for role, name in found.items() if name is None]
    if len(missing) == len(others) == 1:
        found[missing.pop()] = others.pop()
    inputs, label = found.values()
    if inputs is None or label is None or inputs == label:
        roles = missing or list(found)
        reason = f"has no evident {' or '.join(roles)} column"
        options = " and ".join(f"{role}_column=" for role in roles)
        remedy = f"pass {options}, and check that the first row names the columns"
        raise refusal(place, f"{reason} among {listed(table.columns)}", remedy)
    if modality == "text":
        _check_texts(table, inputs, guessed=given is None)
    notes = []
    if others and None in (given, reading.label_column):
        notes.append(
            f"the {modality} is read from {inputs!r} and the label from {label!r}; "
            f"not used: {listed(others)}"
        )
    return (inputs, label), notes


def _check_texts(table: Table, column: str, guessed: bool) -> None:
    """Refuse to take the names of files for texts."""
    if column in image_columns(table):
        reason = f"its column {column!r} lists image files, not texts"
        remedy = "give it to a model for images, without text_column="
        raise refusal(str(table.path), reason, remedy)
    named_so = column.casefold() in {*USUAL_NAMES["path"]} - {"input"}
    if guessed and (named_so or mostly_ends_in(table, column, _OTHER_FILES)):
        reason = f"its column {column!r} seems to name files, but no images beside it"
        remedy = (
            "give each image's path from the table's folder, with its suffix; for "
            "text, put the texts themselves in a column, and name it as text_column="
        )
        raise refusal(str(table.path), reason, remedy)
