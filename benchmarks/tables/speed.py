"""The ratios of ``python -m benchmarks.speed``, beside what we aim for."""

from __future__ import annotations

import json
from statistics import median

from benchmarks.tables.studies import RESULTS, markdown

# For each table and ratio: what is measured, against what, and the aim.
_ROWS = {
    "training": {
        "fixed gate, cnn": ("a step with a fixed gate, `cnn`", "`Naive`", "≤ 1.05"),
        "fixed gate, resnet18": ("the same, ResNet-18", "`Naive`", "≤ 1.1"),
        "packnet": ("the same, LeNet-5", "Avalanche's `PackNet`", "≤ 1"),
        "packnet, unfused Adam": ("the same, unfused Adam", "the same", "≤ 1"),
        "thresholds": ("a step with thresholds, `cnn`", "`Naive`", "≤ 1.15"),
        "learned reuse": ("a step with learned reuse, `cnn`", "`Naive`", "≤ 1.15"),
        "thresholds and learned reuse": ("a step with both", "`Naive`", "≤ 1.15"),
        "grapa": ("all of GRAPA on MFKT, `cnn8`", "`Naive`", "≤ 1.8"),
        "agent": ("its agent", "all of GRAPA", "≤ 0.015"),
        "grapa-plus": ("all of GRAPAPlus on MFKT, `cnn8`", "`Naive`", "≤ 1.3"),
        "epoch": ("an epoch of LeNet-5", "a plain loop on tensors", "≤ 1.25"),
    },
    "predicting": {
        "evaluating": ("one task, by its label", "the bare module", "≤ 1.05"),
        "routed": ("four tasks mixed, routed", "the bare module", "≤ 1.5"),
        "routed, in parts": ("the same", "the bare module on four parts", "≤ 1.5"),
    },
    "memory": {
        f"memory, {method}, task {task}": (f"{method}, task {task}", "`Naive`", "≤ 1.6")
        for method in ("GRAPA", "GRAPAPlus")
        for task in (4, 40)
    },
    "data": {
        "loading": ("samples a second, augmented", "Avalanche's PIL path", "≥ 8"),
        "loading, stock loader": ("the same in Avalanche's loader", "the same", "≥ 8"),
        "decoding time": ("time to decode 20,000 JPEG files", "2,000", "≤ 10"),
        "decoding memory": ("private memory for that", "2,000", ""),
    },
    "options": {
        "bf16": ('a step with `precision="bf16"`', "without", ""),
        "accumulate": ("a batch with `accumulate=4`", "without", ""),
        "channels_last": ("a step with `channels_last=True`", "without", ""),
    },
}


def _verdict(ratio: float, aim: str) -> str:
    if not aim:
        return ""
    excess = (ratio - float(aim[2:])) * (1 if aim[0] == "≤" else -1)
    return aim + (", **missed**" if excess > 0 else "")


def _waits(measured: dict[str, list[float]]) -> str:
    """The methods that share each kind of step and its highest count."""
    methods: dict[tuple[str, float], list[str]] = {}
    for key, found in measured.items():
        if key.startswith("waits, "):
            _, method, kind = key.split(", ")
            methods.setdefault((kind, max(found)), []).append(f"`{method}`")
    rows = [[k, ", ".join(v), f"{n:g}"] for (k, n), v in sorted(methods.items())]
    return markdown(["step", "methods", "waits"], rows)


def table(name: str) -> str:
    """Each ratio's median, with its lowest and highest repeat."""
    groups = json.loads(RESULTS.with_name("speed.json").read_text("utf-8")).values()
    measured = {key: found for g in groups for key, found in g["ratios"].items()}
    if name == "waits":
        return _waits(measured)
    rows = []
    for key, (what, against, aim) in _ROWS[name].items():
        found = measured[key]
        ends = f" ({min(found):.3g} to {max(found):.3g})" if len(found) > 1 else ""
        ratio = median(found)
        rows.append([what, against, f"{ratio:.3g}{ends}", _verdict(ratio, aim)])
    return markdown(["what", "against", "ratio", "aim"], rows)
