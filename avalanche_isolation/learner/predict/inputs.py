"""From what a user gives ``predict`` to single images or texts, one at a time."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from avalanche_isolation._errors import refusal
from avalanche_isolation._files import readable, user_path
from avalanche_isolation.benchmarks.sources import columns, image_lists, tables
from avalanche_isolation.benchmarks.sources.listing import walk_images
from avalanche_isolation.benchmarks.sources.source import listed, plain_text

LIST_SUFFIXES = (*tables.TABLE_SUFFIXES, ".txt")
_BYTES = bytes | bytearray | memoryview


class Item(NamedTuple):
    """An image or a text, with what its row is called; or why there is none.

    :param truth: Its class, in a labelled source.
    """

    name: str
    value: Any = None
    error: str | None = None
    truth: str = ""


#: Keeps the place of a blank row, so that each answer stays beside its input.
BLANK_ROW = Item("", error="the row is blank")


class _Request(NamedTuple):
    modality: str
    column: str | None
    learned: Sequence[Sequence[str]]


def items_of(
    inputs: Any,
    modality: str,
    column: str | None,
    learned: Sequence[Sequence[str]] = (),
) -> Iterator[Item]:
    """Open folders and tables. A string is a text or a path, by the ``modality``.

    :param learned: For each task that may answer, its columns of inputs and labels.
    """
    if names := list(getattr(inputs, "column_names", getattr(inputs, "columns", ()))):
        inputs = inputs[_input_column(names, column, learned)]
    alone = isinstance(inputs, str | _BYTES) or not isinstance(inputs, Iterable)
    one_image = hasattr(inputs, "read") or getattr(inputs, "ndim", 0) in (2, 3)
    if alone or (one_image and modality == "image"):
        inputs = [inputs]
    paths = os.PathLike if modality == "text" else str | os.PathLike
    for position, given in enumerate(inputs):
        if given is BLANK_ROW:
            yield given
        elif isinstance(given, paths):
            yield from _items_in(user_path(given), _Request(modality, column, learned))
        elif modality == "image":
            yield Item(f"image {position}", given)
        else:
            yield _text(given, f"input {position}")


def _input_column(
    names: list[Any], given: str | None, learned: Sequence[Sequence[str]]
) -> Any:
    """The column of a data frame or a Hugging Face dataset that holds the inputs."""
    wanted = {given} if given else {pair[0] for pair in learned if pair}
    found = [
        name for name in names if str(name) in wanted or (len(names) == 1 and not given)
    ]
    if len(found) != 1:
        reason = (
            f"it has no evident column of inputs among {listed(list(map(str, names)))}"
        )
        raise refusal("inputs", reason, "pass column= with one of them")
    return found[0]


def _text(text: Any, place: str) -> Item:
    if isinstance(text, str) and plain_text(text):
        return Item(readable(text), readable(text))
    kind = type(text).__name__
    return Item(place, error="it is empty" if kind == "str" else f"a {kind} is no text")


def _items_in(path: Path, request: _Request) -> Iterator[Item]:
    name, count = readable(str(path)), 0
    try:
        for item in _contents(path, request):
            count += 1
            yield item
    except OSError as error:
        yield Item(name, error=f"it cannot be read ({error.strerror})")
    except ValueError as error:
        yield Item(name, error=str(error).removeprefix(f"{path}: ").rstrip("."))
    else:
        if not count:
            yield Item(name, error=f"it holds no {request.modality}")


def _contents(path: Path, request: _Request) -> Iterator[Item]:
    path.stat()
    if path.is_dir() and request.modality == "image":
        yield from (Item(readable(str(file)), file) for file in walk_images(path))
    elif path.is_dir():
        for file in sorted(path.glob("[!.~]*")):
            if file.suffix.lower() in LIST_SUFFIXES:
                yield from _items_in(file, request)
    elif path.suffix.lower() in LIST_SUFFIXES:
        yield from _rows(path, request)
    elif request.modality == "image":
        yield Item(readable(str(path)), path)
    else:
        reason = "the model reads text, from tables and .txt files"
        yield Item(readable(str(path)), error=reason)


def _rows(path: Path, request: _Request) -> Iterator[Item]:
    """Yield one item for each row of a table, whatever it holds."""
    modality, column, learned = request
    role = "text" if modality == "text" else "path"
    names = [pair[0] if pair else role for pair in learned]
    table = tables.read_table(path, [column] if column else {*names} - {role})
    column = column or columns.learned_column(table, role, names, "column")
    if role == "path" and not (column or columns.find_column(table, role, None)):
        column = image_lists.only_image_column(table)
    column = columns.input_column(table, role, column)
    place = columns.place_of(table, column)
    find = image_lists.image_finder(table, column) if role == "path" else None
    for number, row in table.rows:
        where = readable(f"{path}, row {number}")
        try:
            item = _text(tables.cell_text(row[place]), where) if row else BLANK_ROW
        except tables.CellError as error:
            item = Item(where, error=f"it holds {error}")
        yield item._replace(value=find(item.value)) if find and item.value else item
