"""The rows of each format of table, as its library gives them.

A reader yields the header, and then each row, with the number that a spreadsheet or an
editor shows for it. A row that may be mere padding has no cells. Each is given the
columns that the user ``named``, and the ``most`` bytes that the table may unpack to.
"""

from __future__ import annotations

import csv
import json
import re
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from ..._errors import refusal
from .headers import count_usual, find_header
from .limits import MAX_CELL, MAX_HELD, check_size, long_cell
from .source import listed

Rows = Iterator[tuple[int, Sequence[Any]]]

#: Stands for a formula whose result the workbook does not hold.
UNCALCULATED = object()
_LOOK_AHEAD = 1000  # The rows in which the header, or the keys of JSON, are sought.
_LONGEST_LINE = 10 * MAX_CELL  # JSON spends six characters on an escape.
_SHEET_ROWS = 2**20  # The most that the format of workbooks allows.
_PARQUET_BATCH = 32  # So that a batch of the longest cells fits into memory.
_PARQUET_VALUE = 8  # Bytes, unpacked. Repeated values take none in the file.
_CELL_OR_FUNCTION = re.compile(r"[A-Z]\$?\d|[A-Z]\(|\w\[")
# Numbers stay as they are written. NaN and Infinity count as missing.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


def _lines(path: Path) -> Iterator[str]:
    """Yield a file's lines. A carriage return ends one only if it ends the first.

    Python before 3.13, and so pandas, leaves it without quotation marks inside a cell.
    """
    # "surrogatepass" admits the half of an emoji that a limit on length has left.
    text = partial(open, path, encoding="utf-8-sig", errors="surrogatepass")
    with text(newline="") as file:
        ending = None if file.readline(_LONGEST_LINE).endswith("\r") else "\n"
    with text(newline=ending) as file:
        while line := file.readline(_LONGEST_LINE):
            if len(line) == _LONGEST_LINE:
                raise long_cell(path)
            yield line.replace("\r\n", "\n").replace("\r", " ")


def plain_rows(path: Path, named: Collection[str], most: int) -> Rows:
    """Read a ``.txt`` file, which has one column and no header."""
    yield 0, ["input"]
    for number, line in enumerate(_lines(path), 1):
        yield number, [line] if line.strip() else []


