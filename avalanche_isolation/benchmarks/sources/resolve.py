"""Finding the reader for whatever the user gave as a source of images."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..._errors import refusal
from ..._names import suggest
from .arrays import read_npz
from .digits import DIGITS, read_digits
from .folders import read_folder
from .mask_folders import read_mask_folder
from .public_datasets import KNOWN, read_known
from .source import TABLE_SUFFIXES, TRAIN_NAMES, Source, tables_in
from .torch_datasets import is_dataset, read_datasets


def open_source(
    position: int, source: Any, objective: str, root: Path, download: bool
) -> Source:
    """Check a source and list what it holds, without decoding any image.

    :param root: The folder of the known sources.
    """
    if isinstance(source, str):
        public = source in KNOWN or source in DIGITS
        if os.path.isfile(path := root / f"{source}.npz"):
            return replace(read_npz(path.stem, path, objective), public=public)
        if source in DIGITS:
            return replace(read_digits(source, objective), public=True)
        if source in KNOWN:
            _need_classification(source, objective)
            return replace(read_known(source, root, download), public=True)
    if isinstance(source, str | os.PathLike) and source:
        path = Path(os.path.expanduser(locate(source, root)))
        if holds_text(path):
            remedy = (
                "name a model for text, as backbone= or with --model, or pass "
                "tokenizer="
            )
            raise refusal(str(path), "holds text, not images", remedy)
        if os.path.isdir(path):
            if objective == "segmentation":
                return read_mask_folder(path.resolve().name, path)
            _need_classification(str(path), objective)
            return read_folder(path.resolve().name, path)
        if os.path.isfile(path):
            return read_npz(path.stem, path, objective)
        reason = f"is not a path, a known name or an .npz file in {root.absolute()}"
        remedy = f"check the path, or {suggest(source, [*KNOWN, *DIGITS])}"
        raise refusal(str(source), reason, remedy)
    name = f"source {position}"
    if is_dataset(source):
        return read_datasets(name, source, None, objective)
    pair = isinstance(source, tuple | list) and len(source) == 2
    if pair and all(is_dataset(part) or isinstance(part, list) for part in source):
        return read_datasets(name, source[0], source[1], objective)
    remedy = "give a known name, a path, a dataset or a (train, test) pair of datasets"
    raise refusal(name, f"this {type(source).__name__} is not a source", remedy)


def locate(source: Any, root: Path) -> Any:
    """Look below ``root`` for a relative path that leads nowhere from here."""
    if not isinstance(source, str | os.PathLike) or not source:
        return source
    elsewhere = not os.path.exists(os.path.expanduser(source))
    return root / source if elsewhere and os.path.exists(root / source) else source


def holds_text(path: Path) -> bool:
    """Whether a path is a table, or a folder of ``train`` and ``test`` tables."""
    if os.path.isdir(path):
        named = any(table.stem.casefold() in TRAIN_NAMES for table in tables_in(path))
        return named and not any(entry.is_dir() for entry in path.glob("[!.]*"))
    return os.path.isfile(path) and path.suffix.lower() in TABLE_SUFFIXES


def _need_classification(place: str, objective: str) -> None:
    if objective != "classification":
        reason = f"gives each image one class, unfit for {objective}"
        remedy = "pass objective='classification', or give an .npz file or a dataset"
        raise refusal(place, reason, remedy)
