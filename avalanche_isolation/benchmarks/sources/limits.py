"""How large a table and its cells may be."""

from pathlib import Path

from ..._errors import IsolationError, refusal

MAX_CELL = 10_000_000  # Characters. The longest novels have a third of that.
MAX_STREAMED = 50 * 10**9  # The bytes of a table that is read row by row.
MAX_HELD = 2 * 10**9  # The bytes of one that is held in memory.
# Real workbooks and Parquet files unpack to about ten times their size.
_MAX_RATIO, _ANY_RATIO_BELOW = 100, 200 * 10**6


def check_size(path: Path, size: int, most: int) -> None:
    """Refuse a table that unpacks to over ``most`` bytes, or far more than its file."""
    if size > _ANY_RATIO_BELOW and size > _MAX_RATIO * path.stat().st_size:
        reason = (
            f"unpacks to more than {_ANY_RATIO_BELOW // 10**6} MB and "
            f"{_MAX_RATIO} times its size, which is the limit"
        )
        raise refusal(str(path), reason, "if you trust it, save it as CSV")
    if size > most:
        reason = f"is past the limit of {most // 10**9} GB for such a table"
        remedy = "split it into several files, or leave out columns"
        raise refusal(str(path), reason, remedy)


def long_cell(path: Path, row: int | None = None) -> IsolationError:
    """Build the refusal of a cell that is too long."""
    place = f"{path}, row {row}" if row else str(path)
    reason = f"has a cell past the limit of {MAX_CELL:,} characters"
    return refusal(place, reason, "shorten it, or close an open quotation mark")
