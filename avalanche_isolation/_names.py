"""Users' names: the remedy for a wrong one, and keeping one plain text."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Sequence


def suggest(name: object, valid: Iterable[str]) -> str:
    """Word the remedy: the intended name after a slip of spelling, or else all names.

    A slip is another case or separator, swapped letters, or about one wrong letter
    in five. A name that is further off probably stands for something we do not have.
    """
    names = sorted(valid)
    by_letters = {_letters(option): option for option in names}
    typed = _letters(str(name))
    near = difflib.get_close_matches(typed, by_letters, 1, cutoff=0.8)
    near = near or [key for key in by_letters if sorted(key) == sorted(typed)]
    if near:
        return f"write {by_letters[near[0]]!r}"
    return f"use one of {', '.join(names)}" if names else "remove it"


def as_cell(text: str) -> str:
    """Put an apostrophe before what a spreadsheet would run as a formula."""
    if re.fullmatch(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?|[-+]", text, re.ASCII):
        return text  # A number, or a lone sign, is none.
    return f"'{text}" if re.match(r"\s*[=+\-@]|[\t\r]", text) else text


def one_line(text: str) -> str:
    """Replace line breaks and other control characters with a space."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text)


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a plain table."""
    cells = [list(map(one_line, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _letters(name: str) -> str:
    return re.sub(r"[-_\s]", "", name.casefold())
