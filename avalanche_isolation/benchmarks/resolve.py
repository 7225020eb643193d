"""Finding the reader for whatever the user gave as a source."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from .._errors import refusal
from .arrays import read_npz
from .datasets import is_dataset, read_datasets
from .digits import DIGITS, read_digits
from .options import Options
from .source import Source


def open_source(position: int, source: Any, options: Options) -> Source:
    """Check a source and list what it holds, without decoding any image."""
    if isinstance(source, str):
        root = Path(options.data_root or "data").expanduser()
        if (root / f"{source}.npz").is_file():
            return read_npz(source, root / f"{source}.npz")
        if source in DIGITS:
            return read_digits(source)
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.is_file():
            return read_npz(path.stem, path)
        raise refusal(str(source), "is not in data_root", "check data_root")
    name = f"source {position}"
    datasets = source if isinstance(source, tuple | list) else [source]
    if len(datasets) in (1, 2) and all(map(is_dataset, datasets)):
        return read_datasets(name, *datasets)
    remedy = "give a known name, a path, a dataset or a (train, test) pair of datasets"
    raise refusal(name, f"a {type(source).__name__} of this kind is no source", remedy)
