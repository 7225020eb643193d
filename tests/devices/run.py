"""Run the cases on the fake device, and write their outcomes as JSON.

    python -m tests.devices.run FILE [CASE ...]

A case is a name in `lives.CASES`, or `waits, METHOD`. Its outcome has a `value` or an
`error`.
"""

import json
import sys
import tempfile
import traceback
import warnings
from functools import partial
from pathlib import Path

import torch

from benchmarks.speed import waits
from tests.devices import fake_device, lives


def live(case):
    with tempfile.TemporaryDirectory() as folder:
        case(fake_device.DEVICE, Path(folder))


def strictness():
    """What the device does about three things that a GPU would not let pass."""
    x, found = torch.ones(2, device=fake_device.DEVICE), {}
    slips = {"mixed": lambda: x + torch.ones(2), "float64": x.double, "numpy": x.numpy}
    for name, slip in slips.items():
        try:
            slip()
        except (RuntimeError, TypeError):
            found[name] = "refused"
    before = fake_device.waits.total()
    _ = float(x.sum()), x.tolist(), x.nonzero(), x * 2
    return found | {"waits": fake_device.waits.total() - before}


def main(path, *names):
    jobs = {name: partial(live, case) for name, case in lives.CASES.items()}
    jobs |= {f"waits, {name}": partial(waits.count, name) for name in waits.stepping()}
    jobs["strictness"] = strictness
    warnings.simplefilter("ignore")  # Such short runs learn little, and say so.
    outcomes = {}
    for name in names or jobs:
        try:
            outcomes[name] = {"value": jobs[name]()}
        except Exception:
            outcomes[name] = {"error": traceback.format_exc()}
    Path(path).write_text(json.dumps(outcomes), "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
