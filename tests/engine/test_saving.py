"""Files: the model, a run, and what can go wrong with them."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from avalanche.training.plugins import LRSchedulerPlugin
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from avalanche_isolation import (
    GRAPA,
    AdaptCL,
    GRAPAPlus,
    IsolatedModel,
    IsolationError,
    RoutedAdaptCL,
)
from avalanche_isolation.benchmarks import named_benchmark
from avalanche_isolation.engine.state import read_usage
from avalanche_isolation.subnets.io import files
from avalanche_isolation.training import WSN, GrowBrain
from tests import helpers as h
from tests.engine.samples import make

SAMPLES = Path(__file__).parent / "samples"


def other_cnn():
    net = h.cnn()
    for parameter in net.parameters():
        torch.nn.init.normal_(parameter)
    net[8] = torch.nn.Linear(32, 11)
    return net


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "modèle 1.safetensors"
    model = h.trained(h.toy()).model
    model.save(path)
    return model, path


@pytest.mark.parametrize("method", [GRAPAPlus, AdaptCL, GrowBrain])
@pytest.mark.parametrize("through", ["file", "state_dict"])
def test_a_model_comes_back_whole(method, through, tmp_path):
    benchmark = h.toy(count=32)
    model = h.trained(benchmark, method=method).model
    fresh = h.cnn() if method is AdaptCL else other_cnn()  # Its head is shared.
    if through == "file":
        model.save(tmp_path / "model")
        loaded = IsolatedModel.load(tmp_path / "model", fresh)
    else:
        torch.save(model.state_dict(), tmp_path / "state")
        loaded = IsolatedModel(fresh)
        loaded.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
    x = torch.randn(30, *h.IMAGE)
    assert h.same_logits(model, loaded, benchmark)
    assert torch.equal(model(x), loaded(x))
    assert loaded.usage() == model.usage()
    for name, owners in model.ownership().items():
        assert torch.equal(loaded.ownership()[name], owners)


def test_the_file_keeps_class_names_and_preprocessing(tmp_path):
    benchmark = named_benchmark("digits", train_limit=64, test_limit=16)
    h.trained(benchmark, h.mlp(3072, 8), train_epochs=1).model.save(tmp_path / "model")
    loaded = IsolatedModel.load(tmp_path / "model", h.mlp(3072, 8))
    assert list(loaded.class_names.values()) == list(benchmark.info.class_names)
    assert loaded.preprocessing == benchmark.info.preprocessing
    assert read_usage(tmp_path / "model") == loaded.usage()


def test_the_file_has_the_permissions_of_any_other(saved):
    saved[1].with_name("other").touch()
    assert saved[1].stat().st_mode == saved[1].with_name("other").stat().st_mode


def newer(source, target):
    with safe_open(source, "pt") as file:
        save_file(load_file(source), target, file.metadata() | {"version": "99"})


def flipped(source, target):
    data = bytearray(source.read_bytes())
    data[-5000] ^= 1
    target.write_bytes(data)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s, t: t.write_bytes(s.read_bytes()[:-9]), "truncated"),
        (lambda s, t: t.write_bytes(b""), "truncated"),
        (lambda s, t: torch.save({}, t), "no safetensors file"),
        (lambda s, t: save_file({"w": torch.ones(1)}, t), "not saved by"),
        (lambda s, t: None, "no such file"),
        (flipped, "checksum"),
        (newer, "version is 99.*upgrade"),
    ],
)
def test_a_bad_file_names_its_cause(saved, spoil, message, tmp_path):
    spoil(saved[1], tmp_path / "bad")
    with pytest.raises(IsolationError, match=message):
        IsolatedModel.load(tmp_path / "bad", h.cnn())


def test_another_architecture_leaves_the_target_untouched(saved):
    net = h.cnn()
    net[5] = torch.nn.Linear(100, 32)
    target = IsolatedModel(net)
    before = {name: tensor.clone() for name, tensor in target.state_dict().items()}
    message = r"5\.weight has shape \(32, 192\) there and \(32, 100\)"
    with pytest.raises(IsolationError, match=message):
        IsolatedModel.load(saved[1], net)
    with pytest.raises(IsolationError, match=message):
        target.load_state_dict(saved[0].state_dict())
    assert all(torch.equal(t, before[name]) for name, t in target.state_dict().items())


def scheduled(method, net):
    optimizer = h.adam(net)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4, 7], 0.5)
    plugin = LRSchedulerPlugin(scheduler, reset_scheduler=False, reset_lr=False)
    return h.make(method, net, lambda _: optimizer, plugins=[plugin])


RESUMED = [GRAPA, GRAPAPlus, RoutedAdaptCL, AdaptCL, WSN]


def resume_all(folder):
    for method in RESUMED:
        net = h.cnn()
        torch.nn.init.normal_(net[5].weight)
        torch.manual_seed(99)
        strategy = scheduled(method, net)
        strategy.restore(Path(folder, f"{method.__name__}-half"))
        strategy.train(h.toy().train_stream[strategy.clock.train_exp_counter :])
        strategy.save(Path(folder, f"{method.__name__}-resumed"))


@pytest.mark.slow
def test_a_run_resumed_in_a_new_process_is_bit_identical(tmp_path):
    for method in RESUMED:
        strategy = scheduled(method, h.cnn())
        strategy.train(h.toy().train_stream[0])
        strategy.save(tmp_path / f"{method.__name__}-half")
        strategy.train(h.toy().train_stream[1:])
        strategy.save(tmp_path / f"{method.__name__}-whole")
    code = f"from {__name__} import resume_all; resume_all({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=SAMPLES.parents[2])
    for method in RESUMED:
        whole, resumed = (
            files.flatten(files.read(tmp_path / f"{method.__name__}-{kind}"))
            for kind in ("whole", "resumed")
        )
        assert whole[0] == resumed[0]
        assert all(torch.equal(t, resumed[1][key]) for key, t in whole[1].items())


def test_a_runs_file_does_not_grow_with_the_data(tmp_path):
    for count in 128, 512:  # Fewer samples would give a route fewer axes.
        benchmark = h.two_tasks(count=count, labels=[0, 0])  # With the large router.
        h.trained(benchmark, method=GRAPA).save(tmp_path / str(count))
    sizes = [(tmp_path / name).stat().st_size for name in ("128", "512")]
    assert abs(sizes[0] - sizes[1]) < 2000  # The number of probes differs.


def test_restore_refuses_another_method_or_a_bare_model(saved, tmp_path):
    h.trained(h.two_tasks()).save(tmp_path / "run")
    strategy = h.make(GRAPA, h.cnn())
    with pytest.raises(IsolationError, match="run with ReuseAll, FixedRate, Adam"):
        strategy.restore(tmp_path / "run")
    with pytest.raises(IsolationError, match=r"IsolatedModel\.load"):
        strategy.restore(saved[1])
    assert (strategy.model.subnetworks, strategy.clock.train_exp_counter) == ({}, 0)


def save_for_ever(models, path):
    while True:
        for model in models:
            model.save(path)


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_a_killed_save_leaves_the_old_file_or_the_new_one(saved, tmp_path):
    path, smaller = tmp_path / "model", IsolatedModel.load(saved[1], h.cnn())
    smaller.forget(1)
    smaller.save(path)
    for delay in range(12):
        process = multiprocessing.get_context("fork").Process(
            target=save_for_ever, args=([saved[0], smaller], path)
        )
        process.start()
        time.sleep(0.02 + 0.003 * delay)
        os.kill(process.pid, signal.SIGKILL)
        process.join()
        assert process.exitcode == -signal.SIGKILL
        assert list(IsolatedModel.load(path, h.cnn()).subnetworks) in (
            [0, 2],
            [0, 1, 2],
        )


def test_a_file_of_format_version_1_opens_whole():
    expected = json.loads((SAMPLES / "run-v1.json").read_text())
    strategy = make.strategy()
    strategy.restore(SAMPLES / "run-v1.safetensors")
    for key, values in make.answers(strategy.model).items():
        torch.testing.assert_close(
            torch.tensor(values), torch.tensor(expected[key]), rtol=1e-3, atol=1e-3
        )
    assert [record.subnetwork for record in strategy.records] == [0, 1, 2]
    strategy.train(make.benchmark().train_stream[0])
    assert strategy.model.subnetworks == {1: 1, 2: 2, 3: 0}


def test_a_file_for_prediction_holds_no_free_weight(tmp_path):
    benchmark = h.toy(count=32)
    strategy = h.make(GRAPAPlus, h.mlp(width=64), budget=0.35, router=False)
    strategy.train(benchmark.train_stream[:2])
    model = strategy.model
    model.save(tmp_path / "whole")
    model.save(tmp_path / "small", free_weights=False)
    free = sum(int((owner == -1).sum()) for owner in model.ownership().values())
    sizes = [
        sum(t.nbytes for t in load_file(tmp_path / n).values())
        for n in ("whole", "small")
    ]
    assert sizes[0] - sizes[1] == 4 * free > 0.6 * sizes[0]
    loaded = IsolatedModel.load(tmp_path / "small", h.mlp(width=64))
    h.make(GRAPAPlus, loaded, train_epochs=9).train(benchmark.train_stream[2])
    assert h.same_logits(loaded, model, benchmark, [0, 1])
    assert h.accuracy(loaded, benchmark, 2) > 0.9


def test_votes_do_not_grow_the_header(tmp_path):
    strategy, sizes = h.trained(h.two_tasks(count=32), h.mlp(), GRAPA), []
    for _ in range(2):
        strategy.save(tmp_path / "run")
        sizes.append(int.from_bytes((tmp_path / "run").read_bytes()[:8], "little"))
        strategy.records[1].votes *= 1000
    assert sizes[1] < sizes[0] + 500


def test_a_path_may_start_with_a_tilde(saved, tmp_path, monkeypatch):
    for variable in "HOME", "USERPROFILE":
        monkeypatch.setenv(variable, str(tmp_path))
    saved[0].save("~/model")
    assert (tmp_path / "model").is_file()
    assert IsolatedModel.load("~/model", h.cnn()).subnetworks == saved[0].subnetworks


def test_a_task_file_of_a_model_folder_is_called_so():
    folder = Path(__file__).parents[1] / "formats" / "v2" / "transformers-4.45"
    with pytest.raises(IsolationError, match=r"one file of a model folder.*Learner"):
        IsolatedModel.load(next(folder.glob("folder/tasks/*")), h.mlp())
