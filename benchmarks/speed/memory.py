"""Peak resident memory above the level after imports, in a new process. Linux only."""

from __future__ import annotations

import multiprocessing
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from avalanche.training import Naive

from avalanche_isolation import GRAPA, GRAPAPlus, IsolatedModel
from avalanche_isolation.benchmarks import named_benchmark
from avalanche_isolation.models import ResNet18
from avalanche_isolation.training import IsolatedPackNet
from benchmarks.speed.rivals import BATCH, Method, build
from benchmarks.speed.timing import Ratios

_MEASURED = (4, 40)


def megabytes(field: str) -> float:
    """A figure of this process's status, such as ``VmRSS``."""
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024


def _stream(data_root: str, images: int) -> Any:
    options = {"n_experiences": _MEASURED[-1], "train_limit": images, "test_limit": 10}
    return named_benchmark("permuted-mnist", data_root=data_root, **options)


def _fill(data_root: str, folder: Path) -> None:
    """Save the model as it is two tasks before each measured one.

    A cheap method learns these from ten images each, and leaves as much as any: a
    mask, private state and a route.
    """
    options = {"rate": 0.98, "post_prune_epochs": 0}
    strategy = build(IsolatedPackNet, ResNet18(in_channels=1), **options)
    for done, experience in enumerate(_stream(data_root, 10).train_stream[:-2], 1):
        strategy.train(experience)
        if done + 2 in _MEASURED:
            strategy.model.save(folder / str(done + 2))


def _peak(method: Method, task: int, data_root: str, folder: Path) -> float:
    """The peak while the method learns two tasks, and evaluates all after each."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    streams = _stream(data_root, 10), _stream(data_root, 2 * BATCH)
    level, net = megabytes("VmRSS"), ResNet18(in_channels=1)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    if method is not Naive:
        net = IsolatedModel.load(folder / str(task), net)
    strategy = build(method, net, eval_mb_size=BATCH)
    for count, benchmark in enumerate(streams, task - 1):
        strategy.train(benchmark.train_stream[count - 1])
        strategy.eval(benchmark.test_stream[:count])
    return megabytes("VmHWM") - level


def peak(data_root: str) -> Ratios:
    """ResNet-18 at its full width, on Permuted MNIST."""
    spawn, ratios = multiprocessing.get_context("spawn"), {}
    with tempfile.TemporaryDirectory() as name, spawn.Pool(1, None, (), 1) as pool:
        places = data_root, Path(name)
        _fill(*places)
        for task in _MEASURED:
            theirs = pool.apply(_peak, (Naive, task, *places))
            for method in GRAPA, GRAPAPlus:
                ours = pool.apply(_peak, (method, task, *places))
                ratios[f"memory, {method.__name__}, task {task}"] = [ours / theirs]
    return ratios
