"""Showing how far the learning of a task is."""

from __future__ import annotations

from typing import Any

from avalanche.core import SupervisedPlugin
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from avalanche_isolation._text_table import one_line


class ProgressDisplay(SupervisedPlugin):
    """A bar on a terminal's standard error, and otherwise a line for each stage.

    :param style: ``"auto"``; ``"lines"``, if processes share a terminal; or ``None``.
    """

    def __init__(self, task: str, style: str | None):
        super().__init__()
        self._task, self._style, self._epoch = one_line(task), style, -1
        self._console = Console(stderr=True, highlight=False, emoji=False)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            disable=not (style == "auto" and self._console.is_terminal),
        )
        self._bar = self._bars.add_task("", total=None)

    def begin(self, stage: str, steps: int | None = None) -> None:
        """Start a stage, of a known length or not."""
        text = f"{self._task}: {stage}"
        if not self._bars.disable:
            self._bars.remove_task(self._bar)
            self._bar = self._bars.add_task(text, total=steps)
            self._bars.start()
        elif self._style:
            self._console.print(text, markup=False, soft_wrap=True)

    def advance(self) -> None:
        """Count a step of the stage."""
        self._bars.advance(self._bar)

    def close(self) -> None:
        """Take the bar away."""
        if not self._bars.disable:
            self._bars.stop()

    def before_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        if self._epoch != (epoch := strategy.clock.train_exp_epochs):
            self._epoch, steps = epoch, len(strategy.dataloader)
            self.begin(f"epoch {epoch + 1} of {strategy.train_epochs}", steps)
        self.advance()

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self.begin("finishing")
