"""Paths as users write them, and writing so that a crash leaves a whole file."""

from __future__ import annotations

import hashlib
import os
import re
import stat
import tempfile
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from safetensors import SafetensorError

T = TypeVar("T")
_OPEN_FILES_ARE_LOCKED = os.name == "nt"
# In seconds. Our readers and virus scanners hold a file for less than the first. Giving
# up on a write loses the training behind it, so a user gets time to close a program.
_SHORT_WAIT, _LONG_WAIT, _PAUSE = 2, 600, 0.05


def user_path(path: str | os.PathLike[str]) -> Path:
    """Return ``path`` with a leading ``~`` expanded."""
    return Path(os.path.expanduser(path))


def cache_folder() -> Path:
    """Where decoded images and features are kept between runs."""
    root = os.environ.get("AVALANCHE_ISOLATION_CACHE") or "~/.cache/avalanche_isolation"
    return user_path(root).absolute()


def file_hash(path: Path, algorithm: str = "sha256") -> str:
    """Hash a file without holding it in memory."""
    contents = hashlib.new(algorithm)
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            contents.update(block)
    return contents.hexdigest()


def retry_if_in_use(action: Callable[[], T], seconds: float = _SHORT_WAIT) -> T:
    """Repeat ``action`` while Windows refuses it, as it does for an open file."""
    for _ in range(round(seconds / _PAUSE) if _OPEN_FILES_ARE_LOCKED else 0):
        try:
            return action()
        except PermissionError:
            time.sleep(_PAUSE)
    return action()


def replace_file(source: Path, target: Path) -> None:
    """Rename a file or a folder, once no other program has ``target`` open."""
    try:
        retry_if_in_use(lambda: os.replace(source, target))
    except PermissionError:
        writable = target.is_file() and os.access(target, os.W_OK)
        if not (_OPEN_FILES_ARE_LOCKED and writable):
            raise
        warnings.warn(f"Waiting for another program to close {target}.", stacklevel=2)
        retry_if_in_use(lambda: os.replace(source, target), _LONG_WAIT)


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
            replace_file(temporary, target)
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
