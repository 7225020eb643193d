"""Decoding a split once, into a memory-mapped file of bytes.

A pixel file is named by the hash of its contents and never changes. A small JSON
index, named by the hash of the source and the options, points to it. The index is
written last, so an interrupted run leaves nothing that a later one would trust,
and a pixel file is checked against its name each time it is opened.
"""

from __future__ import annotations

import hashlib
import json
import math
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from joblib import Parallel, delayed
from rich.console import Console
from rich.markup import escape
from rich.progress import track

from ..._errors import refusal
from ..._files import atomic_path, cache_folder, file_hash, write_text
from .images import IGNORED, Converted, Format, Masked, MaskError, to_pixels
from .source import Split, digest

VERSION = 2
_CHUNK = 32  # The images that a thread decodes at a time.


class Pixels:
    """Images in a cache file. Copies and worker processes map it again.

    :param aspects: Each original's width over its height.
    """

    def __init__(self, path: Path, shape: tuple[int, ...], aspects: np.ndarray):
        self.path, self.aspects = path, aspects
        self.array = (
            np.asarray(np.memmap(path, np.uint8, "r", shape=shape))
            if shape[0]
            else np.empty(shape, np.uint8)  # An empty file cannot be mapped.
        )

    @property
    def masks(self) -> np.ndarray:
        """The last plane of each image, in a source for segmentation."""
        return self.array[:, -1]

    def take(self, rows: Any) -> np.ndarray:
        """Copy some rows into a batch."""
        return self.array.take(rows, axis=0)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pixels, (self.path, self.array.shape, self.aspects)


@dataclass(frozen=True)
class Decoded:
    """A split's pixels and each row's label.

    :param unreadable: For each file that could not be read, the reason.
    :param peak: The largest value among integers wider than a byte.
    :param more_frames: The files of which only the first frame was read.
    """

    pixels: Pixels
    labels: list[str]
    unreadable: dict[str, str]
    peak: int
    more_frames: list[str]


# A sample's file, if it has one; its pixels, or why it has none; and its label.
_Result = tuple[str | None, Converted | str, str]


def decode(
    split: Split, title: str, form: Format, classes: Collection[str] | None = None
) -> Decoded:
    """Fetch a split from the cache, or decode it: only ``classes``, if given."""
    folder = cache_folder() / f"v{VERSION}"
    key = digest(split.stamp, astuple(form), classes and sorted(classes))
    index_path = folder / f"{key}.json"
    if split.stamp:
        with suppress(OSError, ValueError, LookupError, TypeError):  # Absent, damaged.
            index = json.loads(index_path.read_bytes())
            if _intact(folder / index["file"]) and _fails_again(split, form, index):
                return _open(folder, index)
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
        _check_room(folder, 0 if classes else split.length * math.prod(form.shape))
        index = _write(folder, _convert(wanted, title, form, split.parallel))
        index["shape"] = [len(index["labels"]), *form.shape]
        if split.stamp:
            write_text(index_path, json.dumps(index))
    except OSError as error:
        remedy = (
            "make room there, lower image_size, pass cache=False, or set "
            "AVALANCHE_ISOLATION_CACHE to another folder"
        )
        raise refusal(str(folder), f"cannot be written ({error})", remedy) from error
    return _open(folder, index)


def _open(folder: Path, index: dict[str, Any]) -> Decoded:
    shape, aspects = tuple(index["shape"]), np.array(index["aspects"])
    pixels = Pixels(folder / index["file"], shape, aspects)
    labels = [index["classes"][label] for label in index["labels"]]
    return Decoded(
        pixels, labels, index["unreadable"], index["peak"], index["more_frames"]
    )


def _intact(path: Path) -> bool:
    return path.exists() and file_hash(path) == path.stem


def _fails_again(split: Split, form: Format, index: dict[str, Any]) -> bool:
    """Try the unreadable files again: a decoder or a permission may have changed."""
    if not index["unreadable"]:
        return True
    failed = (s for s in split.samples() if _file(s[0]) in index["unreadable"])
    results = _convert(failed, "", form, split.parallel)
    return {file: result for file, result, _ in results} == index["unreadable"]


def _check_room(folder: Path, needed: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if needed > (free := shutil.disk_usage(folder).free):
        raise OSError(f"{needed / 1e9:.1f} GB are needed and {free / 1e9:.1f} are free")


def _file(image: Any) -> str | None:
    image = image.image if isinstance(image, Masked) else image
    return str(image) if isinstance(image, Path) else None


def _convert(
    samples: Iterator[tuple[Any, str]], title: str, form: Format, parallel: bool
) -> Iterator[_Result]:
    def one(image: Any) -> Converted | str:
        try:
            return to_pixels(image, form)
        except Exception as error:  # Pillow's decoders raise many types.
            if file := _file(image):
                return str(error).replace(f" {file!r}", "")
            remedy = (
                f"give masks as HxW class ids, with {IGNORED} for ignored pixels"
                if isinstance(error, MaskError)
                else "give images as HxW, HxWxC or CxHxW, in integers of up to 16 "
                "bits or in floats from 0 to 1, and leave out any Normalize"
            )
            raise refusal(title, f"an image is unusable: {error}", remedy) from error

    def many(chunk: list[tuple[Any, str]]) -> list[_Result]:
        return [(_file(image), one(image), label) for image, label in chunk]

    # Pillow releases the interpreter's lock while it decodes, so threads suffice.
    pool = Parallel(-1 if parallel else 1, require="sharedmem", return_as="generator")
    chunks = iter(lambda: list(islice(samples, _CHUNK)), [])
    for results in pool(delayed(many)(chunk) for chunk in chunks):
        yield from results


def _write(folder: Path, results: Iterable[_Result]) -> dict[str, Any]:
    contents = hashlib.sha256()
    classes: dict[str, int] = {}
    labels, aspects, unreadable, more_frames, peak = [], [], {}, [], 0
    unnamed = folder / f"{uuid.uuid4().hex}.new"
    with atomic_path(unnamed) as temporary, open(temporary, "wb") as output:
        for file, result, label in results:
            if isinstance(result, str):
                unreadable[file] = result
                continue
            data = result.planes.tobytes()
            output.write(data)
            contents.update(data)
            labels.append(classes.setdefault(label, len(classes)))
            aspects.append(result.aspect)
            peak = max(peak, result.peak)
            if result.more_frames:
                more_frames.append(file)
    named = folder / f"{contents.hexdigest()}.u8"
    if _intact(named):
        unnamed.unlink()  # Others may have it mapped, and can go on sharing it.
    else:
        unnamed.replace(named)
    return {
        "file": named.name,
        "classes": list(classes),
        "labels": labels,
        "aspects": aspects,
        "unreadable": unreadable,
        "peak": peak,
        "more_frames": more_frames,
    }
