"""Printing to the console."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

from avalanche_isolation._errors import IsolationError, Problem
from avalanche_isolation._files import readable
from avalanche_isolation._text_table import one_line

_ARGUMENT = re.compile(
    r"\b(backbone|column|(?:text|label)_column|jobs|skip_unreadable|task)=(True)?"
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
def in_flags() -> Iterator[None]:
    """Show warnings as plain lines, and word remedies in flags."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: say(
            one_line(f"Warning: {message}"), stderr=True
        )
        try:
            yield
        except IsolationError as error:
            raise IsolationError(
                Problem(one_line(p.place), one_line(p.reason), as_flags(p.remedy))
                for p in error.problems
            ) from error
