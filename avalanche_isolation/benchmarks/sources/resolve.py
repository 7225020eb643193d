"""Finding the reader for whatever the user gave as a source."""

from __future__ import annotations

import difflib
import os
from pathlib import Path
from typing import Any

from ..._errors import refusal
from .arrays import read_npz
from .digits import DIGITS, read_digits
from .folders import read_folder
from .public_datasets import KNOWN, read_known
from .source import Source
from .torch_datasets import is_dataset, read_datasets


def open_source(position: int, source: Any, root: Path, download: bool) -> Source:
    """Check a source and list what it holds, without decoding any image."""
    if isinstance(source, str):
        if os.path.isfile(root / f"{source}.npz"):
            return read_npz(Path(source).name, root / f"{source}.npz")
        if source in DIGITS:
            return read_digits(source)
        if source in KNOWN:
            return read_known(source, root, download)
    if isinstance(source, str | os.PathLike) and source:
        path = Path(os.path.expanduser(source))
        if os.path.isdir(path):
            return read_folder(path.resolve().name, path)
        if os.path.isfile(path):
            return read_npz(path.stem, path)
        names = [*KNOWN, *DIGITS]
        close = difflib.get_close_matches(str(source).lower(), names) or names
        reason = f"is not a path, a known name or an .npz file in {root.absolute()}"
        raise refusal(str(source), reason, f"check the path, or try {', '.join(close)}")
    name = f"source {position}"
    if is_dataset(source):
        return read_datasets(name, source)
    pair = isinstance(source, tuple | list) and len(source) == 2
    if pair and all(is_dataset(part) or isinstance(part, list) for part in source):
        return read_datasets(name, *source)
    remedy = "give a known name, a path, a dataset or a (train, test) pair of datasets"
    raise refusal(name, f"this {type(source).__name__} is not a source", remedy)
