"""The ``list`` command."""

from avalanche_isolation.cli.output import say


def list_names() -> None:
    """Name the streams, models and methods."""
    from avalanche_isolation.benchmarks.catalog import STREAMS
    from avalanche_isolation.experiments.protocol.catalog import METHODS, MODELS

    streams = {name: f"{s.scenario:8}{s.description}" for name, s in STREAMS.items()}
    models = {name: entry.description for name, entry in MODELS.items()}
    methods = {name: entry.description for name, entry in METHODS.items()}
    for title, rows in ("Streams", streams), ("Models", models), ("Methods", methods):
        say("\n  ".join([title, *(f"{n:21}{text}" for n, text in rows.items())]))
