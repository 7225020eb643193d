"""What only real processes show: parallel runs, kills, and the start-up."""

import os
import re
import signal
import subprocess
import sys
import time

import pytest

from tests.experiments.helpers import MODEL, SAMPLE, STREAM, TINY, cells, run, untimed

PROGRAM = [sys.executable, "-m", "avalanche_isolation"]
# Notes its process, then waits in the second experience or dies, when files say so.
GATED = """
import os, time
from pathlib import Path
from avalanche_isolation import GRAPA

class Gated(GRAPA):
    def backward(self):
        here = Path(__file__).parent
        if self.clock.train_exp_counter == 1:
            if (here / "die").exists():
                os._exit(9)
            (here / f"{os.getpid()}.pid").touch()
            while (here / "wait").exists():
                time.sleep(0.05)
        super().backward()
"""
METHODS = 'methods = ["naive", "gated.py:Gated", "ewc"]'
posix = pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals")


def until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def running(pid):
    listed = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True)
    return listed.stdout.strip()[:1] not in (b"", b"Z")


@pytest.fixture
def study(tmp_path):
    (tmp_path / "gated.py").write_text(GATED)
    (tmp_path / "study.toml").write_text(TINY + STREAM + MODEL + METHODS)
    flags = ["--out", tmp_path / "out", "--jobs", "2", "--no-report", "--device", "cpu"]
    return [*PROGRAM, "run", tmp_path / "study.toml", *flags]


@posix
@pytest.mark.slow
def test_a_killed_parallel_study_resumes_to_the_same_table(tmp_path, study):
    (tmp_path / "wait").touch()
    with subprocess.Popen(study) as driver:
        try:
            until(lambda: list(tmp_path.glob("*.pid")) and cells(tmp_path / "out"))
            driver.send_signal(signal.SIGKILL)
            (worker,) = (path.stem for path in tmp_path.glob("*.pid"))
            until(lambda: not running(worker))
        finally:
            (tmp_path / "wait").unlink()
    before = cells(tmp_path / "out")
    assert len(before) < 3
    assert len(list(tmp_path.glob("out/partial/*gated*/1.safetensors"))) == 1
    for out in ("out", "unbroken"):
        assert run(tmp_path, TINY + STREAM + MODEL + METHODS, out=out).status == 0
    assert before.items() <= cells(tmp_path / "out").items()
    expected = untimed(tmp_path / "unbroken/results.csv")
    assert untimed(tmp_path / "out/results.csv") == expected


@pytest.mark.slow
def test_a_dying_worker_fails_only_its_own_cell(tmp_path, study):
    (tmp_path / "die").touch()
    ended = subprocess.run(study, capture_output=True, text=True)
    assert ended.returncode == 1
    assert "Gated / seed 0: its process died" in ended.stderr
    methods = [row["method"] for row in untimed(tmp_path / "out/results.csv")]
    assert methods == ["naive", "ewc"]


@pytest.mark.parametrize("arguments", [["--help"], ["list"], ["run", "mfkd"]])
def test_help_names_and_typos_load_no_pytorch(arguments):
    timed = [sys.executable, "-X", "importtime", *PROGRAM[1:], *arguments]
    ended = subprocess.run(timed, capture_output=True, text=True)
    loaded = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"torch", "matplotlib", "avalanche"}


@pytest.mark.slow
def test_a_report_needs_neither_pytorch_nor_unicode(tmp_path):
    flags = ["-X", "importtime", "-X", "warn_default_encoding"]
    arguments = [*PROGRAM[1:], "report", SAMPLE, "--out", tmp_path]
    ended = subprocess.run(
        [sys.executable, *flags, *arguments],
        capture_output=True,
        encoding="ascii",
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
    )
    assert ended.returncode == 0, ended.stderr[-2000:]
    loaded = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert "matplotlib" in loaded
    assert "torch" not in loaded
    assert not re.search(r"avalanche_isolation\S+ EncodingWarning", ended.stderr)
    assert "±" in (tmp_path / "report.html").read_text(encoding="utf-8")
