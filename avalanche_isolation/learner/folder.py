"""Reading and changing a model folder, so that it is always in one state or another.

A writer holds the lock, notes in a journal the paths that may become litter, adds new
files, replaces ``model.json``, and removes what that no longer lists. If it is killed,
the next writer clears up by the journal. Readers take no lock, so a read-only folder
works: they start again if ``model.json`` changed under them.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from avalanche_isolation._errors import IsolationError, refusal
from avalanche_isolation._files import user_path, write_text
from avalanche_isolation.learner.manifest import COPY, Manifest

T = TypeVar("T")
#: Writes a file, or the base's folder, at the path that it is given.
Writer = Callable[[Path], object]

_MANIFEST, _JOURNAL, _LOCK = "model.json", ".pending", ".lock"
_OURS = re.compile(rf"{COPY}|(tasks/)?[a-z0-9~][a-z0-9~_.-]*\.safetensors")
_TEMPORARY = ".*.????????.tmp"


class ModelFolder:
    """The files of one model."""

    def __init__(self, path: str | os.PathLike[str]):
        self.path = user_path(path)
        self._lock = FileLock(self.path / _LOCK)
        self._parsed: tuple[bytes, Manifest] | None = None

    def find(self) -> Manifest | None:
        """The manifest, or ``None`` where a model can be started."""
        try:
            names = os.listdir(self.path)
        except FileNotFoundError:
            return None
        except NotADirectoryError:
            remedy = "give the model's folder first, and then the data"
            raise refusal(str(self.path), "it is not a folder", remedy) from None
        if _MANIFEST in names:
            data, parsed = (self.path / _MANIFEST).read_bytes(), self._parsed
            if parsed is None or parsed[0] != data:
                parsed = data, Manifest.parse(data, str(self.path / _MANIFEST))
            self._parsed = parsed
            return parsed[1]
        if _JOURNAL not in names and any(name[0] != "." for name in names):
            reason = f"it holds other files, and no {_MANIFEST}"
            remedy = "give the model's folder first; for a new model, a new folder"
            raise refusal(str(self.path), reason, remedy)
        return None

    def manifest(self) -> Manifest:
        """The manifest of a model that exists."""
        if (manifest := self.find()) is None:
            remedy = "check the path, or make it with learn"
            raise refusal(str(self.path), "there is no such model", remedy)
        return manifest

    def read(self, reader: Callable[[Manifest], T]) -> T:
        """Call ``reader``, and again if it fails because the model has changed."""
        while True:
            manifest = self.manifest()
            try:
                return reader(manifest)
            except (IsolationError, OSError):
                if self.manifest() == manifest:
                    raise

    def size(self, *paths: str) -> int:
        """The bytes of some of its files or folders."""
        found = (self.path / path for path in paths)
        every = (f for p in found for f in (p.iterdir() if p.is_dir() else [p]))
        return sum(file.stat().st_size for file in every)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers waiting. It may be nested, and ends with the process."""
        self.path.mkdir(parents=True, exist_ok=True)
        with self._lock:
            yield

    def commit(self, manifest: Manifest, new: Mapping[str, Writer]) -> None:
        """Make ``manifest`` the folder's state. Hold the lock since reading the old.

        :param new: Writes each of its paths that the present state lacks.
        """
        assert self._lock.is_locked
        self._clear_up()
        before = present.paths() if (present := self.find()) else set()
        after = manifest.paths()
        try:
            write_text(self.path / _JOURNAL, "\n".join(sorted(before ^ after)))
            for path in sorted(after - before):
                new[path](self.path / path)
            write_text(self.path / _MANIFEST, manifest.text())
        finally:
            self._clear_up()

    def _clear_up(self) -> None:
        journal, tasks = self.path / _JOURNAL, self.path / "tasks"
        for temporary in (*self.path.glob(_TEMPORARY), *tasks.glob(_TEMPORARY)):
            temporary.unlink()
        if not journal.exists():
            return
        kept = present.paths() if (present := self.find()) else set()
        for path in set(journal.read_text("utf-8", "replace").split()) - kept:
            if path == COPY:
                shutil.rmtree(self.path / path, ignore_errors=True)
            elif _OURS.fullmatch(path):
                (self.path / path).unlink(missing_ok=True)
        with suppress(OSError):  # Only if it is empty.
            tasks.rmdir()
        journal.unlink()
