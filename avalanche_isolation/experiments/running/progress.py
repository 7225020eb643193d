"""Progress bars over cells that other processes run, fed by their scratch folders."""

from __future__ import annotations

import threading
from pathlib import Path

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeElapsedColumn,
)

from avalanche_isolation._files import errors_naming
from avalanche_isolation.experiments.reporting.tables import one_line


def scratch_path(out: Path, key: str) -> Path:
    """Where an unfinished cell keeps its checkpoint and its progress."""
    return out / "partial" / key


def note_progress(scratch: Path, epochs: int, total: int) -> None:
    """Record how many of its epochs a cell has trained."""
    with errors_naming(path := scratch / "epochs"):
        path.write_text(f"{epochs} {total}\n", encoding="utf-8")


class StudyProgress:
    """A bar for the study, and one in epochs for each cell that has started.

    :param waiting: The label of each cell to run, by key.
    """

    def __init__(self, out: Path, waiting: dict[str, str], console: Console):
        self._out, self._total = out, len(waiting)
        self._waiting = {key: one_line(label) for key, label in waiting.items()}
        self._bars: dict[str, TaskID] = {}
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=console,
            auto_refresh=False,
            transient=True,
            disable=not console.is_terminal,
        )
        self._study = self._progress.add_task("runs", total=self._total)
        self._watcher = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> StudyProgress:
        if not self._progress.disable:
            self._progress.start()
            self._watcher.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._progress.disable:
            self._ended.set()
            self._watcher.join()
            self._progress.stop()

    def finish(self, key: str, outcome: str) -> None:
        """Replace a cell's bar with a line."""
        with self._lock:
            label = self._waiting.pop(key)
            if key in self._bars:
                self._progress.remove_task(self._bars.pop(key))
        self._progress.advance(self._study)
        line = f"[{self._total - len(self._waiting)}/{self._total}] {label}: {outcome}"
        self._progress.console.print(line, markup=False, soft_wrap=True)

    def _watch(self) -> None:
        while not self._ended.wait(0.3):
            with self._lock:
                for path in (self._out / "partial").glob("*/epochs"):
                    if path.parent.name in self._waiting:
                        self._show(path.parent.name, path)
            self._progress.refresh()

    def _show(self, key: str, path: Path) -> None:
        try:
            epochs, total = map(int, path.read_text("utf-8").split())
        except (OSError, ValueError):  # It is being written or removed.
            return
        if key not in self._bars:
            self._bars[key] = self._progress.add_task(self._waiting[key], total=total)
        self._progress.update(self._bars[key], completed=epochs)
