"""Sources kept as image files, with a folder for each class. They are only read."""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..._errors import refusal
from .listing import Parts, list_folder
from .source import (
    TEST_NAMES,
    TRAIN_NAMES,
    Source,
    Split,
    class_name,
    listed,
    sorted_classes,
)

_LAYOUT = (
    "keep images as CLASS/IMAGE, or as train/CLASS/IMAGE and test/CLASS/IMAGE, or give "
    "a table of their files and labels"
)


def read_folder(name: str, root: Path) -> Source:
    """List a folder of classes, or one of ``train`` and ``test`` folders of classes."""
    listing = list_folder(root)
    files, base, notes = listing.images, root, list(listing.notes())
    # Unpacking an archive often leaves the data inside one more folder.
    while len({f[0] for f in files}) == 1 and all(len(f) > 2 for f in files):
        base, files = base / files[0][0], [f[1:] for f in files]
    train, test = _split_folder(files, TRAIN_NAMES), _split_folder(files, TEST_NAMES)
    if train is None:
        kept = [f for f in files if len(f) > 1]
        folders = {f[0].casefold() for f in kept}
        if folders <= {*TRAIN_NAMES, *TEST_NAMES}:
            reason = "; ".join(["has no class folders with images", *notes])
            raise refusal(str(root), reason, _LAYOUT)
        parts = [[(f, f[0]) for f in kept]]
        if _repeat_subfolders(kept):
            notes.append(
                "its class folders have the same subfolders; if those are the classes, "
                "name the outer folders train and test, or give each as a source"
            )
    else:
        parts = [
            [(f, f[1]) for f in files if f[0] == folder and len(f) > 2]
            for folder in (train, test)
            if folder
        ]
    if {label.casefold() for _, label in parts[0]} == {"images", "masks"}:
        notes.append(
            "its images and masks folders are read as two classes; to pair them, "
            "pass objective='segmentation'"
        )
    used = {f for part in parts for f, _ in part}
    if unused := [f[0] for f in files if f not in used]:
        places = listed(sorted(set(unused)))
        notes.append(f"{len(unused)} image(s) are in no class folder in use: {places}")
    return file_source(name, base, *parts, notes=notes)


def file_source(
    name: str,
    root: Path,
    train: Sequence[tuple[Parts, str]],
    test: Sequence[tuple[Parts, str]] | None = None,
    *,
    notes: Sequence[str] = (),
) -> Source:
    """Make a source of files, each given as its path below ``root`` and its class."""

    def split(files: Sequence[tuple[Parts, str]]) -> Split:
        return file_split([(os.path.join(root, *f), label) for f, label in files])

    labels = {label for files in (train, test or ()) for _, label in files}
    return Source(
        name,
        split(train),
        None if test is None else split(test),
        sorted_classes(map(class_name, labels)),
        str(root),
        notes=tuple(notes),
    )


def file_split(files: Sequence[tuple[str | Path, str]]) -> Split:
    """Make a split of image files, each with its class."""
    return Split(
        lambda: ((Path(file), class_name(label)) for file, label in files),
        len(files),
        stamp(files),
        parallel=True,
    )


def stamp(files: Iterable[tuple[str | Path, str]]) -> str:
    """Hash each file's place, size and times, and its tag, without opening it."""
    found = hashlib.sha256()
    for path, tag in files:
        try:
            stat = os.stat(path)
            state = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        except OSError:
            state = "missing"  # Decoding will name it.
        found.update(repr((os.path.abspath(path), tag, state)).encode())
    return found.hexdigest()


def _split_folder(files: Sequence[Parts], names: Sequence[str]) -> str | None:
    """Find the first of ``names`` with class folders: ``train`` may be a class."""
    for name in names:
        inside = [f for f in files if f[0].casefold() == name]
        if 2 * sum(len(f) > 2 for f in inside) > len(inside):
            return inside[0][0]
    return None


def _repeat_subfolders(files: Sequence[Parts]) -> bool:
    """Spot splits or domains, like ``fit/cat`` and ``check/cat``, read as classes."""
    seen = Counter(inner for _, inner in {f[:2] for f in files if len(f) > 2})
    return sum(count > 1 for count in seen.values()) > 1
