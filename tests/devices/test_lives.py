"""Every method's whole life on a second device, and how often its steps wait for it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from torch.utils import backend_registration

from benchmarks.speed.waits import stepping
from tests.devices.lives import CASES

pytestmark = pytest.mark.slow
HARDWARE = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """Gives a case's value. One subprocess runs them all, for all xdist workers."""
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this PyTorch cannot define a device in Python")
    if any(HARDWARE.values()):
        pytest.skip("PyTorch takes one accelerator, and the real one is tested")
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    path = folder / "fake-device.json"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            command = [sys.executable, "-m", "tests.devices.run", path]
            subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    outcomes = json.loads(path.read_text("utf-8"))

    def value(name):
        assert "error" not in outcomes[name], outcomes[name]["error"]
        return outcomes[name]["value"]

    return value


def test_the_fake_device_is_strict_and_counts_waits(outcome):
    refused = dict.fromkeys(["mixed", "float64", "numpy"], "refused")
    assert outcome("strictness") == refused | {"waits": 3}


@pytest.mark.parametrize("case", CASES)
def test_on_the_fake_device(outcome, case):
    assert outcome(case) is None


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kind", HARDWARE)
def test_on_real_hardware(kind, case, tmp_path):
    if not HARDWARE[kind]:
        pytest.skip(f"needs {kind}")
    CASES[case](torch.device(kind), tmp_path)


def waits(outcome, method, kind):
    return outcome(f"waits, {method}")[f"waits, {method}, {kind}"]


@pytest.mark.parametrize(
    ("method", "kind"),
    [
        *((name, "ordinary step") for name in stepping() if name != "FineTuning"),
        ("GRAPA", "vote step"),
        ("GRAPA", "probe step"),
        ("H2", "vote step"),
    ],
)
def test_a_step_waits_no_more_often_than_fine_tunings(outcome, method, kind):
    allowed = min(waits(outcome, "FineTuning", "ordinary step"))
    assert max(waits(outcome, method, kind)) <= allowed


@pytest.mark.parametrize("method", ["GRAPAPlus", "RoutedAdaptCL"])
def test_a_pruning_step_waits_at_most_twice(outcome, method):
    assert max(waits(outcome, method, "pruning step")) <= 2
