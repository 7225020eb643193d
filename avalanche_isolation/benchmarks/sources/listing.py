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
    found = Listing()
    for kind, parts in _walk(root, splits_first=True):
        getattr(found, kind).append(parts)
    found.images.sort(key=lambda parts: class_name("\0".join(parts)))
    return found


def walk_images(root: Path) -> Iterator[Path]:
    """Yield the images below a folder by name, holding one folder's names at a time."""
    found = _walk(root, splits_first=False)
    return (root.joinpath(*parts) for kind, parts in found if kind == "images")


def _walk(root: Path, splits_first: bool) -> Iterator[tuple[str, Parts]]:
    """Yield the paths below a folder, each with its field of :class:`Listing`.

    :param splits_first: Of several ways to one folder, take one inside a train or test
        folder, and then the one through the fewest links. Otherwise the first by name.
    """
    seen = set()
    waiting: list[tuple[bool, int, Parts]] = [(splits_first, 0, ())]
    while waiting:
        outside, links, parts = heapq.heappop(waiting)
        if (here := root.joinpath(*parts).resolve()) in seen:
            yield "repeated", parts
            continue
        seen.add(here)
        for name in _names(here):
            path, below, folded = (
                os.path.join(here, name),
                (*parts, name),
                name.casefold(),
            )
            if os.path.isdir(path):
                link = os.path.islink(path)
                if not (link and here.is_relative_to(Path(path).resolve())):  # A loop.
                    split = folded in (*TRAIN_NAMES, *TEST_NAMES)
                    rank = outside and not split, links + (link and splits_first)
                    heapq.heappush(waiting, (*rank, below))
            elif folded.endswith(IMAGE_SUFFIXES):
                yield "images", below
            elif not os.path.exists(path):
                yield "broken", below
            elif not folded.endswith(_DOCUMENTS):
                yield "images" if _is_image(path) else "others", below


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
