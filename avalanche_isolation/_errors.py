"""One error for all the problems found in a model, an option or a file."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real


@dataclass(frozen=True)
class Problem:
    """One fault in the input: where it is, what is wrong and what to do."""

    place: str
    reason: str
    remedy: str


class IsolationError(ValueError):
    """Raised when an option, a model, data or a file cannot be used.

    ``problems`` holds every cause that was found, each with its place and remedy.
    """

    def __init__(self, problems: Iterable[Problem]):
        self.problems = tuple(problems)
        super().__init__(self.problems)  # Unpickling calls __init__ with these.

    @classmethod
    def of(cls, place: str, reason: str, remedy: str) -> IsolationError:
        """Build the error for a single problem."""
        return cls([Problem(place, reason, remedy)])

    def __str__(self) -> str:
        rows = [f"{p.place}: {p.reason}. Fix: {p.remedy}." for p in self.problems]
        if len(rows) == 1:
            return rows[0]
        return "\n  ".join([f"{len(rows)} problems:", *rows])


refusal = IsolationError.of


def raise_any(*groups: Iterable[Problem]) -> None:
    """Raise one :class:`IsolationError` if any group holds a problem."""
    problems = [problem for group in groups for problem in group]
    if problems:
        raise IsolationError(problems)


def problems_of(build: Callable[[], object]) -> tuple[Problem, ...]:
    """The problems for which ``build`` refuses, so that they can join others."""
    try:
        build()
    except IsolationError as error:
        return error.problems
    return ()


def check_number(name: str, value: object, interval: str) -> list[Problem]:
    """Check an option against an interval written like ``"(0, 1]"``."""
    low, high = (float(end) for end in interval[1:-1].split(","))
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        above = number >= low if interval[0] == "[" else number > low
        below = number <= high if interval[-1] == "]" else number < high
        if above and below and math.isfinite(number):
            return []
    return [Problem(name, f"{value!r} is out of range", f"give a number in {interval}")]


def check_count(
    name: str, value: object, least: int = 1, most: float = math.inf
) -> list[Problem]:
    """Check that an option is a whole number from ``least`` to ``most``."""
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if whole and least <= int(value) <= most:  # type: ignore[call-overload]
        return []
    bounds = f"from {least} to {most:,}" if most < math.inf else f"of at least {least}"
    return [
        Problem(name, f"{value!r} is out of range", f"give a whole number {bounds}")
    ]


def check_choice(name: str, value: object, choices: Sequence[object]) -> list[Problem]:
    """Check that an option is one of a few values."""
    remedy = f"choose from {', '.join(map(repr, choices))}"
    return (
        []
        if value in choices
        else [Problem(name, f"{value!r} is not a choice", remedy)]
    )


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


def _letters(name: str) -> str:
    return re.sub(r"[-_\s]", "", name.casefold())
