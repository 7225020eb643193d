"""The ``list`` command."""

from avalanche_isolation._text_table import text_table
from avalanche_isolation.cli.output import say


def list_names() -> None:
    """Name the streams, models and methods."""
    from avalanche_isolation.benchmarks.catalog import STREAMS
    from avalanche_isolation.experiments.protocol.catalog import METHODS, MODELS

    streams = [[name, s.scenario, s.description] for name, s in STREAMS.items()]
    models = [[name, entry.description] for name, entry in MODELS.items()]
    methods = [[name, entry.description] for name, entry in METHODS.items()]
    for title, rows in ("Streams", streams), ("Models", models), ("Methods", methods):
        say("\n  ".join([title, *text_table(rows)]))
