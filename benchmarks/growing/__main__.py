"""Measure the tables of docs/growing.md, on one thread.

    python -m benchmarks.growing DATA_ROOT [GROUP ...]

A group's table goes to ``benchmarks/results/growing/GROUP.json``. The group ``rivals``
needs ``pip install setfit adaptive-classifier``.
"""

from __future__ import annotations

import argparse
import json
import warnings
from pathlib import Path

import torch

from avalanche_isolation._processes import keep_freed_memory
from benchmarks.growing import accuracy, folders, published, rivals, trust

GROUPS = {
    "regression": accuracy.against_regression,
    "steps": accuracy.in_steps,
    "rare": accuracy.rare_classes,
    "trust": trust.probabilities_and_unknowns,
    "audit": trust.wrong_labels,
    "klda": published.class_incremental,
    "shots": published.few_shots,
    "rivals": rivals.few_shot_libraries,
    "masks": folders.masks,
    "costs": folders.costs,
}
RESULTS = Path(__file__).parents[1] / "results" / "growing"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data_root", type=Path)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - GROUPS.keys():
        parser.error(f"{sorted(unknown)} are not among {list(GROUPS)}")
    torch.set_num_threads(1)
    keep_freed_memory()
    warnings.simplefilter("ignore")  # The datasets hold some copies, and say so.
    RESULTS.mkdir(exist_ok=True)
    for group in arguments.groups or GROUPS:
        lines = []
        for row in GROUPS[group](arguments.data_root):
            lines.append(json.dumps(row))
            print(*row, sep=" | ", flush=True)
        (RESULTS / f"{group}.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main()
