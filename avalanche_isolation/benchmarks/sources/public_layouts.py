"""Readers of the public datasets, each as its makers distribute it."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from .folders import file_source, stamp
from .listing import Parts, list_folder
from .source import Source
from .torch_datasets import read_datasets


def read_torchvision(
    name: str, root: Path, make: Callable[[Path, str], Any], paths: Sequence[str]
) -> Source:
    """Read both parts of a dataset that torchvision holds in memory."""
    source = read_datasets(name, make(root, "train"), make(root, "test"))
    places = [root / path for path in paths]
    files = [
        str(f) for p in places for f in (sorted(p.iterdir()) if p.is_dir() else [p])
    ]
    train, test = (
        replace(split, stamp=stamp((file, part) for file in files))
        for part, split in (("train", source.train), ("test", source.test))
        if split
    )
    return replace(source, train=train, test=test, file=str(places[0]))


def read_food101(name: str, root: Path) -> Source:
    """Read the two lists in ``meta``, which map each class to its images."""
    folder = root / "food-101"
    lists = [folder / "meta" / f"{part}.json" for part in ("train", "test")]
    train, test = (
        [
            (("images", *f"{image}.jpg".split("/")), label)
            for label, images in json.loads(listing.read_bytes()).items()
            for image in images
        ]
        for listing in lists
    )
    return file_source(name, folder, train, test)


def read_tiny_imagenet(name: str, root: Path) -> Source:
    """Test on ``val``, as it comes or sorted by class: ``test`` has no labels."""
    folder = root / "tiny-imagenet-200"
    listings = [list_folder(folder / part) for part in ("train", "val")]
    train = [(("train", *f), f[0]) for f in listings[0].images if len(f) > 1]
    classes = {label for _, label in train}
    files = listings[1].images
    test: list[tuple[Parts, str]] = [
        (("val", *f), part) for f in files for part in f[:-1] if part in classes
    ]
    if len(test) < len(files):
        if test:
            raise ValueError("only some of val/ is sorted into class folders")
        rows = _rows(folder / "val" / "val_annotations.txt", "IMAGE CLASS ...")
        test = [(("val", "images", image), label) for image, label, *_ in rows]
    test.sort(key=lambda pair: pair[0][-1])  # The same order in either layout.
    notes = [note for listing in listings for note in listing.notes()]
    return file_source(name, folder, train, test, notes=notes)


def read_domainnet(name: str, root: Path) -> Source:
    """Read a domain's two lists, whose lines are ``DOMAIN/CLASS/IMAGE LABEL``."""
    folder, domain = root / "domainnet", name.removeprefix("domainnet_")
    splits = []
    for part in ("train", "test"):
        listing = folder / f"{domain}_{part}.txt"
        rows = _rows(listing, "DOMAIN/CLASS/IMAGE LABEL")
        files = [PurePosixPath(" ".join(row[:-1])).parts for row in rows]
        if stray := [f for f in files if len(f) != 3 or f[0] != domain]:
            reason = f"lists {'/'.join(stray[0])}, not {domain}/CLASS/IMAGE"
            raise ValueError(f"{listing.name} {reason}")
        splits.append([(f, f[1]) for f in files])
    return file_source(name, folder, splits[0], splits[1])


def _rows(path: Path, form: str) -> list[list[str]]:
    try:
        rows = [line.split() for line in path.read_text("utf-8-sig").splitlines()]
    except UnicodeError as error:
        raise ValueError(f"{path.name} is not saved as UTF-8") from error
    for number, row in enumerate(rows, 1):
        if len(row) == 1:
            raise ValueError(f"line {number} of {path.name} is not {form}")
    return [row for row in rows if row]
