"""The usual names of columns, and finding the row that holds them below a title."""

from __future__ import annotations

from collections.abc import Collection, Sequence

#: By what a column holds. A name that equals its role wins over the others.
USUAL_NAMES = {
    "text": (
        *("text", "sentence", "content", "body", "message", "review", "comment"),
        *("utterance", "question", "query", "tweet", "document", "description"),
    ),
    "label": (
        *("label", "labels", "class", "category", "target", "intent", "sentiment"),
        *("topic", "tag"),
    ),
    "path": (
        *("path", "file", "filename", "file_name", "filepath", "file_path", "image"),
        *("image_id", "image_name", "image_path", "img", "photo", "input"),
    ),
    "row number": ("", "id", "idx", "index", "unnamed: 0", "__index_level_0__"),
}
_ROLES = {name: role for role, names in USUAL_NAMES.items() for name in names}
_MOST_TITLE_ROWS = 20


def find_header(rows: Sequence[Sequence[str]], named: Collection[str]) -> int | None:
    """Find the header among a table's first rows. ``None`` if they are all blank.

    It is the row that names the most kinds of column, or else the first with two
    cells. A sample may hold such a name too, as with the label ``question``. So a row
    competes only if it is wider than all above it, holds nothing but usual names, or
    holds one that the user gave.

    :param named: The columns that the user asked for.
    """
    filled = {
        position: cells
        for position, row in enumerate(rows)
        if (cells := [cell.strip().casefold() for cell in row if cell.strip()])
        and not cells[0].startswith("# ")
    }
    asked = {name.strip().casefold() for name in named}
    ranks, widest = {}, 0
    for position, cells in list(filled.items())[: _MOST_TITLE_ROWS + 1]:
        if len(cells) > widest or {*cells} <= _ROLES.keys() or asked & {*cells}:
            kinds = count_usual(cells) + len(asked & {*cells})
            ranks[position] = kinds, not kinds and len(cells) > 1
        widest = max(widest, len(cells))
    return max(ranks, key=ranks.__getitem__, default=None)


def count_usual(cells: Sequence[str]) -> int:
    """Count the kinds of column that have a usual name among ``cells``."""
    return len({_ROLES.get(cell.casefold()) for cell in cells if cell} - {None})
