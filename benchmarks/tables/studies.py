"""A study's table, with the columns that a page names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from avalanche_isolation.experiments import load_runs, summarise
from avalanche_isolation.experiments.reporting.summary import Spread, Summary
from avalanche_isolation.experiments.results import Group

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
    "bwt": ("BWT", lambda s: _text(s["bwt"], form=".2f")),
    "bytes": ("stored (kB)", lambda s: _text(s["stored_bytes"], 1e-3, ",.0f")),
    "router": ("router (kB)", lambda s: _text(s["router_bytes"], 1e-3, ",.0f")),
    "told": ("told the task", lambda s: _accuracy(s["told_task_acc"])),
    "task_bytes": ("a task (kB)", lambda s: _text(s["bytes_per_task"], 1e-3, ",.0f")),
    "subnetworks": ("subnetworks", lambda s: _text(s["subnetworks"])),
    "delay": ("longest delay", _longest_delay),
}


def _method(summary: Summary) -> str:
    chosen = ", ".join(
        f"{key} {value:g}" for key, value in summary.group.chosen.items()
    )
    return summary.group.method + (f" ({chosen})" if chosen else "")


def table(study: str, *names: str) -> str:
    """A study's Markdown table, with the named :data:`COLUMNS`."""
    summaries = summaries_of(study)
    columns = [("method", _method)]
    if len({summary.group.model for summary in summaries}) > 1:
        columns.insert(0, ("network", lambda summary: summary.group.model))
    if len({summary.group.stream for summary in summaries}) > 1:
        columns.insert(0, ("stream", lambda summary: summary.group.stream))
    columns += [COLUMNS[name] for name in names]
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


def _cells(name: str, studies: Sequence[str]) -> list[tuple[str, Group, str]]:
    """Each summary's study and group, and its text in one of the :data:`COLUMNS`."""
    cell = COLUMNS[name][1]
    return [(each, s.group, cell(s)) for each in studies for s in summaries_of(each)]


def across(name: str, *studies: str) -> str:
    """One of the :data:`COLUMNS` for each method and stream."""
    cells = ((g.method, g.stream, text) for _, g, text in _cells(name, studies))
    return _pivot("method", cells)


def by_network(name: str, *studies: str) -> str:
    """The same for each network and method."""
    found = _cells(name, studies)
    cells = ((f"{g.stream}, {g.model}", g.method, text) for _, g, text in found)
    return _pivot("stream and network", cells)


def by_study(name: str, *studies: str) -> str:
    """The same for each study and method."""
    cells = ((f"`{study}`", g.method, text) for study, g, text in _cells(name, studies))
    return _pivot("protocol", cells)


def of_method(method: str, names: str, *studies: str) -> str:
    """Some :data:`COLUMNS`, joined by commas, for one method on each stream."""
    own = [s for s in summaries_of(*studies) if s.group.method == method]
    columns = [COLUMNS[name] for name in names.split(",")]
    cells = ((s.group.stream, title, cell(s)) for s in own for title, cell in columns)
    return _pivot("stream", cells)
