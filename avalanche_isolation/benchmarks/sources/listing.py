"""Listing the image files below a folder, each once, and what else lies there."""

from __future__ import annotations

import heapq
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from ..._errors import refusal
from .source import TEST_NAMES, TRAIN_NAMES, class_name, listed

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


@dataclass
class Listing:
    """What a folder holds, as paths below it.

    :param others: Files that are neither images nor the usual clutter.
    :param broken: Links that lead nowhere, and may have been class folders.
    :param repeated: Further ways to a folder that is listed already.
    """

    images: list[Parts] = field(default_factory=list)
    others: list[Parts] = field(default_factory=list)
    broken: list[Parts] = field(default_factory=list)
    repeated: list[Parts] = field(default_factory=list)

    def notes(self) -> Iterator[str]:
        """Report everything that is not read."""
        for paths, fact in (
            (self.others, "file(s) are not read, being in no known image format"),
            (self.broken, "link(s) lead nowhere"),
            (self.repeated, "folder(s) are read under another name, through a link"),
        ):
            if paths:
                yield f"{len(paths)} {fact}: {listed(sorted(map('/'.join, paths)))}"


def list_folder(root: Path) -> Listing:
    """List a folder and those it links to, in the same order on every system."""
    found, seen = Listing(), set()
    # Of several ways to one folder, the first in this order is kept: one inside a
    # train or test folder, and then the one through the fewest links.
    waiting: list[tuple[bool, int, Parts]] = [(True, 0, ())]
    while waiting:
        outside, links, parts = heapq.heappop(waiting)
        here = root.joinpath(*parts).resolve()
        if here in seen:
            found.repeated.append(parts)
            continue
        seen.add(here)
        for entry in _entries(here):
            path, name = (*parts, entry.name), entry.name.casefold()
            if os.path.isdir(entry):
                link = entry.is_symlink()
                if not (link and here.is_relative_to(Path(entry).resolve())):  # A loop.
                    split = name in (*TRAIN_NAMES, *TEST_NAMES)
                    heapq.heappush(waiting, (outside and not split, links + link, path))
            elif name.endswith(IMAGE_SUFFIXES):
                found.images.append(path)
            elif not os.path.exists(entry):
                found.broken.append(path)
            elif not name.endswith(_DOCUMENTS):
                (found.images if _is_image(entry) else found.others).append(path)
    found.images.sort(key=lambda parts: class_name("\0".join(parts)))
    return found


def walk_images(root: Path) -> Iterator[Path]:
    """Yield the images below a folder by name, holding one folder's names at a time."""
    waiting, seen = [root], set()
    while waiting:
        if (real := (here := waiting.pop()).resolve()) in seen:
            continue
        seen.add(real)
        folders = []
        for name in sorted(os.listdir(here)):
            path, folded = os.path.join(here, name), name.casefold()
            if name.startswith(_CLUTTER):
                continue
            if os.path.isdir(path):
                folders.append(Path(path))
            elif folded.endswith(IMAGE_SUFFIXES) or (
                not folded.endswith(_DOCUMENTS) and _is_image(path)
            ):
                yield Path(path)
        waiting += reversed(folders)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if not entry.name.startswith(_CLUTTER)]
    except OSError as error:
        reason = f"cannot be listed ({error.strerror})"
        remedy = "check that it exists and is readable"
        raise refusal(str(folder), reason, remedy) from error


def _is_image(entry: os.DirEntry[str] | str) -> bool:
    if not os.path.isfile(entry):  # Opening a pipe would wait for ever.
        return False
    try:
        Image.open(os.fspath(entry), formats=_FORMATS).close()
    except Image.DecompressionBombError:
        return True  # Decoding will name it.
    except (OSError, ValueError):
        return False
    return True
