"""Sources kept as image files: a folder for each class, or ``images`` and ``masks``."""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from ..._errors import refusal
from .images import Masked
from .listing import Parts, list_folder
from .source import (
    TEST_NAMES,
    TRAIN_NAMES,
    Source,
    Split,
    class_name,
    counted_note,
    listed,
    sorted_classes,
)

_CLASS_LAYOUT = (
    "keep images as CLASS/IMAGE, or as train/CLASS/IMAGE and test/CLASS/IMAGE, or give "
    "a table of their files and labels"
)
_MASK_LAYOUT = (
    "keep files as images/NAME.jpg and masks/NAME.png, in the folder itself or in its "
    "train and test folders; for class folders, pass objective='classification'"
)


def read_folder(name: str, root: Path) -> Source:
    """List a folder of classes, or one of ``train`` and ``test`` folders of classes."""
    (files, notes), base = list_folder(root), root
    # Unpacking an archive often leaves the data inside one more folder.
    while len({f[0] for f in files}) == 1 and all(len(f) > 2 for f in files):
        base, files = base / files[0][0], [f[1:] for f in files]
    train, test = _split_folder(files, TRAIN_NAMES), _split_folder(files, TEST_NAMES)
    if train is None:
        kept = [f for f in files if len(f) > 1]
        folders = {f[0].casefold() for f in kept}
        if folders <= {*TRAIN_NAMES, *TEST_NAMES}:
            reason = "; ".join(["has no class folders with images", *notes])
            raise refusal(str(root), reason, _CLASS_LAYOUT)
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
    return file_source(name, base, parts, notes)


def file_source(
    name: str,
    root: Path,
    parts: list[list[tuple[Parts, str]]],
    notes: Sequence[str] = (),
) -> Source:
    """Make a source of files, each given as its path below ``root`` and its class."""
    splits = [file_split([(os.path.join(root, *f), y) for f, y in p]) for p in parts]
    classes = sorted_classes(map(class_name, {y for part in parts for _, y in part}))
    return Source(name, splits, classes, str(root), notes=tuple(notes))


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


def read_mask_folder(name: str, root: Path) -> Source:
    """Pair each image with the mask that has its name, whatever their suffixes."""
    files, notes = list_folder(root)
    folders = {f[0].casefold(): f[:1] for f in files if len(f) > 2}
    train = next((folders[n] for n in TRAIN_NAMES if n in folders), ())
    test = next((folders[n] for n in TEST_NAMES if train and n in folders), None)
    parts = [_pairs(root, files, base) for base in (train, test) if base is not None]
    used = {file for pairs in parts for pair in pairs for file in pair}
    unused = ["/".join(f) for f in files if f not in used]
    notes += counted_note(unused, "file(s) are in no pair")

    def split(pairs: list[tuple[Parts, Parts]]) -> Split:
        samples = [(Masked(root.joinpath(*x), root.joinpath(*y)), "") for x, y in pairs]
        state = stamp((root.joinpath(*f), "masked") for pair in pairs for f in pair)
        return Split(samples.copy, len(samples), state, parallel=True)

    return Source(name, list(map(split, parts)), file=str(root), notes=tuple(notes))


def _pairs(root: Path, files: list[Parts], base: Parts) -> list[tuple[Parts, Parts]]:
    place, depth = str(root.joinpath(*base)), len(base)

    def by_name(folder: str) -> dict[str, Parts]:
        inside = [
            f
            for f in files
            if f[:depth] == base and len(f) > depth + 1 and f[depth].lower() == folder
        ]
        names = [str(PurePosixPath(*f[depth + 1 :]).with_suffix("")) for f in inside]
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            reason = f"its {folder} folder has several files named {listed(twice)}"
            raise refusal(place, reason, "keep one of each")
        return dict(zip(names, inside, strict=True))

    images, masks = by_name("images"), by_name("masks")
    if pairs := [(file, masks[name]) for name, file in images.items() if name in masks]:
        return pairs
    raise refusal(place, "has no image with a mask of the same name", _MASK_LAYOUT)
