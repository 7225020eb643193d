"""SetFit and adaptive-classifier, on the same backbone and samples."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from avalanche_isolation import Learner
from benchmarks.growing.data import TEXT, Pairs, pairs
from benchmarks.growing.fits import Rows

_CLASSES = 11  # Every seventh of Banking77's. SetFit takes long on more.
_Predict = Callable[[list[str]], list[str]]


def _ours(train: Pairs, folder: str) -> _Predict:
    (learner := Learner(folder, device="cpu")).learn(train, task="t")
    return lambda texts: [str(row.label) for row in learner.predict(texts)]


def _setfit(train: Pairs, folder: str) -> _Predict:
    """With its paper's 20 pairs of each kind a sample, and otherwise its defaults."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    model = SetFitModel.from_pretrained(TEXT, device="cpu")
    data = Dataset.from_list([{"text": x, "label": y} for x, y in train])
    quiet = {"report_to": "none", "save_strategy": "no", "show_progress_bar": False}
    arguments = TrainingArguments(folder, num_iterations=20, **quiet)
    Trainer(model, arguments, data).train()
    return lambda texts: list(model.predict(texts))


def _adaptive(train: Pairs, folder: str) -> _Predict:
    from adaptive_classifier import AdaptiveClassifier

    model = AdaptiveClassifier(TEXT, device="cpu", use_onnx=False)
    model.add_examples(*map(list, zip(*train, strict=True)))
    return lambda texts: [found[0][0] for found in model.predict_batch(texts)]


def few_shot_libraries(root: Path) -> Rows:
    """Accuracy, and the seconds of learning with the loading of the backbone."""
    yield ["", "5 a class", "seconds", "10 a class", "seconds"]
    parts = [
        pairs(root / f"intents/banking77-few/{n}.csv")
        for n in ("5-shot", "10-shot", "test")
    ]
    labels = sorted({y for _, y in parts[0]})
    *trains, test = (
        [p for p in part if p[1] in labels[:: len(labels) // _CLASSES]]
        for part in parts
    )
    for name, fit in (
        ("ours", _ours),
        ("adaptive-classifier", _adaptive),
        ("SetFit", _setfit),
    ):
        with tempfile.TemporaryDirectory() as folder:
            fit([trains[0][row] for row in (0, 1, -2, -1)], folder)  # It imports.
        cells = []
        for train in trains:
            with tempfile.TemporaryDirectory() as folder:
                start = time.process_time()
                predict = fit(train, folder)
                taken, said = time.process_time() - start, predict([x for x, _ in test])
            right = fmean(a == y for a, (_, y) in zip(said, test, strict=True))
            cells += [f"{100 * right:.1f}", f"{taken:.1f}"]
        yield [name, *cells]
