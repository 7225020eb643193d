"""Printing to the console."""

from rich.console import Console


def console(stderr: bool = False) -> Console:
    made = Console(stderr=stderr, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = 200  # A log has no edge to fold a table at.
    return made


def say(text: str, stderr: bool = False) -> None:
    console(stderr).print(text, markup=False, soft_wrap=True)
