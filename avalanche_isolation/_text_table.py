"""The one layout of tables for a terminal."""

from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import chain, islice

from rich.cells import cell_len

from avalanche_isolation._names import one_line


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
