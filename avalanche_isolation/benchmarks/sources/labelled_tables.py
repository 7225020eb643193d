"""Labelled texts or image files, in a table or in ``train`` and ``test`` tables."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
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
    parts, unreadable, columns = [], dict[str, str](), []
    for file in files:
        table = read_table(file, [reading.text_column, reading.label_column], MAX_HELD)
        columns.append(_columns(table, reading, notes))
        parts.append(_samples(table, columns[-1], reading.modality, unreadable))
    counts = Counter(label for part in parts for _, label in part.values())
    known = {*map(labels.as_whole_number, counts if reading.subset else reading.known)}
    new = {label for label in counts if labels.as_whole_number(label) not in known}
    marks = labels.missing_marks(counts) & new
    names = labels.spellings(label for label in counts if label not in marks)
    if new - marks:
        kept = {label: counts[label] for label in names}
        labels.check_classes(str(path), columns[0][1], kept)

    splits = []
    for part in parts:
        samples = [(x, names[label]) for x, label in part.values() if label in names]
        texts = Split(samples.copy, len(samples))
        splits.append(texts if reading.modality == "text" else file_split(samples))
        unreadable |= {
            place: f"is marked as not labelled by {label!r} (rename such a class)"
            for place, (_, label) in part.items()
            if label in marks
        }
    by_number = {labels.as_whole_number(name): name for name in names.values()}
    classes = tuple(by_number[number] for number in sorted_classes(by_number))
    return Source(
        name,
        splits,
        classes,
        str(path),
        notes=tuple(dict.fromkeys([*notes, *labels.alike_notes(classes)])),
        unreadable=unreadable,
        columns=columns[0],
    )


def _samples(
    table: Table, columns: tuple[str, str], modality: str, unreadable: dict[str, str]
) -> dict[str, tuple[Any, str]]:
    """Read each row's input and label, by its place. Others join ``unreadable``."""
    file, samples, faults = str(table.path), dict[str, tuple[Any, str]](), {}
    at_input, at_label = (place_of(table, name) for name in columns)
    if not table.first:
        raise refusal(file, "has no row below its header", "save the table again")
    for place, row in ((f"{file}, row {n}", row) for n, row in table.rows if row):
        if isinstance(label := row[at_label], list):
            if len(label) > 1:
                raise labels.several_labels(file, columns[1], label)
            label = label[0] if label else None
        try:
            text, label = cell_text(row[at_input]), cell_text(label)
        except CellError as error:
            faults[place] = f"holds {error}"
            continue
        if text and label:
            samples[place] = text, label
        else:
            faults[place] = f"has no {'label' if text else modality}"
    if not samples:
        place, why = next(iter(faults.items()))
        reason = f"{why}, nor is any row usable in the columns {listed(columns)}"
        raise refusal(place, reason, "correct them, or name others")
    counts = Counter(label for _, label in samples.values())
    for place, (text, label) in list(samples.items()):
        if text.casefold() in _TOTALS and counts[label] == 1:
            faults[place] = "looks like a spreadsheet's row of totals"
            del samples[place]
    unreadable |= faults
    if modality == "image":
        find = image_finder(table, columns[0])
        samples = {place: (find(x), y) for place, (x, y) in samples.items()}
        if not any(os.path.isfile(image) for image, _ in samples.values()):
            example = str(next(iter(samples.values()))[0])
            reason = f"none of the images that it lists exists, such as {example!r}"
            remedy = "give paths from the table's folder, or put images/ beside it"
            raise refusal(file, reason, remedy)
    return samples


def _columns(table: Table, reading: Reading, notes: list[str]) -> tuple[str, str]:
    """Choose the columns of the inputs and of the labels, and note a guess."""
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
    if others and None in (given, reading.label_column):
        notes.append(
            f"the {modality} is read from {inputs!r} and the label from {label!r}; "
            f"not used: {listed(others)}"
        )
    return inputs, label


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
