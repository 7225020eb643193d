"""The tables that a study's results fill."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from avalanche_isolation.experiments.protocol.cells import Settings, slug
from avalanche_isolation.experiments.protocol.parsing import describe_point
from avalanche_isolation.experiments.reporting.summary import (
    Difference,
    Spread,
    Summary,
    spread,
)
from avalanche_isolation.experiments.reporting.table import Table
from avalanche_isolation.experiments.results import Result

# A measure's heading, the factor to that unit, its decimals, and whether ± is shown.
_COLUMNS = {
    "acc": ("ACC (%)", 1, 2, True),
    "exact_match": ("exact match", 1, 2, True),
    "told_task_acc": ("told the task", 1, 2, True),
    "bwt": ("BWT", 1, 2, True),
    "fwt": ("FWT", 1, 2, True),
    "routing_acc": ("routed (%)", 1, 1, False),
    "subnetworks": ("subnetworks", 1, 1, False),
    "longest_delay": ("longest delay", 1, 0, False),
    "used_params": ("params", 1, 0, False),
    "stored_bytes": ("stored (kB)", 1e-3, 0, False),
    "router_bytes": ("router (kB)", 1e-3, 0, False),
    "bytes_per_task": ("a task (kB)", 1e-3, 0, False),
    "steps": ("steps", 1, 0, False),
    "train_seconds": ("time (s)", 1, 1, False),
}
_TRANSFER = ("bwt", "fwt")  # Shown even where they are 0, which is a finding.
_MOST_EXPERIENCES = 6  # A table with a column for each of more is too wide for a page.
_ABBREVIATIONS = {"accuracy": "ACC"}


def by_setting(summaries: Iterable[Summary]) -> list[list[Summary]]:
    """Split summaries into the lists that share a study, a stream and a model."""
    settings: dict[tuple[str, ...], list[Summary]] = {}
    for summary in summaries:
        settings.setdefault(summary.setting, []).append(summary)
    return list(settings.values())


def number(value: float, decimals: int = 2, sign: str = "") -> str:
    """Format a number with a real minus sign, which a zero never has."""
    text = f"{round(value, decimals) + 0.0:{sign},.{decimals}f}"
    return text.replace("-", "\N{MINUS SIGN}")


def plus_minus(value: Spread | None, decimals: int = 2) -> str:
    """Format a mean with its standard deviation."""
    if value is None:
        return "n/a"
    deviation = "" if value.sd is None else f" ± {number(value.sd, decimals)}"
    return number(value.mean, decimals) + deviation


def setting_tables(
    summaries: Sequence[Summary], differences: Sequence[Difference], name_study: bool
) -> list[Table]:
    """Make the tables of one stream and model, the summary first."""
    made = [summary_table(summaries)]
    if len(summaries[0].first.experiences) <= _MOST_EXPERIENCES:
        made.append(experience_table(summaries))
    if differences:
        made.append(difference_table(differences))
    prefix = f"{summaries[0].study}: " * name_study
    return [replace(table, title=prefix + table.title) for table in made]


def summary_table(summaries: Sequence[Summary]) -> Table:
    """Tabulate the methods of one stream and model, without empty columns."""
    shown = [
        measure
        for measure in _COLUMNS
        if measure == "acc"
        or any(
            (v := s[measure]) and (v.mean or measure in _TRANSFER) for s in summaries
        )
    ]
    rows = [[_name(s), *(_entry(s, measure) for measure in shown)] for s in summaries]
    header = ["method", *(_COLUMNS[measure][0] for measure in shown)]
    header[1] = header[1].replace("ACC", _score_name(summaries[0]))
    counts = {len(s.results) for s in summaries}
    if len(counts) > 1:
        header.append("seeds")
        rows = [[*r, str(len(s.results))] for r, s in zip(rows, summaries, strict=True)]
    best = _best([[s["acc"]] for s in summaries])
    label = _label(*summaries[0].setting)
    return Table(_title(summaries[0]), header, rows, _notes(summaries), label, best)


def across_streams(summaries: Sequence[Summary], name_study: bool) -> list[Table]:
    """Tabulate one study's final scores by stream and model, if it has several."""
    settings = by_setting(summaries)
    if len(settings) < 2:
        return []
    names = list(dict.fromkeys(_name(s, tuned=False) for s in summaries))
    columns = [{_name(s, tuned=False): s["acc"] for s in each} for each in settings]
    scores = [[column.get(name) for column in columns] for name in names]
    rows = [[n, *map(plus_minus, row)] for n, row in zip(names, scores, strict=True)]
    header = ["method", *(_title(each[0]) for each in settings)]
    study = summaries[0].study
    metrics = " or ".join(dict.fromkeys(map(_score_name, summaries)))
    title = f"{study}: " * name_study + f"{metrics} (%) on every stream"
    return [Table(title, header, rows, _notes(summaries), _label(study), _best(scores))]


def _best(scores: Sequence[Sequence[Spread | None]]) -> tuple[tuple[int, int], ...]:
    """The places of each column's highest mean, as shown. Column 0 holds the names."""
    places = []
    for column, values in enumerate(zip(*scores, strict=True), 1):
        means = {row: round(v.mean, 2) for row, v in enumerate(values) if v}
        top = max(means.values()) if len(means) > 1 else None
        places += [(row, column) for row, mean in means.items() if mean == top]
    return tuple(places)


