"""Choosing the figures that a study's results can fill, with their captions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from avalanche_isolation.evaluation import plots
from avalanche_isolation.experiments import task_details
from avalanche_isolation.experiments.protocol.parsing import describe_point
from avalanche_isolation.experiments.reporting.summary import Difference, Summary

# A measure's axis label, and the factor to that unit.
_SWEPT = {
    "acc": ("average {} (%)", 1),
    "bwt": ("backward transfer (points)", 1),
    "used_fraction": ("weights owned (%)", 100),
}
_MOST_PANELS = 12  # Three rows of four fill a page.


class Captioned(NamedTuple):
    """A figure, a name for its file, and what a reader needs to know."""

    name: str
    caption: str
    figure: Figure


def _each_seed(summary: Summary, measure: str) -> list[Any]:
    return [getattr(result, measure) for result in summary.results.values()]


def _mean(summary: Summary, measure: str) -> Any:
    return np.array(_each_seed(summary, measure), float).mean(0)


def comparison_figures(
    summaries: Sequence[Summary], differences: Sequence[Difference]
) -> Iterator[Captioned]:
    """Draw the methods of one stream and model side by side."""
    by_method = {summary.group.method: summary for summary in summaries}
    metric, names = summaries[0].first.metric, summaries[0].first.experiences
    if differences:
        pairs = {
            d.summary.group.method: (list(d.by_seed.values()), d.interval)
            for d in differences
        }
        yield Captioned(
            "differences",
            f"Paired differences in final {metric}. Within a seed, all methods see "
            "the same samples.",
            plots.plot_differences(pairs, differences[0].reference, metric=metric),
        )
    if len(summaries) > 1:
        routed = summaries[0].first.scenario != "task"
        points = {
            method: (
                float(_mean(s, "stored_bytes") + routed * _mean(s, "router_bytes")),
                _each_seed(s, "acc"),
            )
            for method, s in by_method.items()
        }
        yield Captioned(
            "bytes",
            f"Final {metric}, with its standard deviation over seeds, against stored "
            "size, with masks and private state. "
            + ("Routers count." if routed else "Task labels make routers unnecessary."),
            plots.plot_accuracy_against_bytes(points, metric=metric),
        )
    own = {
        method: (_mean(s, "task_bytes").tolist(), _mean(s, "matrix")[-1].tolist())
        for method, s in by_method.items()
        if {len(sizes) for sizes in _each_seed(s, "task_bytes")} == {len(names)}
        and not s.first.timeline
    }
    if len(own) > 1 and len(names) <= _MOST_PANELS:
        yield Captioned(
            "task-bytes",
            f"Each experience's final {metric} against the bytes that it has for "
            "itself, with its head and route, averaged over seeds.",
            plots.plot_tasks_against_bytes(own, names, metric=metric),
        )
    timelines = {m: s.first.timeline for m, s in by_method.items() if s.first.timeline}
    if timelines:
        yield Captioned(
            "timelines",
            f"Each experience's {metric} over the samples seen, with the first seed. "
            "Grey lines are the true boundaries, and triangles those that a method "
            "found or was told.",
            plots.plot_timelines(timelines, names, metric=metric),
        )
    curves = {
        method: _mean(s, "curves" if s.first.curves else "matrix")
        for method, s in by_method.items()
    }
    yield Captioned(
        "curves",
        f"Each experience's {metric} while the stream is trained, averaged over seeds.",
        plots.plot_accuracy_curves(curves, names, metric=metric),
    )
    yield Captioned(
        "matrices",
        f"Matrices of {metric} in percent, averaged over seeds. A column that stays "
        "constant below the diagonal forgets nothing. Blanks were not measured.",
        plots.plot_accuracy_matrices(
            {method: _mean(s, "matrix") for method, s in by_method.items()},
            metric=metric,
        ),
    )


def method_figures(summary: Summary) -> Iterator[Captioned]:
    """Draw what one isolation method did with its first seed."""
    result = summary.first
    names, records = result.experiences, task_details.unpack_records(result)
    if result.timeline:  # A subnetwork need not be an experience's.
        names = ["subnetwork"] * len(records)
    if any(any(task.get("owned", ())) for task in result.tasks):
        yield Captioned(
            "capacity",
            "The share of each shared layer that each experience owns. A layer's "
            "number of weights is in brackets.",
            plots.plot_capacity(task_details.unpack_usage(result), names),
        )
    if any(any(record.keep_ratios) for record in records):
        yield Captioned(
            "keep-ratios",
            "The share of each layer that the experience in training sees after each "
            "epoch: its own weights and those that it reuses.",
            plots.plot_keep_ratios(records),
        )
    if result.ownership:
        owners = {
            n: task_details.unpack_ownership(v) for n, v in result.ownership.items()
        }
        yield Captioned(
            "ownership",
            "The owner of each weight, in evenly spaced rows and columns of up to "
            "four layers.",
            plots.plot_ownership(owners, names),
        )
    if any(record.probes for record in records):
        yield Captioned(
            "probes",
            "The search for a pruning rate. Each probe prunes a copy, retrains it "
            "briefly and scores it on held-out training data.",
            plots.plot_probes(records, names, metric=result.metric),
        )
    if any(record.votes for record in records):
        yield Captioned(
            "votes",
            "The reuse votes. A dot marks the weights of an older subnetwork that an "
            "experience reuses. Colour, where there is any, is how far their "
            "gradients agree.",
            plots.plot_votes(records),
        )
    if result.routing:
        yield Captioned(
            "routing",
            "Where the router sends each experience's samples, in percent, when they "
            "come without a task label.",
            plots.plot_routing(result.routing, names),
        )


def sweep_figures(summaries: Sequence[Summary]) -> Iterator[Captioned]:
    """Draw a figure for each swept option, with everything else held fixed."""
    lines: dict[tuple[str, ...], list[tuple[Any, Summary]]] = {}
    for summary in summaries:
        labels = summary.group.model_dump(include={"stream", "model", "method"})
        for kind, sweep in summary.group.sweeps.items():
            for option, value in sweep["point"].items():
                fixed = {k: v for k, v in sweep["point"].items() if k != option}
                rest = f"{sweep['family']} {describe_point(fixed)}".strip()
                if isinstance(value, dict):
                    lone = next(iter(value.items())) if len(value) == 1 else None
                    option, value = lone or (option, describe_point(value))
                key = (option, *{**labels, kind: rest}.values())
                lines.setdefault(key, []).append((value, summary))
    for (option, *where), points in lines.items():
        measures = {
            label.format(points[0][1].first.metric): [
                factor * np.array(_each_seed(s, measure)) for _, s in points
            ]
            for measure, (label, factor) in _SWEPT.items()
            if all(s[measure] for _, s in points)
            and (measure == "acc" or any(_mean(s, measure) for _, s in points))
        }
        if len(points) > 1:
            yield Captioned(
                f"sweep {option} {' '.join(reversed(where))}",
                f"The sweep of {option} for {', '.join(where)}: mean and standard "
                "deviation over seeds.",
                plots.plot_sweep(option, [v for v, _ in points], measures),
            )
