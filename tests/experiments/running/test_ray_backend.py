"""Studies on a real Ray instance, which listens on loopback alone."""

import subprocess
import sys

import pytest

from avalanche_isolation.experiments.running.ray_backend import placement
from tests.experiments.helpers import MODEL, STREAM, TINY, command, run, untimed

# `Mortal` kills its worker once, `Doomed` always, and `Faulty` raises.
METHODS = """
import os, signal
from pathlib import Path
from avalanche_isolation import GRAPA

HERE = Path(__file__).parent

class Mortal(GRAPA):
    def backward(self):
        if self.clock.train_exp_counter == 1 and (HERE / "kill").exists():
            import ray
            (HERE / "kill").rename(HERE / f"killed on {ray.util.get_node_ip_address()}")
            os.kill(os.getpid(), signal.SIGKILL)
        super().backward()

class Doomed(GRAPA):
    def backward(self):
        os._exit(9)

class Faulty(GRAPA):
    def backward(self):
        raise KeyError("mine")
"""


def on_ray(folder, methods, *flags):
    (folder / "own.py").write_text(METHODS)
    (folder / "study.toml").write_text(TINY + STREAM + MODEL + methods)
    program = [sys.executable, "-m", "avalanche_isolation", "run", "study.toml"]
    flags = ["--backend", "ray", "--jobs", "1", "--out", "ray", "--no-report", *flags]
    return subprocess.run(program + flags, cwd=folder, capture_output=True, text=True)


@pytest.mark.slow
def test_the_table_is_joblibs_though_a_worker_is_killed(tmp_path):
    methods = 'methods = ["own.py:Mortal", "grapa-plus", "naive"]\nseeds = [0, 1]'
    (tmp_path / "kill").touch()
    ended = on_ray(tmp_path, methods, "--gpus-per-cell", "0", "--save-models")
    assert ended.returncode == 0, ended.stderr
    assert (tmp_path / "killed on 127.0.0.1").exists()
    assert run(tmp_path, TINY + STREAM + MODEL + methods).status == 0
    table = untimed(tmp_path / "ray/results.csv")
    assert len(table) == 6
    kept = [path.parent.name for path in tmp_path.glob("ray/models/*/*.safetensors")]
    assert sorted(kept) == sorted(row["cell"] for row in table)
    assert table == untimed(tmp_path / "out/results.csv")


@pytest.mark.slow
def test_cells_that_fail_on_ray_leave_the_others(tmp_path):
    methods = 'methods = ["own.py:Faulty", "naive", "own.py:Doomed"]'
    ended = on_ray(tmp_path, methods, "--retries", "0")
    assert ended.returncode == 1
    assert "Doomed / seed 0: its process died in each of 1 attempt" in ended.stderr
    assert "Faulty / seed 0: KeyError: 'mine' (traceback in" in ended.stderr
    assert [row["method"] for row in untimed(tmp_path / "ray/results.csv")] == ["naive"]


@pytest.mark.slow
def test_more_gpus_than_there_are_is_refused(tmp_path):
    ended = on_ray(tmp_path, 'methods = ["naive"]', "--gpus-per-cell", "64")
    assert ended.returncode == 2
    assert "a cell asks for 64, and Ray found" in ended.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--backend dask", "give joblib or ray"),
        ("--ray-address auto", "add --backend ray"),
        ("--retries 0", "add --backend ray"),
        ("--backend ray --ray-address 127.0.0.1:1 --jobs 2", "a cell on each core"),
        ("--backend ray --device cuda:1", "give --gpus-per-cell"),
        ("--backend ray --gpus-per-cell 1.5", "a fraction of one"),
    ],
)
def test_flags_that_would_be_ignored_are_refused(flags, message):
    ended = command("run", *flags.split())
    assert ended.status == 2
    assert message in ended.err


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (("mps", "mps", None, None), ("mps", 0)),
        (("xpu", "xpu", "head:1", None), ("xpu", 0)),
        (("auto", "mps", None, None), ("mps", 0)),
        (("auto", "mps", "head:1", None), ("cpu", 0)),
        (("auto", "cuda", None, None), ("cuda", 1)),
        (("auto", "cuda", None, 0), ("cpu", 0)),
        (("auto", "cpu", "head:1", 0.5), ("cuda", 0.5)),
    ],
)
def test_only_cuda_reserves_gpus(given, expected):
    assert placement(*given) == expected


def test_a_missing_ray_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    text = TINY + STREAM + MODEL + 'methods = ["naive"]'
    ended = run(tmp_path, text, "--backend", "ray")
    assert ended.status == 2
    assert 'pip install ".[ray]"' in ended.err
