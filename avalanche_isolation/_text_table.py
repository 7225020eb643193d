"""Users' text as cells that are safe to show, and the one layout of plain tables."""

import re
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import chain, islice

from rich.cells import cell_len


def as_cell(text: str) -> str:
    """Put an apostrophe before what a spreadsheet would run as a formula."""
    if re.fullmatch(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?|[-+]", text, re.ASCII):
        return text  # A number, or a lone sign, is none.
    return f"'{text}" if re.match(r"\s*[=+\-@]|[\t\r]", text) else text


def one_line(text: str) -> str:
    """Replace line breaks and other control characters with a space."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text)


def text_table(
    rows: Iterable[Sequence[str]], right: Container[int] = (), ahead: int | None = None
) -> Iterator[str]:
    """Yield a line for each row, with two spaces between the columns.

    :param right: The columns that are aligned to the right.
    :param ahead: How many rows decide the widths, so that later ones can stream.
    """
    cells = (list(map(one_line, row)) for row in rows)
    first = list(islice(cells, ahead))
    widths = [max(map(cell_len, column)) for column in zip(*first, strict=True)]
    for row in chain(first, cells):
        padded = []
        for column, (cell, width) in enumerate(zip(row, widths, strict=True)):
            gap = " " * (width - cell_len(cell))
            padded.append(gap + cell if column in right else cell + gap)
        yield "  ".join(padded).rstrip()
