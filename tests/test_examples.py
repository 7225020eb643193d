"""The examples run as their docstrings say, and show what they promise."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.benchmarks.tiny_models import timm_model
from tests.experiments.helpers import command, rows
from tests.training.test_distributed import torchrun

EXAMPLES = Path(__file__).parents[1] / "examples"
pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run


def percent(label, text):
    return float(re.search(rf"^{label}:? (-?[\d.]+)%", text, re.MULTILINE)[1])


def test_own_images(run):
    out = run("own_images.py")
    assert percent("value", out) > 80 and percent("parity", out) > 80


def test_pretrained(run, tmp_path):
    backbone = timm_model(tmp_path / "backbone")
    flags = f"--backbone={backbone}", "--image-size=16", "--train-limit=200"
    out = run("pretrained.py", "digits", "digits_orientation", *flags)
    assert percent("digits", out) > 20  # Twice chance, from six random features.
    routed = re.findall(r"([\d.]+)% routed", out)
    assert len(routed) == 2 and min(map(float, routed)) > 90


def test_domains(run):
    out = run("domains.py")
    assert percent("RoutedAdaptCL", out) > max(percent("AdaptCL", out), 85)


@pytest.mark.parametrize(
    ("name", "rows", "least"),
    [
        ("text.py", ["topics", "mood"], 85),
        ("generation.py", ["desk", "sounds"], 85),
        ("regression.py", ["task 0", "task 1"], 85),
        ("segmentation.py", ["task 0", "task 1", "task 2"], 60),
    ],
)
def test_other_inputs_and_objectives(name, rows, least, run):
    out = run(name)
    assert all(percent(row, out) > least for row in rows)


def test_plugin(run, tmp_path):
    out = run("plugin.py")
    assert percent("ACC", out) > 85 and percent("BWT", out) == 0
    assert {"metrics.csv", "probes.pdf"} < {path.name for path in tmp_path.iterdir()}


def test_lifecycle_resumes_when_run_again(run):
    out = run("lifecycle.py")
    assert "task 2 is unchanged: True" in out
    assert run("lifecycle.py") == out


def test_study(tmp_path):
    flags = "--out", tmp_path, "--jobs", 1, "--no-report"
    assert command("run", EXAMPLES / "study" / "study.toml", *flags).status == 0
    own = [r for r in rows(tmp_path / "results.csv") if "by classes" in r["method"]]
    assert [float(row["bwt"]) for row in own] == [0] * 4


def test_distributed(tmp_path):
    torchrun(tmp_path, EXAMPLES / "distributed.py")
    assert command("inspect", tmp_path / "model.safetensors").status == 0
