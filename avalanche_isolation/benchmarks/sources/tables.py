"""Reading a CSV, TSV or JSON Lines file into a table of strings."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import pandas as pd

from ..._errors import refusal
from .source import plain_text

JSON_SUFFIXES = (".jsonl", ".ndjson")


@contextmanager
def text_of(path: Path) -> Iterator[TextIO]:
    """Open a table, and name it in any error of reading."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            yield file
    except UnicodeError as error:
        remedy = 'save it as UTF-8; in a spreadsheet, choose "CSV UTF-8"'
        raise refusal(str(path), "is not UTF-8 text", remedy) from error
    except OSError as error:
        reason = f"cannot be read ({error.strerror})"
        raise refusal(str(path), reason, "check its permissions") from error


def read_table(path: Path) -> pd.DataFrame:
    """Read every cell as trimmed text, without empty rows and columns.

    :return: A table whose index is each row's number, as a spreadsheet shows it.
    """
    with text_of(path) as file:
        text = file.read()
    if not text.strip():
        raise refusal(str(path), "is empty", "save the table again")
    table = (_json_lines if path.suffix.lower() in JSON_SUFFIXES else _delimited)(
        path, text
    )
    table = table.map(plain_text)
    filled = table != ""
    return table.loc[filled.any(axis=1), filled.any(axis=0) | (table.columns != "")]


def json_row(path: Path, number: int, line: str) -> dict[str, Any]:
    """Read one line of JSON Lines. A blank one has no cells."""
    try:
        # Numbers stay as they are written. NaN and Infinity count as missing.
        row = json.loads(
            line.strip() or "{}",
            parse_int=str,
            parse_float=str,
            parse_constant=lambda _: None,
        )
        return dict(row.items())
    except (ValueError, AttributeError, RecursionError) as error:
        reason = f"is not JSON Lines: line {number}, {line!r:.40}, is no object"
        remedy = 'write one object on each line, such as {"text": "...", "label": "a"}'
        raise refusal(str(path), reason, remedy) from error


def _json_lines(path: Path, text: str) -> pd.DataFrame:
    lines = enumerate(text.split("\n"), 1)
    rows = {number: json_row(path, number, line) for number, line in lines}
    table = pd.DataFrame(list(rows.values()), list(rows), dtype=object)
    # A list or an object is neither a text nor a label, and counts as missing.
    return table.map(lambda cell: str(cell) if isinstance(cell, str | bool) else "")


def _delimited(path: Path, text: str) -> pd.DataFrame:
    lines = text.split("\n")
    if (found := find_header(path, lines)) is None:
        remedy = "give it a text and a label column, separated by commas or tabs"
        raise refusal(str(path), "has no row with two columns", remedy)
    start, separator = found
    bare = is_bare(lines[start:], separator)
    try:
        table = pd.read_csv(
            io.StringIO("\n".join(lines[start:])),
            sep=separator,
            header=None,
            dtype=object,
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=not bare,
            quoting=csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL,
            engine="python",  # The other one reads on past a stray quotation mark.
        )
    except (ValueError, csv.Error) as error:
        remedy = (
            f"put quotation marks around each cell that holds {separator!r}, a line "
            "break or a quotation mark, and double the quotation marks inside it"
        )
        raise refusal(str(path), f"is not a regular table ({error})", remedy) from error
    table = table.map(lambda cell: cell.strip() if isinstance(cell, str) else "")
    if bare:
        table = table.map(unquoted)
    table.index, table.columns = table.index + start + 1, pd.Index(table.iloc[0])
    # Joining files repeats the header.
    return table[(table != table.columns.to_numpy()).any(axis=1)]


def find_header(path: Path, lines: list[str]) -> tuple[int, str] | None:
    """Find the first line with several cells, below any title, and its separator."""
    separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    for number, line in enumerate(lines):
        cells = {
            s: sum(bool(c.strip(' "\n')) for c in line.split(s)) for s in separators
        }
        separator = max(cells, key=cells.__getitem__)
        if cells[separator] > 1 and not line.startswith("# "):
            return number, separator
    return None


def is_bare(lines: list[str], separator: str) -> bool:
    """Whether quotation marks are ordinary characters in these lines.

    Programs write TSV without quoting, where a text may begin with a quotation mark.
    Spreadsheets quote, but then only a cell with a tab or a line break makes the lines
    differ in their number of tabs.
    """
    widths = {line.count("\t") for line in lines if line.strip()}
    return separator == "\t" and len(widths) == 1


def unquoted(cell: str) -> str:
    """Take the quotation marks off a cell that is wholly in them."""
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', cell)
    return quoted[1].replace('""', '"').strip() if quoted else cell
