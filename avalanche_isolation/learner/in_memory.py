"""Sources that are Python objects: data frames, Hugging Face datasets and pairs.

Each is written as a table into a temporary folder. So it is read and checked as a file
is, and the processes of one ``learn`` can share it.
"""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from avalanche_isolation._errors import IsolationError, Problem, refusal
from avalanche_isolation._files import user_path
from avalanche_isolation.benchmarks.sources.images import Format, upright
from avalanche_isolation.benchmarks.sources.listing import IMAGE_SUFFIXES

_COLOUR = Format((1, 1), 3)  # ``upright`` keeps an image's own size.
_LOSSLESS_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_KINDS = (
    "give the path of an image folder, an .npz file or a table; or a data frame, a "
    "Hugging Face dataset or a list of (input, label) pairs"
)


@dataclass
class Sources:
    """The sources of one call.

    :param paths: The absolute path or known name of each.
    :param originals: The image in memory that each temporary file stands for.
    """

    folder: Path
    paths: list[str] = field(default_factory=list)
    originals: dict[Path, Any] = field(default_factory=dict)

    def in_memory(self) -> bool:
        """Whether any was no file. It then has no name of its own."""
        return any(Path(path).is_relative_to(self.folder) for path in self.paths)

    def original(self, value: Any) -> Any:
        """An input as the user gave it."""
        return self.originals.get(value, value) if isinstance(value, Path) else value

    def add(self, source: Any) -> None:
        """Take a path as it is, and write anything else as a table."""
        if isinstance(source, str | os.PathLike) and os.fspath(source):
            path = user_path(source)
            self.paths.append(
                os.path.abspath(path) if path.exists() else os.fspath(source)
            )
            return
        (home := self.folder / f"source {len(self.paths) + 1}").mkdir()
        split = isinstance(source, Mapping) and "train" in source
        for name, part in (source if split else {"train": source}).items():
            rows = (json.dumps(self._plain(row), default=str) for row in _rows(part))
            (home / f"{name}.jsonl").write_text("".join(f"{row}\n" for row in rows))
        self.paths.append(str(home))

    def _plain(self, row: Mapping[Any, Any]) -> dict[str, Any]:
        return {str(column): self._cell(value) for column, value in row.items()}

    def _cell(self, value: Any) -> Any:
        if isinstance(value, str | os.PathLike):
            # A path is relative to the working folder, and not to the table.
            listed = _is_image_name(os.fspath(value)) and os.path.isfile(
                user_path(value)
            )
            return os.path.abspath(user_path(value)) if listed else os.fspath(value)
        if not (
            isinstance(value, Image.Image | bytes) or getattr(value, "ndim", 0) > 1
        ):
            return value.tolist() if hasattr(value, "tolist") else value
        path = self.folder / f"image {len(self.originals) + 1}.png"
        self.originals[path] = value
        if isinstance(value, bytes):
            path.write_bytes(value)
        else:
            _picture(value).save(path, compress_level=1)
        return str(path)


def _is_image_name(text: str) -> bool:
    return text.casefold().endswith(IMAGE_SUFFIXES)


def _picture(value: Any) -> Image.Image:
    if isinstance(value, Image.Image) and value.mode in _LOSSLESS_MODES:
        return ImageOps.exif_transpose(value)
    if isinstance(value, np.ndarray) and value.dtype == np.uint16 and value.ndim == 2:
        return Image.fromarray(value)
    try:
        return upright(value, _COLOUR)
    except ValueError as error:
        remedy = "give images as HxW, HxWxC or CxHxW, in bytes or floats from 0 to 1"
        raise refusal("source", f"an image is unusable: {error}", remedy) from error


def _rows(source: Any) -> Iterator[Mapping[Any, Any]]:
    if hasattr(source, "features") and hasattr(source, "column_names"):
        named = {
            k: f.names for k, f in source.features.items() if hasattr(f, "int2str")
        }
        for row in source:  # A negative id marks a sample without a label.
            ids = {key: -1 if row[key] is None else int(row[key]) for key in named}
            yield row | {k: named[k][i] if i >= 0 else None for k, i in ids.items()}
    elif hasattr(source, "to_dicts"):  # Polars.
        yield from source.to_dicts()
    elif hasattr(source, "columns") and hasattr(source, "notna"):
        yield from source.astype(object).where(source.notna(), None).to_dict("records")
    elif _is_pairs(source):
        first = source[0][0]
        text = isinstance(first, str) and not _is_image_name(first)
        yield from ({"text" if text else "image": x, "label": y} for x, y in source)
    else:
        raise refusal("source", f"{source!r:.60} is no source", _KINDS)


def _is_pairs(source: Any) -> bool:
    rows = source if isinstance(source, list | tuple) else ()
    return bool(rows) and all(isinstance(r, list | tuple) and len(r) == 2 for r in rows)


@contextmanager
def opened(given: Sequence[Any]) -> Iterator[Sources]:
    """The sources of a call, which may come as one list, as files while it lasts."""
    if len(given) == 1 and isinstance(given[0], list | tuple):
        given = given if _is_pairs(given[0]) else given[0]
    if not given:
        raise refusal("source", "there is none", "give an image folder or a table")
    with tempfile.TemporaryDirectory() as name:
        sources = Sources(Path(name).resolve())
        try:
            for source in given:
                sources.add(source)
            yield sources
        except IsolationError as error:
            prefix = f"{sources.folder}{os.sep}"
            error.problems = tuple(
                Problem(
                    p.place.replace(prefix, ""), p.reason.replace(prefix, ""), p.remedy
                )
                for p in error.problems
            )
            raise
