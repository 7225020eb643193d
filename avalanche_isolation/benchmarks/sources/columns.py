"""Reading one column of a table row by row, so that its size does not matter."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from ..._errors import refusal
from .source import listed, plain_text
from .tables import JSON_SUFFIXES, find_header, is_bare, json_row, text_of, unquoted
from .texts import ROW_NUMBERS, find_column

_LOOK_AHEAD = 1000  # The lines from which the header and the quoting are told.


def read_column(path: Path, role: str, given: str | None) -> Iterator[tuple[int, str]]:
    """Yield the number of each row that is not blank, and its cell in one column.

    A ``.txt`` file has one column and no header.

    :param role: ``"text"`` or ``"path"``, by which a usual name is recognised.
    :param given: The column's name.
    """
    with text_of(path) as file:
        if path.suffix.lower() == ".txt":
            rows: Iterable[tuple[int, str]] = (
                (number, line) for number, line in enumerate(file, 1) if line.strip()
            )
        elif path.suffix.lower() in JSON_SUFFIXES:
            rows = _json_cells(path, file, role, given)
        else:
            rows = _delimited_cells(path, file, role, given)
        yield from ((number, plain_text(cell)) for number, cell in rows)


def _chosen(path: Path, columns: list[str], role: str, given: str | None) -> str:
    name = find_column(path, columns, role, given, None)
    label = find_column(path, columns, "label", None, name)
    others = [c for c in columns if c != label and c.casefold() not in ROW_NUMBERS]
    # A lone column of an unusual name may be no header, but the first row.
    if name is None and len(others) == 1 < len(columns):
        name = others[0]
    if name is None:
        reason = f"has no evident {role} column among {listed(columns)}"
        remedy = "pass column=, and check that the first row names the columns"
        raise refusal(str(path), reason, remedy)
    if columns.count(name) > 1:
        raise refusal(str(path), f"has two columns named {name!r}", "rename one")
    return name


def _json_cells(
    path: Path, lines: Iterable[str], role: str, given: str | None
) -> Iterator[tuple[int, str]]:
    name = None
    for number, line in enumerate(lines, 1):
        if row := json_row(path, number, line):
            name = name or _chosen(path, list(row), role, given)
            yield number, cell if isinstance(cell := row.get(name), str) else ""


def _delimited_cells(
    path: Path, lines: Iterator[str], role: str, given: str | None
) -> Iterator[tuple[int, str]]:
    first = list(islice(lines, _LOOK_AHEAD))
    start = next((i for i, line in enumerate(first) if line.strip()), None)
    if start is None:
        return
    # Texts with commas would pass for the header of a table that has one column.
    title = first[start].strip().strip('"')
    named = title.casefold() == (given or "").casefold()
    single = named or find_column(path, [title], role, None, None) is not None
    found = None if single else find_header(path, first)
    start, separator = found or (start, "\t" if path.suffix.lower() == ".tsv" else ",")
    bare = is_bare(first[start:], separator)
    reader = csv.reader(
        chain(first[start:], lines),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL,
        skipinitialspace=not bare and found is not None,
        strict=True,
    )
    clean = (lambda cell: unquoted(cell.strip())) if bare else str.strip
    number = start + 1
    try:
        header = [plain_text(clean(cell)) for cell in next(reader)]
        place = header.index(_chosen(path, header, role, given))
        for number, cells in enumerate(reader, start + 2):
            cells = [separator.join(cells)] if len(header) == 1 else cells
            cells = list(map(clean, cells))
            if any(cells[len(header) :]):
                raise csv.Error(f"{len(cells)} cells, not {len(header)}")
            if any(cells) and cells != header:  # Joining files repeats the header.
                yield number, cells[place] if place < len(cells) else ""
    except csv.Error as error:
        reason = f"is not a regular table from about row {number} ({error})"
        remedy = (
            f"put quotation marks around each cell that holds {separator!r}, a line "
            "break or a quotation mark, and double the quotation marks inside it"
        )
        raise refusal(str(path), reason, remedy) from error
