import os
import re
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from avalanche_isolation.benchmarks import named_benchmark
from avalanche_isolation.experiments import load_runs
from avalanche_isolation.models import MLP
from avalanche_isolation.subnets.devices import choose_device
from avalanche_isolation.training import IsolatedPackNet
from tests.experiments.helpers import MODEL, STREAM, TINY, command, rows, run


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """Flags for two image folders in the working directory, each of two colours."""
    monkeypatch.chdir(tmp_path)
    noise = np.random.default_rng(0)
    for folder in ("birds", "my parts"):
        for channel, name in enumerate(("red", "green")):
            (tmp_path / folder / name).mkdir(parents=True)
            for index in range(10):
                pixels = noise.integers(60, size=(8, 8, 3), dtype=np.uint8)
                pixels[..., channel] += 180
                Image.fromarray(pixels).save(tmp_path / folder / name / f"{index}.png")
    return ["--source", "birds", "--source", "my parts"]


def test_two_image_folders_give_an_accuracy_for_each(tmp_path, sources):
    flags = ["--methods", "independent", "--model", "mlp", "--jobs", 1, "--no-report"]
    ended = command("run", *sources, *flags)
    assert ended.status == 0
    (row,) = rows(tmp_path / "runs/birds-my-parts/results.csv")
    assert (row["stream"], row["acc"]) == ("birds+my parts", "100.0")
    words = " ".join(ended.out.split())
    assert "method birds my parts" in words
    assert "independent 100.00 100.00" in words


def test_data_lists_the_classes_and_draws_them(tmp_path, sources):
    ended = command("data", *sources, "--out", "sheet.png")
    assert "Experience 1: my parts" in ended.out
    assert "0 8 2 green" in " ".join(ended.out.split())
    with Image.open(tmp_path / "sheet.png") as sheet:
        assert sheet.width > 500


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "mfkt", "--data-root", "nowhere"], "kmnist"),
        (["run", "none.toml"], "No such file"),
        (["run", "--seeds", "0,x"], "seeds.1: 'x' is not allowed"),
        (["run", "--lr", "-1", "--epochs", "0"], "2 problems"),
        (["run", "--device", "gpu"], "give auto, cpu, mps or cuda:N"),
        (["run", "mfkt", "--source", "a"], "give one of the two"),
        (["run", "--methods", "zebra"], "use one of adaptcl"),
        (["run", "split-flowers"], "use one of"),
        (["data", "pax"], "there is no stream 'pax'"),
        (["inspect", "none.safetensors"], "none.safetensors"),
    ],
)
def test_bad_input_gets_a_message(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    ended = command(*arguments)
    assert ended.status == 2
    assert message in ended.err
    assert not list(tmp_path.iterdir())


def test_flags_pick_from_a_protocol_and_replace_its_settings(tmp_path):
    methods = 'methods = ["lwf", {name = "ewc", label = "E", epochs = 7, lr = 0.1}]'
    run(tmp_path, TINY + STREAM + MODEL + methods, "--methods", "E", "--epochs", 1)
    (only,) = load_runs(tmp_path / "out")
    settings = only.result.cell.settings
    assert (only.group.method, settings.epochs, settings.lr) == ("E", 1, 0.1)
    assert only.study.startswith("study~")


def test_inspect_shows_a_saved_model(tmp_path):
    benchmark = named_benchmark("digits", image_size=8, train_limit=64)
    net = MLP(16, image_size=8)
    optimizer = torch.optim.Adam(net.parameters())
    strategy = IsolatedPackNet(model=net, optimizer=optimizer, rate=0.5, train_epochs=2)
    strategy.train(benchmark.train_stream[:2])
    strategy.model.save(tmp_path / "m.safetensors")
    shown = " ".join(command("inspect", tmp_path / "m.safetensors").out.split())
    assert "1 1 832 25.0% 1,664" in shown
    assert "75.0% of 3,328 shared weights" in shown


def test_list_names_streams_models_and_methods():
    names = [line.split()[0] for line in command("list").out.splitlines()]
    order = ["grapa-plus", "Baselines", "packnet", "Ablations", "grapa-bisection"]
    assert [name for name in names if name in order] == order
    assert {"mfkt-r2", "cnn8"} <= set(names)


@pytest.mark.parametrize("name", ["learn", "run"])
def test_help_keeps_the_options_of_ray_apart(name):
    usual, ray = command(name, "--help").out.split("Options of Ray:")
    assert "--ray-address" in ray and "--retries" in ray
    assert "--jobs" in usual and "Arguments:" in usual and "--retries" not in usual


@pytest.mark.parametrize(
    ("cuda", "mps", "device"),
    [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")],
)
def test_auto_takes_an_accelerator_where_there_is_one(monkeypatch, cuda, mps, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert choose_device("auto") == device


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_commands_finish_under_a_narrow_encoding(tmp_path, sources, encoding):
    (tmp_path / "birds/red").rename(tmp_path / "birds/赤")
    listed = command("data", *sources, "--out", "s.png", encoding=encoding)
    assert listed.status == 0
    assert r"\u8d64" in listed.out
    text = TINY + STREAM + MODEL + "seeds = [0, 1]\n"
    method = 'methods = [{name = "naive", label = "赤", shared_head = true}]'
    (tmp_path / "s.toml").write_text(text + method, encoding="utf-8")
    ended = command("run", "s.toml", "--jobs", 1, "--no-report", encoding=encoding)
    assert ended.status == 0
    assert re.search(r"\\u8d64[ |]+[\d.]+ \+/- [\d.]+[ |]+-\d", ended.out)
    assert rows("runs/s/results.csv")[0]["method"] == "赤"


@pytest.mark.skipif(sys.platform != "linux", reason="needs any bytes in a file's name")
def test_a_latin_1_folder_name_reaches_the_report(tmp_path, sources):
    name = os.fsdecode(b"caf\xe9")
    (tmp_path / "birds/red").rename(tmp_path / "birds" / name)
    (tmp_path / "birds").rename(tmp_path / name)
    flags = ["--methods", "naive", "--model", "mlp", "--epochs", 1, "--jobs", 1]
    ended = command("run", "--source", name, *flags, "--out", name + "s")
    assert ended.status == 0, ended.err
    (only,) = load_runs(name + "s")
    assert only.group.stream == only.result.experiences[0] == r"caf\udce9"
    assert rb"caf\udce9" in (tmp_path / f"{name}s/report.html").read_bytes()


def test_a_tilde_is_expanded_in_every_path(tmp_path, monkeypatch):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "home").mkdir()
    (tmp_path / "home/s.toml").write_text(TINY + STREAM + MODEL + 'methods = ["naive"]')
    assert command("run", "~/s.toml", "--out=~/out", "--no-report").status == 0
    assert len(load_runs("~/out")) == 1
    assert os.listdir(tmp_path) == ["home"]


@pytest.mark.slow
def test_the_demo_needs_no_stream_method_or_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert command("run", "--jobs", 1, "--train-limit", 400).status == 0
    table = {row["method"]: row for row in rows("runs/digits/results.csv")}
    assert float(table["grapa"]["bwt"]) == 0
    assert float(table["grapa"]["acc"]) > float(table["naive"]["acc"]) + 10
    assert (tmp_path / "runs/digits/report.html").stat().st_size > 100_000
