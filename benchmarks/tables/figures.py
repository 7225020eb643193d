"""The manual's figures."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import fmean

from matplotlib.figure import Figure

from avalanche_isolation.evaluation import plots
from avalanche_isolation.experiments import task_details
from benchmarks.tables.studies import summaries_of


def figures() -> Iterator[tuple[str, Figure]]:
    """Each figure under the name of its file."""
    points = {
        s.group.method: (
            fmean(r.stored_bytes + r.router_bytes for r in s.results.values()),
            [result.acc for result in s.results.values()],
        )
        for s in summaries_of("plus-main")
    }
    yield "bytes-mfkt", plots.plot_accuracy_against_bytes(points)
    shifts = summaries_of("adaptcl-shifts-small")
    small = {(s.group.stream, s.group.method): s.first for s in shifts}
    adaptcl = small["mnist-strong", "adaptcl-released (batch_statistics=False)"]
    yield (
        "resnet-keep-ratios",
        plots.plot_keep_ratios(task_details.unpack_records(adaptcl)),
    )
