"""Predicting from a model folder, against code that is written for one model.

All times are processor times, of every thread. The base is a published ResNet-18, at
64 px: the smaller the network's share of the work, the more all else shows.
"""

from __future__ import annotations

import csv
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from PIL import Image

from avalanche_isolation import Learner
from avalanche_isolation.cli.app import app
from avalanche_isolation.learner.folder.model_folder import ModelFolder
from avalanche_isolation.learner.folder.tasks import TaskFiles
from benchmarks.speed.timing import Ratios

_BASE, _SIZE, _TASK = "timm/resnet18.a1_in1k", 64, "pacs_sketch"
_LOADING = f"import timm; timm.create_model('hf-hub:{_BASE}', pretrained=True)"


def _seconds(work: Callable[[], object]) -> float:
    def clock() -> float:
        return time.process_time() + sum(
            resource.getrusage(resource.RUSAGE_CHILDREN)[:2]
        )

    start = clock()
    work()
    return clock() - start


def _ratios(
    ours: Callable[[], object], theirs: Callable[[], object], repeats: int
) -> list[float]:
    return [_seconds(ours) / _seconds(theirs) for _ in range(repeats)]


@torch.inference_mode()
def _by_hand(photos: Path, out: Path) -> None:
    import timm

    model = timm.create_model(f"hf-hub:{_BASE}", pretrained=True, num_classes=7).eval()
    rule = timm.data.resolve_model_data_config(model) | {"input_size": _SIZE}
    transform, paths = timm.data.create_transform(**rule), sorted(photos.rglob("*.jpg"))
    with open(out, "w", newline="") as file:
        for start in range(0, len(paths), 32):
            some = paths[start : start + 32]
            x = torch.stack([transform(Image.open(p).convert("RGB")) for p in some])
            best = (part.tolist() for part in model(x).softmax(1).max(1))
            csv.writer(file).writerows(zip(some, *best, strict=True))


def _python(*arguments: object) -> None:
    quiet = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, arguments)]
    subprocess.run(command, env=quiet, check=True, stdout=subprocess.DEVNULL)


def _with_copies(one: Path, many: Path, count: int) -> None:
    """Repeat the task under other names. A copy costs what another task would."""
    Learner(many, device="cpu").merge(one)
    folder = ModelFolder(many)
    manifest = folder.manifest()
    trees = TaskFiles.read(many, manifest, [_TASK], [_TASK]).trees
    for name in map(str, range(1, count)):
        manifest = manifest.with_task(name, manifest.tasks[_TASK])
    with folder.locked():
        folder.commit(manifest, trees.values())


def folders(data_root: str) -> Ratios:
    """Many photos, the first answer, and a folder of many tasks."""
    photos = Path(data_root, "photos", "caltech101", "train")
    photo = min(photos.rglob("*.jpg"))
    with tempfile.TemporaryDirectory() as name:
        one, many, out = (Path(name, each) for each in ("one", "many", "out.csv"))
        Learner(one, device="cpu").learn(
            Path(data_root, "photos", _TASK),
            backbone=_BASE,
            image_size=_SIZE,
            train_limit=210,
        )
        _with_copies(one, many, 100)
        flags = ["--device", "cpu", "--out", str(out)]
        told = ["predict", str(one), str(photos), "--task", _TASK, *flags]
        bulk = _ratios(
            lambda: app(told, standalone_mode=False), lambda: _by_hand(photos, out), 3
        )
        program = ["-m", "avalanche_isolation", "predict"]
        starts = [
            ["-c", _LOADING],
            *([*program, f, photo, *flags] for f in (one, many)),
        ]
        times = [[_seconds(partial(_python, *s)) for s in starts] for _ in range(3)]

        def opening(task: str | None) -> list[float]:
            def first_answer(folder: Path) -> object:
                return Learner(folder, device="cpu").predict(photo, task=task)

            return _ratios(partial(first_answer, many), partial(first_answer, one), 5)

        return {
            "`predict --task` on 2,000 photos / a loop written by hand": bulk,
            "start to first answer / importing timm and loading the base": [
                ours / bare for bare, ours, _ in times
            ],
            "the same with 100 tasks / one task": [b / a for _, a, b in times],
            "that without the imports / one task": opening(None),
            "that with `--task` / one task": opening(_TASK),
        }
