"""Reading a table of any format row by row, for learning and predicting alike."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from datetime import datetime, time
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from ..._errors import IsolationError, refusal
from . import formats
from .limits import MAX_CELL, MAX_STREAMED, check_size, long_cell
from .source import plain_text

# Where a folder has one table in several formats, the first of these is read.
_READERS = {
    ".csv": formats.delimited_rows,
    ".jsonl": formats.json_rows,
    ".ndjson": formats.json_rows,
    ".tsv": formats.delimited_rows,
    ".json": formats.json_rows,
    ".parquet": formats.parquet_rows,
    ".xlsx": formats.workbook_rows,
    ".xlsm": formats.workbook_rows,
}
#: The suffixes of tables, with those that are refused until they are saved otherwise.
TABLE_SUFFIXES = (*_READERS, ".xls", ".xlsb", ".ods", ".numbers")
_SAMPLE = 100  # The rows from which it is told what a column holds.


class Table(NamedTuple):
    """A table that is being read.

    :param rows: Each row's number, and a value for each column. A blank row has none.
    :param first: The values of the first rows that are not blank. They stay in
        ``rows``.
    """

    path: Path
    columns: list[str]
    rows: formats.Rows
    first: list[Sequence[Any]]


class CellError(ValueError):
    """A cell holds something other than one text."""


def read_table(
    path: Path, named: Iterable[str | None] = (), most: int = MAX_STREAMED
) -> Table:
    """Open a table, or a ``.txt`` file as a table of one column.

    :param named: The columns that the user asked for, which help to find the header.
    :param most: The bytes past which it is refused.
    """
    rows = _checked(path, [name for name in named if name], most)
    _, header = next(rows, (0, None))
    if header is None:
        raise refusal(str(path), "is empty", "save the table again")
    rows = _aligned(rows, header)
    first = list(islice(rows, _SAMPLE))
    columns = ["" if name is None else plain_text(str(name)) for name in header]
    return Table(path, columns, chain(first, rows), [row for _, row in first if row])


def cell_text(value: Any) -> str:
    """Spell a cell as a CSV file would hold it, trimmed. A missing value is empty."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if value is formats.UNCALCULATED:
        raise CellError("a formula without a result, until a spreadsheet saves it")
    if isinstance(value, list | dict | bytes):
        kinds = {list: "a list", dict: "an object", bytes: "bytes"}
        raise CellError(f"{kinds[type(value)]}, not one text")
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()  # Workbooks keep a date as its midnight.
    return plain_text(str(value))


def tables_in(folder: Path) -> list[Path]:
    """List the tables directly in a folder, without hidden files and lock files."""
    files = sorted(folder.glob("[!.~]*"))
    return [f for suffix in TABLE_SUFFIXES for f in files if f.suffix.lower() == suffix]


def _checked(path: Path, named: list[str], most: int) -> formats.Rows:
    """Yield a file's rows within the limits, and name it in any error of reading."""
    suffix = path.suffix.lower()
    reader = formats.plain_rows if suffix == ".txt" else _READERS.get(suffix)
    if reader is None:
        reason = f"is in the format {suffix}, which is not read"
        remedy = 'in your spreadsheet, save or export it as .xlsx or as "CSV UTF-8"'
        raise refusal(str(path), reason, remedy)
    try:
        check_size(path, path.stat().st_size, most)
        total = 0  # A packed file keeps a text once, however many cells show it.
        for number, row in reader(path, named, most):
            sizes = [len(cell) if isinstance(cell, str | bytes) else 1 for cell in row]
            if max(sizes, default=0) > MAX_CELL:
                raise long_cell(path, number)
            check_size(path, total := total + sum(sizes), most)
            yield number, row
    except IsolationError:
        raise
    except UnicodeError as error:
        remedy = 'save it as UTF-8; in a spreadsheet, choose "CSV UTF-8"'
        raise refusal(str(path), "is not UTF-8 text", remedy) from error
    except Exception as error:  # openpyxl and pyarrow raise many types.
        if isinstance(error, OSError) and error.strerror:
            reason = f"cannot be read ({error.strerror})"
            raise refusal(str(path), reason, "check its permissions") from error
        reason = f"is no readable {suffix} file ({error})"
        remedy = f"copy it again, or save it again as {suffix}, without a password"
        raise refusal(str(path), reason, remedy) from error


def _aligned(rows: formats.Rows, header: Sequence[Any]) -> formats.Rows:
    """Give each row the header's width, and drop the padding below the last."""
    width, padding = len(header), list[int]()
    for number, row in rows:
        if not row:
            padding.append(number)
            continue
        yield from ((blank, []) for blank in padding)
        padding.clear()
        cells = [*row[:width], *[None] * (width - len(row))]
        repeated = width > 1 and cells == list(header)  # As joining files leaves it.
        yield number, [] if repeated or all(map(_is_blank, cells)) else cells


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())
