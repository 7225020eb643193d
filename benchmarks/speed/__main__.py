"""Measure every ratio of docs/performance.md, on one thread. Linux only.

    python -m benchmarks.speed DATA_ROOT [GROUP ...]

A group's figures go to ``benchmarks/results/speed/GROUP.json``. To add a group, write
a function of the data folder that returns ``Ratios``, and name it in ``GROUPS``.
``<!-- speed: GROUP -->`` then shows its table in a page: see ``tables/speed.py``.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import re
import statistics
import warnings
from pathlib import Path

import torch

from avalanche_isolation._processes import keep_freed_memory
from benchmarks.speed import (
    language,
    learner,
    memory,
    online,
    routed,
    steps,
    waits,
    whole,
)

GROUPS = {
    "cnn": steps.cnn,
    "resnet": steps.resnet,
    "packnet": steps.packnet,
    "options": steps.options,
    "methods": whole.methods,
    "epoch": whole.epoch,
    "graft": routed.graft,
    "router": routed.router,
    "online": online.per_sample,
    "learner": learner.folders,
    "language-training": language.training,
    "language-memory": language.memory,
    "generating": language.generating,
    "prompt-routing": language.routing,
    "memory": memory.peak,
    "waits": waits.waits,
}
RESULTS = Path(__file__).parents[1] / "results" / "speed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data_root")
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - GROUPS.keys():
        parser.error(f"{sorted(unknown)} are not among {list(GROUPS)}")
    torch.set_num_threads(1)
    # Page faults would otherwise hit the rivals' threads by chance, by up to a third.
    keep_freed_memory()
    ctypes.CDLL(None).mallopt(-8, 1)  # M_ARENA_MAX
    warnings.simplefilter("ignore")  # Such short runs learn little, and say so.
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    for group in arguments.groups or GROUPS:
        ratios = GROUPS[group](arguments.data_root)
        for name, values in ratios.items():
            low, high, median = min(values), max(values), statistics.median(values)
            print(f"{name:32}{median:8.3f}  ({low:.3f} to {high:.3f})", flush=True)
        stored = {
            "processor": processor[:1],
            "torch": torch.__version__,
            "ratios": {n: [round(v, 4) for v in found] for n, found in ratios.items()},
        }
        (RESULTS / f"{group}.json").write_text(json.dumps(stored) + "\n")


if __name__ == "__main__":
    main()
