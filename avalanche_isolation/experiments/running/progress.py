"""Progress bars over cells that other processes run, fed by their scratch folders."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from rich import progress
from rich.console import Console
from rich.live import Live

from avalanche_isolation._files import errors_naming
from avalanche_isolation._text_table import one_line
from avalanche_isolation.experiments.results import scratch_path


def note_progress(scratch: Path, epochs: int, total: int) -> None:
    """Record how many of its epochs a cell has trained."""
    with errors_naming(path := scratch / "epochs"):
        path.write_text(f"{epochs} {total}\n", encoding="utf-8")


@contextmanager
def show_progress(
    out: Path, labels: dict[str, str], console: Console
) -> Iterator[Callable[[str, str], None]]:
    """Show a bar for the study, and one in epochs for each cell that has started.

    :param labels: The label of each cell to run, by key.
    :return: What replaces a cell's bar with a line, given its key and its outcome.
    """
    waiting, shown = set(labels), dict[str, progress.TaskID]()
    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    study = bars.add_task("runs", total=len(labels))

    def draw() -> progress.Progress:
        for key in shown.keys() - waiting:
            bars.remove_task(shown.pop(key))
        for path in out.glob(str(scratch_path(Path(), "*") / "epochs")):
            if (key := path.parent.name) in waiting:
                with suppress(OSError, ValueError):  # It is being written or removed.
                    epochs, total = map(int, path.read_text("utf-8").split())
                    if key not in shown:
                        shown[key] = bars.add_task(one_line(labels[key]), total=total)
                    bars.update(shown[key], completed=epochs)
        return bars

    def finish(key: str, outcome: str) -> None:
        waiting.remove(key)
        bars.advance(study)
        count = f"[{len(labels) - len(waiting)}/{len(labels)}]"
        line = f"{count} {one_line(labels[key])}: {outcome}"
        console.print(line, markup=False, soft_wrap=True)

    live = Live(console=console, transient=True, get_renderable=draw)
    with live if console.is_terminal else nullcontext():
        yield finish