def _label(*names: str) -> str:
    return ":".join(map(slug, names))


def _notes(summaries: Sequence[Summary]) -> str:
    counts = {len(s.results) for s in summaries}
    notes = []
    if counts != {1}:
        seeds = f"{min(counts)} seeds" if len(counts) == 1 else "the seeds"
        notes.append(f"Mean ± standard deviation over {seeds}.")
    if any(_is_upper_bound(s) for s in summaries):
        notes.append("† Told the experience of each test sample.")
    if any(s.first.cell.settings.evaluate_on == "validation" for s in summaries):
        notes.append("Rows marked (validation) saw no test data.")
    return " ".join(notes)


def experience_table(summaries: Sequence[Summary]) -> Table:
    """Tabulate each experience's final accuracy."""
    names = summaries[0].first.experiences
    rows, scores = [], []
    for summary in summaries:
        finals = (result.matrix[-1] for result in summary.results.values())
        scores.append([spread(column) for column in zip(*finals, strict=True)])
        rows.append([_name(summary), *map(plus_minus, scores[-1])])
    metric = summaries[0].first.metric
    title = f"{_title(summaries[0])}: final {metric} (%) on each experience"
    label = _label(*summaries[0].setting, "experiences")
    return Table(title, ["method", *names], rows, "", label, _best(scores))


def difference_table(differences: Sequence[Difference]) -> Table:
    """Tabulate the paired differences of one stream and model."""
    seeds = list(dict.fromkeys(seed for d in differences for seed in d.by_seed))
    rows = [
        [
            _name(d.summary),
            number(d.mean, sign="+"),
            " to ".join(number(end, sign="+") for end in d.interval or ()) or "n/a",
            *(number(d.by_seed[s], sign="+") if s in d.by_seed else "" for s in seeds),
        ]
        for d in differences
    ]
    header = ["method", "mean", "95% interval", *(f"seed {seed}" for seed in seeds)]
    first = differences[0]
    score = _score_name(first.summary)
    title = f"{_title(first.summary)}: {score} minus that of {first.reference}"
    note = "Student's t, not corrected for multiple tests."
    label = _label(*first.summary.setting, "differences")
    return Table(title, header, rows, note, label)


def options_table(summaries: Sequence[Summary]) -> Table:
    """Tabulate what sets each method's cells apart, and how it was chosen."""
    cells = [summary.first.cell for summary in summaries]
    differing = {
        key
        for key in Settings.model_fields
        if len({repr(getattr(cell.settings, key)) for cell in cells}) > 1
    }
    rows = []
    for summary, cell in zip(summaries, cells, strict=True):
        own = {**cell.method.options, **cell.settings.model_dump(include=differing)}
        tried = "; ".join(
            f"{describe_point(trial['values'])}: "
            + ("failed" if trial["acc"] is None else f"{trial['acc']:.2f}")
            for trial in summary.group.tuning
        )
        described = describe_point({**own, "model": cell.model.options}).strip(", ")
        if described or tried or cell.method.name != summary.group.method:
            rows.append([summary.group.method, cell.method.name, described, tried])
    score = _score_name(summaries[0])
    header = ["label", "method", "options", f"validation {score} (%) of each candidate"]
    return Table("Options", header, rows)


def provenance_tables(results: Sequence[Result]) -> list[Table]:
    """Tabulate the data and the software that the results came from."""
    parts = "train", "valid", "test"
    sources = dict.fromkeys(
        (s["name"], s["file"] or "", s["sha256"][:16], *(f"{s[p]:,}" for p in parts))
        for result in results
        for s in result.sources
    )
    software = dict.fromkeys((*r.libraries.values(), r.device) for r in results)
    header = ["source", "file", "SHA-256", "train", "validation", "test"]
    return [
        Table("Data", header, list(map(list, sources))),
        Table("Software", [*results[0].libraries, "device"], list(map(list, software))),
    ]


def _score_name(summary: Summary) -> str:
    """The heading of the final score, averaged over experiences."""
    return _ABBREVIATIONS.get(summary.first.metric, summary.first.metric)


def _title(summary: Summary) -> str:
    return f"{summary.group.stream}, {summary.group.model}"


def _is_upper_bound(summary: Summary) -> bool:
    """Whether it was told each sample's experience, which the others must find."""
    return summary.first.told_experience and summary.first.scenario != "task"


def _name(summary: Summary, tuned: bool = True) -> str:
    name = summary.group.method
    if tuned and summary.group.chosen:
        name += f" ({describe_point(summary.group.chosen)})"
    if summary.first.cell.settings.evaluate_on == "validation":
        name += " (validation)"
    return name + "†" * _is_upper_bound(summary)


def _entry(summary: Summary, measure: str) -> str:
    _, factor, decimals, with_sd = _COLUMNS[measure]
    value = summary[measure]
    if value is not None and not with_sd:
        value = Spread(value.mean * factor, None)
    return plus_minus(value, decimals)
