"""Paths as users write them, and writing so that a crash leaves a whole file."""

from __future__ import annotations

import os
import re
import stat
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError


def user_path(path: str | os.PathLike[str]) -> Path:
    """Return ``path`` with a leading ``~`` expanded."""
    return Path(os.path.expanduser(path))


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a hidden file to write, which replaces ``path`` on success.

    A symbolic link is written through, and an existing file keeps its mode.

    :raises OSError: With ``path`` as its file name, if the writing fails.
    """
    target = Path(os.path.realpath(user_path(path)))
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with errors_naming(user_path(path), temporary):
            temporary.touch()
            mode = stat.S_IMODE(
                (target if target.exists() else temporary).stat().st_mode
            )
            temporary.chmod(mode | stat.S_IRUSR | stat.S_IWUSR)
            yield temporary
            with open(temporary, "rb+") as written:
                os.fsync(written.fileno())
            temporary.chmod(mode)  # Some writers leave a file that only we can read.
            os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """Yield a hidden folder in ``parent``, from which finished files can be moved."""
    parent.mkdir(parents=True, exist_ok=True)
    with (
        errors_naming(parent),
        tempfile.TemporaryDirectory(".tmp", ".staging.", parent) as folder,
    ):
        yield Path(folder)


def readable(text: str, encoding: str = "utf-8") -> str:
    """Escape what ``encoding`` cannot hold, such as undecodable bytes of a path."""
    return text.encode(encoding, "backslashreplace").decode(encoding)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Write a UTF-8 file atomically."""
    with atomic_path(path) as temporary:
        temporary.write_text(readable(text), encoding="utf-8", newline="\n")


@contextmanager
def errors_naming(path: Path, temporary: Path | None = None) -> Iterator[None]:
    """Name ``path`` in a system error that names no file, or only ``temporary``."""
    try:
        yield
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(temporary)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
    except SafetensorError as error:
        code = re.search(r"(?:os error|Os \{ code:) (\d+)", str(error))
        if code is None:
            raise
        raise OSError(int(code[1]), str(error), str(path)) from error
