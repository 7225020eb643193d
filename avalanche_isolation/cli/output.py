"""Printing to the console."""

from rich.console import Console

from avalanche_isolation._files import readable


def console(stderr: bool = False) -> Console:
    made = Console(stderr=stderr, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = 200  # A log has no edge to fold a table at.
    return made


def say(text: str, stderr: bool = False) -> None:
    """Print text, with an escape for each character that the console lacks."""
    where = console(stderr)
    where.print(readable(text, where.encoding), markup=False, soft_wrap=True)
