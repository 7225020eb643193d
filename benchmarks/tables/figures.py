"""The manual's figures."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import fmean

from matplotlib.figure import Figure

from avalanche_isolation.evaluation import plots
from avalanche_isolation.experiments import task_details
from benchmarks.tables.studies import summaries_of


def _headline() -> Figure:
    """Accuracy in three situations, with a dot for each seed."""
    figure = Figure(figsize=(10.5, 2.6), layout="constrained")
    panels = {
        "Pretrained ResNet-18, with task labels": ("graft-resnet", "photos"),
        "From scratch on MFKT, with task labels": ("plus-main", "mfkt"),
        "Split CIFAR-100 from scratch, no labels": ("classes-cifar", "split-cifar100"),
    }
    names = {
        "graft": "Graft",
        "closed form": "frozen base",
        "full copy": "a copy for each task",
        "PEFT's LoRA": "LoRA",
        "independent": "separate networks",
        "grapa-plus": "GRAPAPlus",
        "grapa": "GRAPA",
        "partition": "no reuse",
        "growbrain": "GrowBrain",
        "supsup": "SupSup",
        "packnet-private": "PackNet",
        "grapa-plus, photo router": "with the photo router",
        "packnet-private, photo router": "PackNet with that router",
        "replay": "replay",
        "der++": "DER++",
    }
    for axes, title in zip(figure.subplots(1, 3), panels, strict=True):
        study, stream = panels[title]
        for summary in summaries_of(study):
            method = summary.group.method
            if summary.group.stream == stream and method in names:
                seeds = [result.acc for result in summary.results.values()]
                ours = method.startswith(("graft", "grapa-plus"))
                colour = "#d55e00" if ours else "#555555"
                axes.plot(seeds, [names[method]] * len(seeds), ".", c=colour, alpha=0.5)
                axes.plot(fmean(seeds), names[method], "|", c=colour, ms=14, mew=2)
        axes.margins(0.12)
        axes.invert_yaxis()
        axes.set_title(title, size=9, loc="right")
        axes.set_xlabel("average accuracy (%)", size=8)
        axes.tick_params(labelsize=8)
        axes.grid(axis="x", alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def figures() -> Iterator[tuple[str, Figure]]:
    """Each figure under the name of its file."""
    yield "headline", _headline()
    points = {
        s.group.method: (
            fmean(r.stored_bytes + r.router_bytes for r in s.results.values()),
            [result.acc for result in s.results.values()],
        )
        for s in summaries_of("plus-main")
    }
    yield "bytes-mfkt", plots.plot_accuracy_against_bytes(points)
    photos = {s.group.method: s.first for s in summaries_of("graft-resnet")}
    tasks = {name: (r.task_bytes, r.matrix[-1]) for name, r in photos.items()}
    titles = photos["graft"].experiences
    yield "graft-bytes", plots.plot_tasks_against_bytes(tasks, titles)
    full = {s.group.method: s.first for s in summaries_of("adaptcl-lenet")}
    curves = {method: result.curves for method, result in full.items()}
    names = full["adaptcl-paper"].experiences
    yield "lenet-curves", plots.plot_accuracy_curves(curves, names)
    shifts = summaries_of("adaptcl-shifts-small")
    small = {(s.group.stream, s.group.method): s.first for s in shifts}
    adaptcl = small["mnist-strong", "adaptcl-released (batch_statistics=False)"]
    yield (
        "resnet-keep-ratios",
        plots.plot_keep_ratios(task_details.unpack_records(adaptcl)),
    )
