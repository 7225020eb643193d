"""Model folders on bases of transformers, with masks and a task that was learned twice.

``make.py`` writes them, with the other samples of a version.
"""

import json
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

from avalanche_isolation import Learner
from tests.formats import bases

BASES = ["dinov2", "sentences", "bert"]
CLASSES = {"small": ["ant", "bee", "cat"], "large": ["dog", "elk"]}


def source(base, folder, name, classes, seed=0):
    if base == "dinov2":
        return bases.pictures(folder / name, classes, seed=seed)
    return bases.table(folder / f"{name}.csv", classes, seed=seed)


def inputs(base):
    """Samples of every class, a foreign input, and some that 0.2.0 cut or cropped."""
    names = [*CLASSES["small"], *CLASSES["large"]]
    if base != "dinov2":
        long = " ".join(["ant"] * 130 + ["elk"] * 100)
        return [*(text for text, _ in bases.texts(names, 2, seed=9)), "zebra", long]
    random = np.random.RandomState(9)
    square = [bases.picture(name, random) for name in names * 2]
    wide, tall = (bases.picture("ant", random, *size) for size in [(16, 64), (48, 20)])
    return [*square, square[0].point(lambda value: 255), wide, tall]


def answers(learner, base):
    """The task, label, probability and unknown flag: routed, and in each task."""
    return {
        task or "routed": [
            [found.task, found.label, found.probability, found.unknown]
            for found in learner.predict(inputs(base), task=task, unknown=True)
        ]
        for task in (None, *CLASSES)
    }


def write(out):
    from avalanche_isolation.learner.learn import training

    expected = {}
    for base in BASES:
        learner = Learner(out / base, device="cpu")
        with (
            tempfile.TemporaryDirectory() as data,
            # So the tasks keep large masks, though on a random base they gain little.
            mock.patch.object(
                training,
                "Graft",
                partial(training.Graft, budget=0.3),
            ),
            mock.patch("avalanche_isolation.reuse.grafting._MARGIN", -9),
            mock.patch("avalanche_isolation.reuse.grafting._SOLVED", -1),
            mock.patch("avalanche_isolation.reuse.grafting._HARDEST", 1),
        ):
            new = partial(source, base, Path(data))
            learner.learn(
                new("small", ["ant", "bee"]), backbone=bases.FOLDER / base, epochs=5
            )
            learner.learn(new("more", ["bee", "cat"], seed=1), task="small")
            learner.learn(new("large", CLASSES["large"]), epochs=5)
        expected[base] = answers(learner, base)
    (out / "pretrained.json").write_text(json.dumps(expected) + "\n")
