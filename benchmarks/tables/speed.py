"""The figures of ``python -m benchmarks.speed``, as tables.

``<!-- speed: NAME -->`` shows a table of ``_ROWS``, or else all of the groups that
it names. A group names a ratio ``"what / against"``, and any other figure ``"what"``.
"""

from __future__ import annotations

import json
from statistics import median

from benchmarks.tables.studies import RESULTS, markdown

# For each table and ratio: what is measured, and against what.
_ROWS = {
    "training": {
        "fixed gate, cnn": ("a step with a fixed gate, `cnn`", "`Naive`"),
        "fixed gate, resnet18": ("the same, ResNet-18", "`Naive`"),
        "packnet": ("the same, LeNet-5", "Avalanche's `PackNet`"),
        "packnet, unfused Adam": ("the same, unfused Adam", "the same"),
        "thresholds": ("a step with thresholds, `cnn`", "`Naive`"),
        "learned reuse": ("a step with learned reuse, `cnn`", "`Naive`"),
        "grapa": ("all of GRAPA on MFKT, `cnn8`", "`Naive`"),
        "agent": ("its agent", "all of GRAPA"),
        "grapa-plus": ("all of GRAPAPlus on MFKT, `cnn8`", "`Naive`"),
        "epoch": ("an epoch of LeNet-5", "a plain loop on tensors"),
    },
    "memory": {
        f"memory, {method}, task {task}": (f"{method}, task {task}", "`Naive`")
        for method in ("GRAPA", "GRAPAPlus")
        for task in (4, 40)
    },
}


def _measured(group: str) -> dict[str, list[float]]:
    files = sorted(RESULTS.with_name("speed").glob(f"{group}.json"))
    if not files:
        raise FileNotFoundError(f"run python -m benchmarks.speed DATA_ROOT {group}")
    groups = [json.loads(path.read_text("utf-8"))["ratios"] for path in files]
    return {key: found for ratios in groups for key, found in ratios.items()}


def _figure(found: list[float]) -> str:
    low, middle, high = (f"{float(f'{f(found):.3g}'):g}" for f in (min, median, max))
    return f"{middle} ({low} to {high})" if len(found) > 1 else middle


def table(name: str, *others: str) -> str:
    """Each figure's median, with its lowest and highest repeat."""
    groups = ["*"] if name in _ROWS else [name, *others]
    measured = {k: found for group in groups for k, found in _measured(group).items()}
    labels = _ROWS.get(name) or {key: key.partition(" / ")[::2] for key in measured}
    rows = [[*label, _figure(measured[key])] for key, label in labels.items()]
    if not any(against for _, against, _ in rows):
        return markdown(["what", "measured"], [row[::2] for row in rows])
    last = "ratio" if all(against for _, against, _ in rows) else "measured"
    return markdown(["what", "against", last], rows)
