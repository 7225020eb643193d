"""Whole calls of ``Learner``: what a mask gains, and what learning and predicting cost.

Times are processor times, with the libraries imported and the backbone on disk.
"""

from __future__ import annotations

import math
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

from avalanche_isolation import Learner
from avalanche_isolation.learner.folder.model_folder import ModelFolder
from avalanche_isolation.learner.learn import growing
from benchmarks.growing.data import TEXT, pairs
from benchmarks.growing.fits import Rows

_RESNET = {"backbone": "timm/resnet18.a1_in1k", "image_size": 64}


def seconds(work: Callable[[], Any]) -> float:
    """The processor time that a call takes."""
    start = time.process_time()
    work()
    return time.process_time() - start


def _bytes(folder: Path) -> int:
    """Those of all tasks, without the copy for undoing."""
    manifest = (model := ModelFolder(folder)).manifest()
    memories = [name for task in manifest.tasks for name in manifest.memory_files(task)]
    return model.size(*manifest.task_files(*manifest.tasks), *memories)


def masks(root: Path) -> Rows:
    """The default, beside the same call where no mask is tried."""
    yield ["task", "backbone", "without a mask", "by default", "time, against without"]
    for name, title, train, test, options in [
        ("KMNIST", "ResNet-18", "kmnist.npz/train", "kmnist.npz/test", _RESNET),
        (
            "PACS sketches",
            "ResNet-18",
            "photos/pacs_sketch/train",
            "photos/pacs_sketch/test",
            _RESNET,
        ),
        ("SST-2", "MiniLM", "text/sst2/train.csv", "text/sst2/test.csv", {}),
    ]:
        samples, found, times = pairs(root / train, 1000), [], []
        for limit in math.inf, growing._ERROR_FOR_A_MASK:
            with (
                tempfile.TemporaryDirectory() as folder,
                mock.patch.object(growing, "_ERROR_FOR_A_MASK", limit),
            ):
                learner = Learner(folder, device="cpu")
                times.append(
                    seconds(partial(learner.learn, samples, task="t", **options))
                )
                (scored,) = learner.evaluate(pairs(root / test, 1000))
                found.append(f"{100 * scored.accuracy:.1f}")
        yield [name, title, *found, f"{times[1] / times[0]:.0f}"]


def costs(root: Path) -> Rows:
    """On CLINC150's ten samples a class, against sentence-transformers."""
    from sentence_transformers import SentenceTransformer

    yield ["what", "against", "ratio"]
    samples = pairs(root / "intents/clinc150-few/10-shot.csv")
    new = [text for text, _ in pairs(root / "intents/clinc150-few/test.csv", 1000)]
    library = SentenceTransformer(TEXT, device="cpu")

    def ratio(
        ours: Callable[[], Any], theirs: Callable[[], Any], repeats: int = 3
    ) -> str:
        return f"{median(seconds(ours) / seconds(theirs) for _ in range(repeats)):.2f}"

    with tempfile.TemporaryDirectory() as name:
        folders = {kind: Path(name, kind) for kind in ("once", "steps", "many")}
        once, steps, many = (Learner(f, device="cpu") for f in folders.values())
        for step in range(20):
            steps.learn(samples[step::20], task="t")
        learn = partial(once.learn, samples, task="t", replace=True)
        learn()
        embed = partial(library.encode, [text for text, _ in samples])
        yield ["learning 1,500 texts", "embedding them", ratio(learn, embed)]
        labels = sorted({label for _, label in samples})
        for task in range(100):
            own = [(x, y) for x, y in samples if y in labels[task : task + 2]]
            many.learn(own, task=str(task))
        for learner in once, steps, many:
            learner.predict(new[:2])
        embed, predict = partial(library.encode, new), partial(once.predict, new)
        yield ["predicting 1,000 texts", "embedding them", ratio(predict, embed)]
        yield [
            "the same among 100 tasks",
            "embedding them",
            ratio(partial(many.predict, new), embed),
        ]
        yield [
            "the same after 20 steps",
            "learning at once",
            ratio(partial(steps.predict, new), predict),
        ]
        size, base = (
            _bytes(folders["once"]),
            sum(p.nbytes for p in library.parameters()),
        )
        yield [
            "bytes after 20 steps",
            "learning at once",
            f"{_bytes(folders['steps']) / size:.2f}",
        ]
        yield ["bytes of these 150 classes", "the backbone", f"{size / base:.3f}"]
