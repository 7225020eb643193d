"""Where ``run --save-models`` keeps each cell's model. A folder there is complete."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from avalanche_isolation._files import staging_folder


def model_path(out: Path, key: str) -> Path:
    """The folder of a cell's model."""
    return out / "models" / key


def keep_model(out: Path, key: str, fill: Callable[[Path], object]) -> None:
    """Have ``fill`` write into an empty folder, and then give that its name."""
    if not (path := model_path(out, key)).exists():
        with staging_folder(path.parent) as staging:
            (staging / key).mkdir()
            fill(staging / key)
            os.replace(staging / key, path)


def pack(folder: Path) -> dict[str, bytes]:
    """A folder's files, to be sent to another machine."""
    files = filter(Path.is_file, folder.rglob("*"))
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def unpack(files: Mapping[str, bytes], folder: Path) -> None:
    """Undo :func:`pack`."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
