"""Writing predictions as they come: a table, CSV or JSON Lines."""

from __future__ import annotations

import csv
import io
import json
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import TextIO

from avalanche_isolation._errors import refusal, suggest
from avalanche_isolation._files import atomic_path
from avalanche_isolation._text_table import as_cell, one_line, text_table
from avalanche_isolation.cli.output import as_flags, say
from avalanche_isolation.learner.outcomes import Prediction
from avalanche_isolation.learner.predict.inputs import BLANK_ROW

_FORMATS = ("table", "csv", "jsonl")
_SUFFIXES = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_COLUMNS = [name for name in Prediction._fields if name != "error"]
_WIDEST = 60  # Of a table's cell, so that a row fits a terminal.
_MEASURED_ROWS = 100  # A table's widths come from so many, so that the rest can stream.


def chosen_format(form: str | None, out: Path | None) -> str:
    """The format that was asked for, or else the one that suits the destination."""
    if form not in (None, *_FORMATS):
        raise refusal("--format", f"{form!r} is unknown", suggest(form, _FORMATS))
    if out is None:
        return form or ("table" if sys.stdout.isatty() else "csv")
    if out.is_dir():
        raise refusal(str(out), "it is a folder", "give --out the path of a file")
    if not (form := form or _SUFFIXES.get(out.suffix.lower())):
        remedy = "end it in .csv or .jsonl, or give --format"
        raise refusal(str(out), "its name does not say which format", remedy)
    return form


def write_rows(
    rows: Iterable[Prediction], form: str, out: Path | None, typed: bool
) -> int:
    """Write to a file, atomically, or to standard output. Count the unreadable inputs.

    :param typed: The user types the inputs, and waits for each answer.
    """
    failed = 0

    def reported() -> Iterator[Prediction]:
        nonlocal failed
        for row in rows:
            if row.error not in (None, BLANK_ROW.error):
                failed += 1
                why = as_flags(str(row.error))
                say(one_line(f"Skipped {row.input}: {why}"), stderr=True)
            rounded = row.probability and round(row.probability, 4)
            usual = row.familiarity and round(row.familiarity, 4)
            yield row._replace(probability=rounded, familiarity=usual)

    def write(file: TextIO) -> None:
        if form == "table":
            _table(file, reported(), 1 if typed else _MEASURED_ROWS)
        else:
            (_csv if form == "csv" else _json_lines)(file, reported())

    if out is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            encoding = None if form == "table" else "utf-8"
            sys.stdout.reconfigure(
                encoding=encoding, errors="backslashreplace", line_buffering=True
            )
        write(sys.stdout)
    else:
        with (
            atomic_path(out) as path,
            open(path, "w", encoding="utf-8", newline="") as file,
        ):
            write(file)
    return failed


def _cells(row: Prediction, flags: tuple[str, str]) -> list[str]:
    probability = "" if row.probability is None else f"{row.probability:.4f}"
    flag = "" if row.unknown is None else flags[row.unknown]
    usual = "" if row.familiarity is None else f"{row.familiarity:.2f}"
    return [row.input, row.task or "", row.label or "", probability, flag, usual]


def _csv(file: TextIO, rows: Iterable[Prediction]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    # With this line ending Python before 3.13 would leave a carriage return unquoted.
    careful = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
    writer.writerow(_COLUMNS)
    for row in rows:
        cells = list(map(as_cell, _cells(row, ("false", "true"))))
        (careful if "\r" in "".join(cells) else writer).writerow(cells)


def _json_lines(file: TextIO, rows: Iterable[Prediction]) -> None:
    for row in rows:
        fields = {k: v for k, v in row._asdict().items() if v or k != "error"}
        file.write(json.dumps(fields, ensure_ascii=False) + "\n")


def _table(file: TextIO, rows: Iterable[Prediction], ahead: int) -> None:
    lines = ([_shortened(cell) for cell in _cells(row, ("no", "yes"))] for row in rows)
    for line in text_table(chain([_COLUMNS], lines), ahead=1 + ahead):
        file.write(f"{line}\n")


def _shortened(cell: str) -> str:
    """Keep both ends: a text is known by its start, and a path by its end."""
    cell, half = one_line(cell), (_WIDEST - 3) // 2
    return cell if len(cell) <= _WIDEST else f"{cell[:half]}...{cell[-half:]}"
