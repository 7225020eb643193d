"""Segmentation sources kept as ``images`` and ``masks`` folders of like-named files."""

from __future__ import annotations

from collections import Counter
from pathlib import Path, PurePosixPath

from ..._errors import refusal
from .folders import stamp
from .images import Masked
from .listing import Parts, list_folder
from .source import TEST_NAMES, TRAIN_NAMES, Source, Split, listed

_LAYOUT = (
    "keep files as images/NAME.jpg and masks/NAME.png, in the folder itself or in "
    "its train and test folders"
)


def read_mask_folder(name: str, root: Path) -> Source:
    """Pair each image with the mask that has its name, whatever their suffixes."""
    listing = list_folder(root)
    files, notes = listing.images, list(listing.notes())
    folders = {f[0].casefold(): f[:1] for f in files if len(f) > 2}
    train = next((folders[n] for n in TRAIN_NAMES if n in folders), ())
    test = next((folders[n] for n in TEST_NAMES if train and n in folders), None)
    parts = [_pairs(root, files, base) for base in (train, test) if base is not None]
    used = {file for pairs in parts for pair in pairs for file in pair}
    if unused := ["/".join(f) for f in files if f not in used]:
        notes.append(f"{len(unused)} file(s) are in no pair: {listed(unused)}")
    splits = [_split(root, pairs) for pairs in parts]
    held_out = splits[1] if test else None
    return Source(name, splits[0], held_out, file=str(root), notes=tuple(notes))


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
    remedy = f"{_LAYOUT}; for class folders, pass objective='classification'"
    raise refusal(place, "has no image with a mask of the same name", remedy)


def _split(root: Path, pairs: list[tuple[Parts, Parts]]) -> Split:
    paths = [(root.joinpath(*image), root.joinpath(*mask)) for image, mask in pairs]
    return Split(
        lambda: ((Masked(*pair), "") for pair in paths),
        len(paths),
        stamp((str(path), "masked") for pair in paths for path in pair),
        parallel=True,
    )
