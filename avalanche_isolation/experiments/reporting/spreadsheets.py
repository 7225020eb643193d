"""Results as CSV, in which no name can act as a formula."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Iterable
from typing import Any

from avalanche_isolation._text_table import as_cell
from avalanche_isolation.experiments.reporting.summary import (
    MEASURES,
    Difference,
    Summary,
)
from avalanche_isolation.experiments.results import Run


def runs_csv(runs: Iterable[Run]) -> str:
    """List every run, with its measures and settings."""
    rows: dict[tuple[str, ...], dict[str, Any]] = {}
    for run in runs:
        cell = run.result.cell
        labels = {key: getattr(run.group, key) for key in ("method", "stream", "model")}
        row = labels | {
            "seed": cell.seed,
            **{m: getattr(run.result, m) for m in MEASURES},
        }
        row["metric"] = run.result.metric
        row |= {"study": run.study, **cell.settings.model_dump(), "cell": cell.key}
        row["options"] = json.dumps(cell.method.options) if cell.method.options else ""
        rows.setdefault((cell.key, *labels.values()), row)
    return _csv(rows.values())


def summary_csv(summaries: Iterable[Summary]) -> str:
    """List the mean and the standard deviation of every measure."""
    rows = []
    for summary in summaries:
        row = {**_labels(summary), "seeds": len(summary.results)}
        for measure in MEASURES:
            mean, sd = summary[measure] or (None, None)
            row |= {f"{measure}_mean": mean, f"{measure}_sd": sd}
        rows.append(row | {"metric": summary.first.metric})
    return _csv(rows)


def differences_csv(differences: Iterable[Difference]) -> str:
    """List each seed's difference, beside the mean and its interval."""
    return _csv(
        {
            **_labels(d.summary),
            "reference": d.reference,
            "seed": seed,
            "difference": value,
            "mean": d.mean,
            **dict(zip(("low", "high"), d.interval or (None, None), strict=True)),
        }
        for d in differences
        for seed, value in d.by_seed.items()
    )


def _labels(summary: Summary) -> dict[str, Any]:
    names = ("study", "stream", "model", "method")
    return dict(zip(names, (*summary.setting, summary.group.method), strict=True))


def _csv(rows: Iterable[dict[str, Any]]) -> str:
    def field(value: Any) -> Any:
        if isinstance(value, float):
            # Without the noise of summing, and with 0 for -0.
            return float(f"{round(value, 10):.7g}") + 0.0
        return as_cell(value) if isinstance(value, str) else value

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for index, row in enumerate(rows):
        if not index:
            writer.writerow(row)
        writer.writerow(map(field, row.values()))
    return text.getvalue()
