"""Printing to the console."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from avalanche_isolation._errors import IsolationError, Problem
from avalanche_isolation._files import readable
from avalanche_isolation._text_table import one_line

if TYPE_CHECKING:
    from avalanche_isolation.learner import Learner

_ARGUMENT = re.compile(
    r"\b(backbone|column|(?:text|label)_column|jobs|replace|skip_unreadable|task)=(True)?"
)


def console(stderr: bool = False) -> Console:
    made = Console(stderr=stderr, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = 200  # A log has no edge to fold a table at.
    return made


def say(text: str, stderr: bool = False) -> None:
    """Print text, with an escape for each character that the console lacks."""
    where = console(stderr)
    where.print(readable(text, where.encoding), markup=False, soft_wrap=True)


def as_flags(text: str) -> str:
    """Spell ``skip_unreadable=True`` and the like as a command takes them."""
    spelled = _ARGUMENT.sub(lambda found: f"--{found[1].replace('_', '-')} ", text)
    return re.sub(r"(--[a-z-]+) (?=[ ,.]|$)", r"\1", spelled)


@contextmanager
def open_learner(
    folder: Path, device: str = "cpu", trust: bool = False
) -> Iterator[Learner]:
    """A learner whose warnings are plain lines, and whose remedies name flags."""
    from avalanche_isolation.learner import Learner

    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: say(
            one_line(f"Warning: {as_flags(str(message))}"), stderr=True
        )
        try:
            yield Learner(folder, device=device, trust_remote_code=trust)
        except IsolationError as error:
            raise IsolationError(
                Problem(one_line(p.place), one_line(p.reason), as_flags(p.remedy))
                for p in error.problems
            ) from error
