"""The ``list`` command."""

from avalanche_isolation._text_table import text_table
from avalanche_isolation.cli.output import say


def list_names() -> None:
    """Name the methods, models and streams."""
    from avalanche_isolation.benchmarks.catalog import STREAMS
    from avalanche_isolation.experiments.protocol.catalog import METHOD_GROUPS, MODELS

    tables = {
        title: [[name, entry.description] for name, entry in entries.items()]
        for title, entries in (METHOD_GROUPS | {"Models": MODELS}).items()
    }
    tables["Streams"] = [[n, s.scenario, s.description] for n, s in STREAMS.items()]
    for title, rows in tables.items():
        say("\n  ".join([title, *text_table(rows)]))
