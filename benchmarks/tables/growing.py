"""The tables of ``python -m benchmarks.growing``: ``<!-- growing: GROUP -->``."""

import json

from benchmarks.tables.studies import RESULTS, markdown


def table(group: str) -> str:
    """The rows that the group stored."""
    path = RESULTS.with_name("growing") / f"{group}.json"
    header, *rows = json.loads(path.read_text("utf-8"))
    return markdown(header, rows)
