"""From what a user gives ``predict`` to single images or texts, one at a time."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from avalanche_isolation._files import readable, user_path
from avalanche_isolation.benchmarks.sources.listing import walk_images
from avalanche_isolation.benchmarks.sources.source import TABLE_SUFFIXES, plain_text

LIST_SUFFIXES = (*TABLE_SUFFIXES, ".txt")


class Item(NamedTuple):
    """An image or a text, with what its row is called; or why there is none."""

    name: str
    value: Any = None
    error: str | None = None


def items_of(inputs: Any, modality: str, column: str | None) -> Iterator[Item]:
    """Open folders and tables. A string is a text or a path, by the ``modality``."""
    alone = isinstance(inputs, str) or not isinstance(inputs, Iterable)
    if alone or (getattr(inputs, "ndim", 0) in (2, 3) and modality == "image"):
        inputs = [inputs]
    for position, given in enumerate(inputs):
        named = isinstance(
            given, os.PathLike if modality == "text" else str | os.PathLike
        )
        if named:
            yield from _opened(user_path(given), modality, column)
        elif modality == "image":
            yield Item(f"image {position}", given)
        else:
            yield _text(given, f"input {position}")


def _text(text: Any, place: str) -> Item:
    if isinstance(text, str) and plain_text(text):
        return Item(readable(text), readable(text))
    kind = type(text).__name__
    return Item(place, error="it is empty" if kind == "str" else f"a {kind} is no text")


def _opened(path: Path, modality: str, column: str | None) -> Iterator[Item]:
    name, count = readable(str(path)), 0
    try:
        for item in _contents(path, modality, column):
            count += 1
            yield item
    except OSError as error:
        yield Item(name, error=f"it cannot be read ({error.strerror})")
    except ValueError as error:
        yield Item(name, error=str(error).removeprefix(f"{path}: ").rstrip("."))
    else:
        if not count:
            yield Item(name, error=f"it holds no {modality}")


def _contents(path: Path, modality: str, column: str | None) -> Iterator[Item]:
    path.stat()
    if path.is_dir() and modality == "image":
        yield from (Item(readable(str(file)), file) for file in walk_images(path))
    elif path.is_dir():
        for file in sorted(path.glob("[!.~]*")):
            if file.suffix.lower() in LIST_SUFFIXES:
                yield from _opened(file, modality, column)
    elif path.suffix.lower() in LIST_SUFFIXES:
        from avalanche_isolation.benchmarks.sources.columns import read_column

        role = "text" if modality == "text" else "path"
        for number, cell in read_column(path, role, column):
            item = _text(cell, readable(f"{path}, row {number}"))
            listed = modality == "image" and not item.error
            yield item._replace(value=path.parent / user_path(cell)) if listed else item
    elif modality == "image":
        yield Item(readable(str(path)), path)
    else:
        raise ValueError(f"the model reads text, from {', '.join(LIST_SUFFIXES)} files")
