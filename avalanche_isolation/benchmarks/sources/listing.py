"""Listing the image files below a folder, each once, and what else lies there."""

from __future__ import annotations

import heapq
import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from PIL import Image

from ..._errors import refusal
from .source import TEST_NAMES, TRAIN_NAMES, class_name, counted_note

Parts = tuple[str, ...]

# Pillow needs a plugin for HEIC. Such files are listed so that they are reported.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".j2k", ".png", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm", ".pnm", ".tga"),
    *(".avif", ".heic", ".heif"),
)
# Under any other name, a file is an image if its header is one of these.
_FORMATS = ("JPEG", "JPEG2000", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_CLUTTER = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")
_DOCUMENTS = (
    *(".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml", ".ini"),
    *("thumbs.db", "readme", "license"),
)

# What the walk finds besides images, as a note words it.
_OTHER = "file(s) are not read, being in no known image format"
_BROKEN = "link(s) lead nowhere"
_REPEATED = "folder(s) are read under another name, through a link"


def list_folder(root: Path) -> tuple[list[Parts], list[str]]:
    """List the images below a folder, in the same order on every system.

    :return: Their paths below it, and notes on everything that is not read.
    """
    images, unread = [], {fact: list[str]() for fact in (_OTHER, _BROKEN, _REPEATED)}
    for parts, fact in _walk(root, splits_first=True):
        if fact:
            unread[fact].append("/".join(parts))
        else:
            images.append(parts)
    images.sort(key=lambda parts: class_name("\0".join(parts)))
    notes = (counted_note(sorted(paths), fact) for fact, paths in unread.items())
    return images, list(chain(*notes))


def walk_images(root: Path) -> Iterator[Path]:
    """Yield the images below a folder by name, holding one folder's names at a time."""
    found = _walk(root, splits_first=False)
    return (root.joinpath(*parts) for parts, fact in found if not fact)


def _walk(root: Path, splits_first: bool) -> Iterator[tuple[Parts, str | None]]:
    """Yield the paths below a folder, each with why it is not read, or ``None``.

    :param splits_first: Of several ways to one folder, take one inside a train or test
        folder, and then the one through the fewest links. Otherwise the first by name.
    """
    seen = set()
    waiting: list[tuple[bool, int, Parts]] = [(splits_first, 0, ())]
    while waiting:
        outside, links, parts = heapq.heappop(waiting)
        if (here := root.joinpath(*parts).resolve()) in seen:
            yield parts, _REPEATED
            continue
        seen.add(here)
        for name in _names(here):
            path, below = os.path.join(here, name), (*parts, name)
            folded = name.casefold()
            if os.path.isdir(path):
                link = os.path.islink(path)
                if not (link and here.is_relative_to(Path(path).resolve())):  # A loop.
                    split = folded in (*TRAIN_NAMES, *TEST_NAMES)
                    rank = outside and not split, links + (link and splits_first)
                    heapq.heappush(waiting, (*rank, below))
            elif folded.endswith(IMAGE_SUFFIXES):
                yield below, None
            elif not os.path.exists(path):
                yield below, _BROKEN
            elif not folded.endswith(_DOCUMENTS):
                yield below, None if _is_image(path) else _OTHER


def _names(folder: Path) -> list[str]:
    try:
        return sorted(n for n in os.listdir(folder) if not n.startswith(_CLUTTER))
    except OSError as error:
        reason = f"cannot be listed ({error.strerror})"
        remedy = "check that it exists and is readable"
        raise refusal(str(folder), reason, remedy) from error


def _is_image(path: str) -> bool:
    if not os.path.isfile(path):  # Opening a pipe would wait for ever.
        return False
    try:
        Image.open(path, formats=_FORMATS).close()
    except Image.DecompressionBombError:
        return True  # Decoding will name it.
    except (OSError, ValueError):
        return False
    return True
