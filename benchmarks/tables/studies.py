"""A study's table, with the columns that a page names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from avalanche_isolation.experiments import load_runs, paired_differences, summarise
from avalanche_isolation.experiments.reporting.summary import Spread, Summary, spread
from avalanche_isolation.experiments.results import Result, load_studies

RESULTS = Path(__file__).parents[1] / "results" / "manual"


def summaries_of(*studies: str) -> list[Summary]:
    """The committed runs of these protocols, gathered over their seeds."""
    return [s for study in studies for s in summarise(load_runs(RESULTS, study))]


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _text(value: Spread | None, scale: float = 1, form: str = ".1f") -> str:
    return "" if value is None else f"{value.mean * scale:{form}}"


def _accuracy(value: Spread | None) -> str:
    deviation = "" if value is None or value.sd is None else f" ± {value.sd:.2f}"
    return _text(value, form=".2f") + deviation


def _owned_shares(result: Result) -> list[float]:
    """The percentage of the shared weights that each task owns."""
    size = sum(result.layers.values())
    return [100 * sum(task["owned"]) / size for task in result.tasks]


def _each_task(values: Callable[[Result], Sequence[Any]]) -> Callable[[Summary], str]:
    def column(summary: Summary) -> str:
        rows = map(values, summary.results.values())
        return ", ".join(_text(spread(task)) for task in zip(*rows, strict=True))

    return column


def _mean_of(field: str) -> Callable[[Summary], str]:
    def column(summary: Summary) -> str:
        values = (getattr(result, field) for result in summary.results.values())
        return _text(spread(values), form=".3f")

    return column


def _diagonal(result: Result) -> list[float | None]:
    return [row[task] for task, row in enumerate(result.matrix)]


def _last_five(summary: Summary) -> str:
    return _text(spread(fmean(r.matrix[-1][-5:]) for r in summary.results.values()))


def _longest_delay(summary: Summary) -> str:
    """The worst over all seeds, with the number of boundaries that were not found."""
    delays = [d for result in summary.results.values() for d in result.delays]
    found = [delay for delay in delays if delay is not None]
    unseen = len(delays) - len(found)
    text = f"{max(found):,}" if found else ""
    return text + (f" ({unseen} of {len(delays)} not found)" if unseen else "")


COLUMNS: dict[str, tuple[str, Callable[[Summary], str]]] = {
    "acc": ("ACC (%)", lambda s: _accuracy(s["acc"])),
    "rouge": ("ROUGE-L", lambda s: _accuracy(s["acc"])),
    "f1": ("entity F1", lambda s: _accuracy(s["acc"])),
    "exact": ("exact match (%)", lambda s: _accuracy(s["exact_match"])),
    "tasks": ("by task", _each_task(lambda result: result.matrix[-1])),
    "learned": ("each task, when learned", _each_task(_diagonal)),
    "late": ("last five tasks (%)", _last_five),
    "bwt": ("BWT", lambda s: _text(s["bwt"], form=".2f")),
    "routed": ("routed right (%)", lambda s: _text(s["routing_acc"], form=".2f")),
    "shares": ("owned by each task (%)", _each_task(_owned_shares)),
    "bytes": ("stored (kB)", lambda s: _text(s["stored_bytes"], 1e-3, ",.0f")),
    "router": ("router (kB)", lambda s: _text(s["router_bytes"], 1e-3, ",.0f")),
    "told": ("told the task", lambda s: _accuracy(s["told_task_acc"])),
    "task_bytes": ("a task (kB)", lambda s: _text(s["bytes_per_task"], 1e-3, ",.0f")),
    "cpu": ("training (CPU s)", lambda s: _text(s["cpu_seconds"], form=",.1f")),
    "ece": ("calibration error", _mean_of("calibration_error")),
    "auroc": ("unknown AUROC", _mean_of("unknown_auroc")),
    "subnetworks": ("subnetworks", lambda s: _text(s["subnetworks"])),
    "delay": ("longest delay", _longest_delay),
    "steps": ("steps", lambda s: _text(s["steps"], form=",.0f")),
}


def _gaps(study: str, summaries: list[Summary]) -> tuple[str, Callable[[Summary], str]]:
    reference = load_studies(RESULTS, study)[study].reference
    gaps = {}
    for gap in paired_differences(summaries, str(reference)):
        margin = f" ± {gap.interval[1] - gap.mean:.2f}" if gap.interval else ""
        gaps[id(gap.summary)] = f"{gap.mean:+.2f}{margin}"
    return f"against {reference}", lambda summary: gaps.get(id(summary), "")


def _method(summary: Summary) -> str:
    chosen = ", ".join(
        f"{key} {value:g}" for key, value in summary.group.chosen.items()
    )
    return summary.group.method + (f" ({chosen})" if chosen else "")


def table(study: str, *names: str) -> str:
    """A study's Markdown table, with the named :data:`COLUMNS` or ``gap``."""
    summaries = summaries_of(study)
    columns = [("method", _method)]
    if len({summary.group.model for summary in summaries}) > 1:
        columns.insert(0, ("network", lambda summary: summary.group.model))
    if len({summary.group.stream for summary in summaries}) > 1:
        columns.insert(0, ("stream", lambda summary: summary.group.stream))
    columns += [_gaps(study, summaries) if n == "gap" else COLUMNS[n] for n in names]
    rows = ([cell(summary) for _, cell in columns] for summary in summaries)
    return markdown([title for title, _ in columns], rows)


def _pivot(corner: str, cells: Iterable[tuple[str, str, str]]) -> str:
    """A Markdown table from the row, the column and the text of each cell."""
    rows: dict[str, dict[str, str]] = {}
    for row, column, text in cells:
        rows.setdefault(row, {})[column] = text
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    lines = ([name, *(row.get(c, "") for c in columns)] for name, row in rows.items())
    return markdown([corner, *columns], lines)


def across(name: str, *studies: str) -> str:
    """One of the :data:`COLUMNS` for each method and stream."""
    cell, summaries = COLUMNS[name][1], summaries_of(*studies)
    cells = ((s.group.method, s.group.stream, cell(s)) for s in summaries)
    return _pivot("method", cells)


def by_network(name: str, *studies: str) -> str:
    """One of the :data:`COLUMNS` for each network and method."""
    cell, summaries = COLUMNS[name][1], summaries_of(*studies)
    rows = (f"{s.group.stream}, {s.group.model}" for s in summaries)
    cells = (
        (row, s.group.method, cell(s)) for row, s in zip(rows, summaries, strict=True)
    )
    return _pivot("stream and network", cells)


def of_method(method: str, names: str, *studies: str) -> str:
    """Some :data:`COLUMNS`, joined by commas, for one method on each stream."""
    own = [s for s in summaries_of(*studies) if s.group.method == method]
    columns = [COLUMNS[name] for name in names.split(",")]
    cells = ((s.group.stream, title, cell(s)) for s in own for title, cell in columns)
    return _pivot("stream", cells)
