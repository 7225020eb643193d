"""Our figures beside the published ones.

``published.csv`` lists those under the names of our protocols and stand-in streams.
"""

from __future__ import annotations

import csv
from pathlib import Path

from avalanche_isolation.experiments.reporting.summary import Summary
from benchmarks.tables.studies import markdown, summaries_of

_SCORES = ("acc", "bwt", "fwt")
# The published table of each study whose name does not say it.
_TABLES = {"adaptcl-resnet-long": "adaptcl-shifts", "grapa-cnn-whole": "grapa-cnn"}


def _family(summary: Summary) -> str:
    return summary.group.sweeps.get("method", {}).get("family", summary.group.method)


def _published(summary: Summary) -> list[str]:
    """ACC, BWT and FWT, as far as the source has them."""
    study = _TABLES.get(summary.study, summary.study.removesuffix("-small"))
    method = _family(summary).removesuffix("-released").removesuffix("-paper")
    key = [study, summary.group.stream, method]
    rows = csv.reader(
        Path(__file__).with_name("published.csv").read_text("utf-8").split("\n")
    )
    return [value for row in rows if row[:3] == key for value in row[3:] if value]


def _ours(summary: Summary) -> list[str]:
    found = (summary[score] for score in _SCORES)
    return [f"{value.mean:.1f}" for value in found if value is not None]


def accuracies(*studies: str) -> str:
    """ACC for each method and stream, with the published one in brackets."""
    table: dict[str, dict[str, str]] = {}
    for summary in summaries_of(*studies):
        cell = [_ours(summary)[0], *(f"({acc})" for acc in _published(summary)[:1])]
        table.setdefault(_family(summary), {})[summary.group.stream] = " ".join(cell)
    streams = list(next(iter(table.values())))
    rows = ([method, *(row[s] for s in streams)] for method, row in table.items())
    return markdown(["method", *streams], rows)


def transfer(*studies: str) -> str:
    """ACC, BWT and FWT: published, and ours for each kind of statistics."""
    table: dict[tuple[str, str], dict[str, list[str]]] = {}
    for summary in summaries_of(*studies):
        by_batch = summary.first.cell.settings.batch_statistics
        column = "test-batch statistics" if by_batch else "eval mode"
        key = summary.group.stream, _family(summary)
        row = table.setdefault(key, {"published": _published(summary)})
        row[column] = _ours(summary)
    columns = list(next(iter(table.values())))
    first = len({stream for stream, _ in table}) == 1  # Then no stream is named.
    rows = (
        [*key[first:], *(", ".join(row.get(column, ())) for column in columns)]
        for key, row in table.items()
    )
    return markdown([*["stream", "method"][first:], *columns], rows)
