"""Choosing the columns of a table that hold the inputs and the labels."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..._errors import refusal, suggest
from .headers import USUAL_NAMES
from .source import listed
from .tables import Table


def input_column(table: Table, role: str, given: str | None) -> str:
    """Choose the column of a table that needs no labels.

    :param role: ``"text"`` or ``"path"``, by which a usual name is recognised.
    """
    if table.path.suffix.lower() == ".txt":
        return table.columns[0]
    if name := find_column(table, role, given, option="column"):
        return name
    others = other_columns(table, [find_column(table, "label", None)])
    # A lone column of an unusual name may be no header, but the first row.
    if others == ["input"] or len(others) == 1 < len(table.columns):
        return others[0]
    reason = f"has no evident {role} column among {listed(table.columns)}"
    remedy = "pass column=, and check that the first row names the columns"
    raise refusal(str(table.path), reason, remedy)


def learned_column(
    table: Table, role: str, learned: Sequence[str], option: str
) -> str | None:
    """Find the column that the tasks learned from, if the table has it.

    :param learned: That column of each task that may be meant.
    :param option: How the user can name another.
    """
    present = {name.casefold() for name in table.columns}
    found = list({n.casefold(): n for n in learned if n.casefold() in present}.values())
    if len(found) > 1:
        reason = f"the model's tasks learned from different columns, {listed(found)}"
        raise refusal(str(table.path), reason, f"pass task= or {option}=")
    if found:
        return found[0]
    others = other_columns(table, [find_column(table, "label", None)])
    unusual = learned and all(n.casefold() not in USUAL_NAMES[role] for n in learned)
    if role == "text" and unusual and len(others) > 1:
        reason = f"lacks the column {learned[0]!r}, which the task learned from"
        raise refusal(str(table.path), reason, f"pass {option}=, or add that column")
    return None


def find_column(
    table: Table,
    role: str,
    given: str | None,
    taken: str | None = None,
    option: str | None = None,
) -> str | None:
    """Find the column that was asked for, or the only one with a usual name.

    :param taken: A column that has another role.
    :param option: What the user calls ``given``, if not ``ROLE_column``.
    """
    columns = table.columns
    if given is not None:
        alike = [c for c in columns if c.casefold() == given.strip().casefold()]
        if not alike:
            remedy = f"for {option or f'{role}_column'}, {suggest(given, columns)}"
            raise refusal(str(table.path), f"has no column {given!r}", remedy)
        return given if given in alike else alike[0]
    free = [name for name in columns if name.casefold() != (taken or "").casefold()]
    usual = [name for name in free if name.casefold() == role][:1]
    usual = usual or [name for name in free if name.casefold() in USUAL_NAMES[role]]
    return usual[0] if len(usual) == 1 else None


def other_columns(table: Table, taken: Iterable[str | None]) -> list[str]:
    """List the columns that have no role yet, and do not number the rows."""
    taken, numbering = list(taken), USUAL_NAMES["row number"]
    return [
        c for c in table.columns if c not in taken and c.casefold() not in numbering
    ]


def place_of(table: Table, name: str) -> int:
    """The position of a column."""
    if table.columns.count(name) > 1:
        raise refusal(str(table.path), f"has two columns named {name!r}", "rename one")
    return table.columns.index(name)
