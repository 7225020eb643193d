"""Decoding a split once, into a memory-mapped file of bytes.

A pixel file is named by the hash of its contents and never changes. A small JSON
index, named by the hash of the source and the options, points to it. The index is
written last, so an interrupted run leaves nothing that a later one would trust.
"""

from __future__ import annotations

import hashlib
import json
import os
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from joblib import Parallel, delayed
from rich.console import Console
from rich.markup import escape
from rich.progress import track

from ..._errors import refusal
from ..._files import atomic_path
from .images import to_pixels
from .source import Split, digest

VERSION = 1
_CHUNK = 32


class Pixels:
    """Images in a cache file. Copies and worker processes map it again."""

    def __init__(self, path: Path, shape: tuple[int, ...]):
        self.path = path
        self.array = (
            np.asarray(np.memmap(path, np.uint8, "r", shape=shape))
            if shape[0]
            else np.empty(shape, np.uint8)  # An empty file cannot be mapped.
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Pixels, (self.path, self.array.shape)


@dataclass(frozen=True)
class Decoded:
    """A split's pixels, each row's class, and why any file could not be read."""

    pixels: Pixels
    labels: list[str]
    unreadable: dict[str, str]


def decode(
    split: Split,
    title: str,
    size: int,
    channels: int,
    classes: Collection[str] | None = None,
) -> Decoded:
    """Fetch a split from the cache, or decode it: only ``classes``, if given."""
    root = os.environ.get("AVALANCHE_ISOLATION_CACHE") or "~/.cache/avalanche_isolation"
    folder = Path(root).expanduser().absolute() / f"v{VERSION}"
    key = digest(split.stamp, size, channels, classes and sorted(classes))
    index_path = folder / f"{key}.json"
    if split.stamp:
        with suppress(OSError, ValueError, KeyError):  # Absent or damaged: rebuild.
            return _open(folder, json.loads(index_path.read_bytes()))
    console = Console(stderr=True)
    samples = track(
        split.samples(),
        f"Decoding {escape(title)}",
        total=split.length,
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    wanted = (sample for sample in samples if not classes or sample[1] in classes)
    try:
        index = _write(folder, _convert(wanted, title, size, channels, split.parallel))
        index["shape"] = [len(index["labels"]), channels, size, size]
        if split.stamp:
            with atomic_path(index_path) as temporary:
                temporary.write_text(json.dumps(index))
    except OSError as error:
        remedy = "make room there, or set AVALANCHE_ISOLATION_CACHE to another folder"
        raise refusal(str(folder), f"cannot be written ({error})", remedy) from error
    return _open(folder, index)


def _open(folder: Path, index: dict[str, Any]) -> Decoded:
    pixels = Pixels(folder / index["file"], tuple(index["shape"]))
    labels = [index["classes"][label] for label in index["labels"]]
    return Decoded(pixels, labels, index["unreadable"])


def _convert(
    samples: Iterator[tuple[Any, str]],
    title: str,
    size: int,
    channels: int,
    parallel: bool,
) -> Iterator[tuple[bytes | tuple[str, str], str]]:
    """Yield each sample's pixels, or a file's path and fault, with its class."""

    def one(image: Any) -> bytes | tuple[str, str]:
        try:
            return to_pixels(image, size, channels).tobytes()
        except Exception as error:  # Pillow's decoders raise many types.
            if isinstance(image, Path):
                return str(image), str(error).replace(f" {str(image)!r}", "")
            remedy = (
                "give images as HxW, HxWxC or CxHxW, in bytes or in floats from 0 "
                "to 1, and leave out any Normalize"
            )
            raise refusal(title, f"an image is unusable: {error}", remedy) from error

    def many(chunk: list[tuple[Any, str]]) -> list[Any]:
        return [(one(image), label) for image, label in chunk]

    # Pillow releases the interpreter's lock while it decodes, so threads suffice.
    pool = Parallel(-1 if parallel else 1, require="sharedmem", return_as="generator")
    chunks = iter(lambda: list(islice(samples, _CHUNK)), [])
    for results in pool(delayed(many)(chunk) for chunk in chunks):
        yield from results


def _write(
    folder: Path, results: Iterable[tuple[bytes | tuple[str, str], str]]
) -> dict[str, Any]:
    contents = hashlib.sha256()
    classes: dict[str, int] = {}
    labels, unreadable = [], []
    unnamed = folder / f"{uuid.uuid4().hex}.new"
    with atomic_path(unnamed) as temporary, open(temporary, "wb") as file:
        for result, label in results:
            if isinstance(result, bytes):
                file.write(result)
                contents.update(result)
                labels.append(classes.setdefault(label, len(classes)))
            else:
                unreadable.append(result)
    named = folder / f"{contents.hexdigest()}.u8"
    if named.exists() and named.stat().st_size == unnamed.stat().st_size:
        unnamed.unlink()  # Others may have it mapped, and can go on sharing it.
    else:
        unnamed.replace(named)
    return {
        "file": named.name,
        "classes": list(classes),
        "labels": labels,
        "unreadable": dict(unreadable),
    }