def delimited_rows(path: Path, named: Collection[str], most: int) -> Rows:
    """Read CSV or TSV, with the separator that the header uses."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    number, separator = 1, separators[0]
    try:
        first = [_split(line, separators) for line in islice(_lines(path), _LOOK_AHEAD)]
        if (start := find_header([cells for cells, _ in first], named)) is None:
            return
        header, separator = first[start]
        width = len(header)
        bare = separator == "\t" and _is_bare(path, start, width)
        reader = csv.reader(
            islice(_lines(path), start, None),
            delimiter=separator,
            quoting=csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL,
            skipinitialspace=not bare and width > 1,
            strict=True,
        )
        number = start + 1
        for row in reader:
            if number == start + 1:
                width = len(row)
            cells = [separator.join(row)] if width == 1 else row
            cells = list(map(_unquoted if bare else str.strip, cells))
            if any(cells[width:]):
                raise csv.Error(f"{len(cells)} cells, not {width}")
            if any(cells) or (width == 1 and row == [""]):
                yield number, cells
            elif len(row) > 1 or width == 1:  # An empty line is no row of a wide table.
                yield number, []
            number += 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise long_cell(path, number) from error
        reason = f"is not a regular table from row {number} ({error})"
        remedy = (
            f"put quotation marks around each cell that holds {separator!r}, a line "
            "break or a quotation mark, and double the quotation marks inside it"
        )
        raise refusal(str(path), reason, remedy) from error


def _split(line: str, separators: str) -> tuple[list[str], str]:
    """Split the start of a line at the separator that gives it the most cells."""
    start = [line[:MAX_CELL]]
    ways = [
        (next(csv.reader(start, delimiter=separator, skipinitialspace=True)), separator)
        for separator in separators
    ]
    return max(ways, key=lambda way: (sum(map(bool, way[0])), len(way[0])))


def _is_bare(path: Path, start: int, width: int) -> bool:
    """Whether quotation marks are ordinary characters in a file with tabs.

    Programs write TSV without quoting, where a text may begin with a quotation mark.
    Spreadsheets quote, but then only a cell with a tab or a line break makes the lines
    differ in their number of tabs. One column has no tabs to count, so it is bare if
    its quotation marks do not pair up.
    """
    lines = islice(_lines(path), start, None)
    if width > 1:
        return all(line.count("\t") == width - 1 for line in lines if line.strip())
    try:
        for _ in csv.reader(lines, delimiter="\t", strict=True):
            pass
    except csv.Error:
        return True
    return False


def _unquoted(cell: str) -> str:
    """Trim a cell, and take off the quotation marks that it is wholly in."""
    inner = (cell := cell.strip())[1:-1]
    quoted = cell == f'"{inner}"' and '"' not in inner.replace('""', "")
    return inner.replace('""', '"').strip() if quoted else cell


def json_rows(path: Path, named: Collection[str], most: int) -> Rows:
    """Read JSON Lines, an array of rows, or an object as pandas writes a table."""
    if path.suffix.lower() != ".json" and next(_lines(path), "")[:1] != "[":
        return _records(_json_lines(path))
    check_size(path, path.stat().st_size, MAX_HELD)
    remedy = 'write an array of objects, such as [{"text": "...", "label": "a"}]'
    try:
        content = _JSON.decode(path.read_bytes().decode("utf-8-sig", "surrogatepass"))
    except (json.JSONDecodeError, RecursionError) as error:
        if str(error).startswith("Extra data"):  # Hugging Face names JSON Lines so.
            return _records(_json_lines(path))
        raise refusal(str(path), f"is not JSON ({error})", remedy) from error
    match content:
        case {"columns": [*header], "data": [[*_], *_] as rows}:
            content = [dict(zip(header, row, strict=False)) for row in rows]
        case {} if len(arrays := list(filter(_are_objects, content.values()))) == 1:
            content = arrays[0]
        case {} if {type(cells) for cells in content.values()} == {list}:
            rows = zip_longest(*content.values())
            content = [dict(zip(content, row, strict=True)) for row in rows]
        case {} if {type(cells) for cells in content.values()} == {dict}:
            index = dict.fromkeys(chain(*content.values()))
            content = [{name: content[name].get(i) for name in content} for i in index]
        case {}:
            content = [content]
    if not isinstance(content, list):
        raise refusal(str(path), "holds no rows", remedy)
    objects = (row if isinstance(row, dict) else {"input": row} for row in content)
    return _records(enumerate(objects, 1))


def _are_objects(value: Any) -> bool:
    return isinstance(value, list) and {*map(type, value)} == {dict}


def _json_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(_lines(path), 1):
        try:
            if line := line.strip():
                yield number, dict(_JSON.decode(line).items())
        except (ValueError, AttributeError, RecursionError) as error:
            reason = f"is not JSON Lines: line {number}, {line[:40]!r}, is no object"
            remedy = 'write one object on each line, as in {"text": "a", "label": "b"}'
            raise refusal(str(path), reason, remedy) from error


def _records(records: Iterator[tuple[int, dict[str, Any]]]) -> Rows:
    first = list(islice(records, _LOOK_AHEAD))
    if header := list(dict.fromkeys(key for _, record in first for key in record)):
        yield 0, header
        for number, record in chain(first, records):
            yield number, list(map(record.get, header))


def parquet_rows(path: Path, named: Collection[str], most: int) -> Rows:
    """Read Parquet."""
    from pyarrow import parquet

    with open(path, "rb") as file, parquet.ParquetFile(file) as table:
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        chunks = (group.column(i) for group in groups for i in range(group.num_columns))
        sizes = (
            (c.total_uncompressed_size, _PARQUET_VALUE * c.num_values) for c in chunks
        )
        check_size(path, sum(map(max, sizes)), most)
        yield 0, table.schema_arrow.names
        rows = (
            zip(*(column.to_pylist() for column in batch.columns), strict=True)
            for batch in table.iter_batches(_PARQUET_BATCH)
        )
        yield from enumerate(chain.from_iterable(rows), 1)


def workbook_rows(path: Path, named: Collection[str], most: int) -> Rows:
    """Read the one visible sheet that holds a table. Notes may be on others."""
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    check_size(path, size, MAX_HELD)
    with _workbook(path, results=False) as book:
        filled, evident = {}, []
        for sheet in (s for s in book.worksheets if s.sheet_state == "visible"):
            first = [
                ["" if cell.value is None else str(cell.value).strip() for cell in row]
                for row in islice(_cells(sheet), _LOOK_AHEAD)
            ]
            if (start := find_header(first, named)) is not None:
                filled[sheet.title] = start
                if count_usual(first[start]) or {*named} & {*first[start]}:
                    evident.append(sheet.title)
        if len(titles := evident or list(filled)) > 1:
            reason = f"has tables on several sheets, {listed(titles)}"
            remedy = "save each sheet as a file of its own, or hide the others"
            raise refusal(str(path), reason, remedy)
        for title in titles:
            yield from islice(_values(path, book[title]), filled[title], None)


def _workbook(path: Path, results: bool) -> closing[Any]:
    from openpyxl import load_workbook

    return closing(_quietly(load_workbook, path, read_only=True, data_only=results))


def _cells(sheet: Any) -> Iterator[Sequence[Any]]:
    sheet.reset_dimensions()  # Some programs state fewer rows than they write.
    rows = islice(sheet.iter_rows(), _SHEET_ROWS)
    return iter(lambda: _quietly(next, rows, None), None)


def _quietly(call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """openpyxl warns that it will remove styles and drop-down lists. We only read."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return call(*arguments, **options)


def _values(path: Path, sheet: Any) -> Rows:
    """Yield a sheet's rows, with each formula's saved result in its place."""
    from openpyxl.utils.escape import unescape

    def results() -> Rows:  # The workbook is read again only if it has a formula.
        with _workbook(path, results=True) as book:
            yield from enumerate(_cells(book[sheet.title]), 1)

    def value(cell: Any, result: Any) -> Any:
        if cell.data_type == "f" and not result.value and result.data_type == "n":
            # pandas saves any text that begins with "=" as a formula.
            if isinstance(cell.value, str) and not _CELL_OR_FUNCTION.search(cell.value):
                return cell.value
            return UNCALCULATED if result.value is None else result.value
        return unescape(result.value) if isinstance(result.value, str) else result.value

    calculated = results()
    for number, row in enumerate(_cells(sheet), 1):
        saved = row
        if any(cell.data_type == "f" for cell in row):
            saved = next(cells for n, cells in calculated if n == number)
        values = list(map(value, row, saved))
        yield number, values if any(v not in (None, "") for v in values) else []
