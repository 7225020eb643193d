"""Reading and changing a model folder, so that no change is ever half made.

A writer holds the lock, notes in a journal the paths that it will add or remove, adds
the new files, replaces ``model.json``, and deletes what that no longer lists. If it is
killed, the next writer clears up by the journal. Readers take no lock, so a read-only
folder works: they start again if ``model.json`` changed under them.
"""

from __future__ import annotations

import os
import re
import shutil
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from avalanche_isolation._errors import IsolationError, refusal
from avalanche_isolation._files import (
    atomic_path,
    retry_if_in_use,
    user_path,
    write_text,
)
from avalanche_isolation.learner.folder.manifest import COPY, Manifest

T = TypeVar("T")
_MANIFEST, _JOURNAL, _LOCK = "model.json", ".pending", ".lock"
_OURS = re.compile(rf"{COPY}|(tasks/)?[a-z0-9~][a-z0-9~_.-]*\.safetensors")
_TEMPORARY = ".*.????????.tmp"


class ModelFolder:
    """The files of one model."""

    def __init__(self, path: str | os.PathLike[str]):
        self.path = user_path(path)
        self._lock_holders: set[tuple[int, int]] = set()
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
            data = retry_if_in_use((self.path / _MANIFEST).read_bytes)
            parsed = self._parsed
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
        every = (f for p in found for f in (p.rglob("*") if p.is_dir() else [p]))
        return sum(file.stat().st_size for file in every if file.is_file())

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers waiting, and clear up after one that was killed.

        It may be nested, and ends with the process. Each use makes a new lock, since
        one cannot be forked or pickled.
        """
        if (caller := _this_thread()) in self._lock_holders:
            yield
            return
        self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / _LOCK):
            self._lock_holders.add(caller)
            try:
                self._clear_up()
                yield
            finally:
                self._lock_holders.remove(caller)

    def commit(
        self,
        manifest: Manifest,
        trees: Iterable[Mapping[str, Any]],
        base_files: Mapping[str, Path] = {},
    ) -> None:
        """Make ``manifest`` the folder's state. Hold the lock since reading the old.

        :param trees: The content of the files that are new, each found by its ``id``.
        :param base_files: What the copy of the base holds, in case that is new.
        """
        from avalanche_isolation.subnets.io import files  # It imports PyTorch.

        assert _this_thread() in self._lock_holders
        before, after = self._listed(), manifest.paths()
        doubtful = (before ^ after.keys()) | self._journal()
        by_id = {tree["id"]: tree for tree in trees}
        try:
            write_text(self.path / _JOURNAL, "\n".join(sorted(doubtful)))
            for name, file in base_files.items() if COPY not in before else ():
                with atomic_path(self.path / COPY / name) as temporary:
                    shutil.copyfile(file, temporary)
            for path in sorted(after.keys() - before - {COPY}):
                files.write(self.path / path, by_id[after[path]])
            write_text(self.path / _MANIFEST, manifest.text())
        finally:
            self._clear_up()

    def _listed(self) -> set[str]:
        return set(present.paths()) if (present := self.find()) else set()

    def _journal(self) -> set[str]:
        if not (journal := self.path / _JOURNAL).exists():
            return set()
        lines = journal.read_text("utf-8", "replace").split()
        return set(filter(_OURS.fullmatch, lines))

    def _clear_up(self) -> None:
        """Delete what the manifest does not list. A file in use waits for next time."""
        tasks = self.path / "tasks"
        leftovers = [self.path / path for path in self._journal() - self._listed()]
        leftovers += [*self.path.glob(_TEMPORARY), *tasks.glob(_TEMPORARY)]
        deleted = [_delete(path) for path in leftovers]
        with suppress(OSError):  # Only if it is empty.
            tasks.rmdir()
        if all(deleted):
            _delete(self.path / _JOURNAL)


def _this_thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()


def _delete(path: Path) -> bool:
    """Delete a file or the base's folder, and return whether it is gone."""
    delete = shutil.rmtree if path.is_dir() and not path.is_symlink() else os.unlink
    try:
        with suppress(FileNotFoundError):
            retry_if_in_use(lambda: delete(path))
    except PermissionError as error:
        later = "The next change to the model will try again."
        warnings.warn(f"{path} is not deleted: {error.strerror}. {later}", stacklevel=2)
        return False
    return True
