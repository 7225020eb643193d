"""Whether probabilities, the flag for unknown inputs and the audit can be trusted."""

from __future__ import annotations

import itertools
import random
import tempfile
from pathlib import Path

import torch
from sklearn.metrics import roc_auc_score
from torchmetrics.functional.classification import binary_calibration_error

from avalanche_isolation import Learner
from avalanche_isolation.routing.cosines import Cosines, fit_cosines
from benchmarks.growing.accuracy import dataset
from benchmarks.growing.data import (
    IMAGE_SIZE,
    IMAGES,
    TEXT,
    Embedded,
    Pairs,
    embedded,
    features_of,
    pairs,
    shots,
)
from benchmarks.growing.fits import Rows, learned, probabilities


def _first_classes(data: list[Embedded], count: int) -> list[Embedded]:
    return [part.rows(part.classes < count) for part in data]


def _two_intents_at_once(root: Path) -> list[Embedded]:
    """1,024 classes: each text joins one of 32 intents to one of 32 others."""
    draw, parts = random.Random(0), []
    for name, count in ("klda/train", 5), ("few/test", 2):
        texts: dict[str, list[str]] = {}
        for text, label in pairs(root / f"intents/clinc150-{name}.csv"):
            texts.setdefault(label, []).append(text)
        labels = sorted(texts)
        parts.append(
            [
                (f"{draw.choice(texts[a])}, and {draw.choice(texts[b])}", f"{a} {b}")
                for a, b in itertools.product(labels[:32], labels[32:64])
                for _ in range(count)
            ]
        )
    return embedded(TEXT, *parts)


def probabilities_and_unknowns(root: Path) -> Rows:
    """Means over three draws, where samples are drawn."""
    yield [
        "task",
        "foreign inputs",
        "calibration error",
        "genuine flagged",
        "foreign flagged",
        "AUROC",
    ]
    banking, clinc, caltech = (
        dataset(root, n) for n in ("Banking77", "CLINC150", "Caltech-101")
    )
    foreign = {
        "AG News": dataset(root, "AG News")[1].features.head,
        "out of scope": features_of(
            pairs(root / "intents/clinc150-few/out-of-scope-test.csv"), TEXT
        ).head,
        "cartoons": dataset(root, "PACS cartoons")[1].features.head,
        "KMNIST": features_of(pairs(root / "kmnist.npz/test", 200), IMAGES).head,
    }
    for name, (whole, test), other, count, steps in [
        ("2 intents of 5 samples", _first_classes(banking, 2), "AG News", 5, 1),
        ("Banking77, 5 a class", banking, "AG News", 5, 1),
        ("Banking77, all in 20 steps", banking, "AG News", None, 20),
        ("CLINC150, 5 a class", clinc, "out of scope", 5, 1),
        ("CLINC150, all", clinc, "out of scope", None, 1),
        (
            "1,024 pairs of intents, 5 a class",
            _two_intents_at_once(root),
            "AG News",
            None,
            1,
        ),
        ("4 of Caltech-101, 10 a class", _first_classes(caltech, 4), "cartoons", 10, 1),
        ("Caltech-101, 5 a class", caltech, "KMNIST", 5, 1),
        ("Caltech-101, all in 20 steps", caltech, "cartoons", None, 20),
    ]:
        found = []
        for seed in range(3 if count else 1):
            train = whole.rows(shots(whole, count or len(whole.classes), seed))
            growth = learned(
                train, torch.arange(len(train.classes)).tensor_split(steps)
            )
            sure, said = probabilities(growth, test).max(1)
            error = binary_calibration_error(sure, (said == test.classes).long())
            familiar = Cosines(
                growth.head.means, fit_cosines(growth.head, growth.usual)
            )
            own, others = familiar(test.features.head), familiar(foreign[other])
            area = roc_auc_score(
                [1] * len(own) + [0] * len(others), torch.cat([own, others])
            )
            found.append(
                [error, *((s < 0).float().mean() for s in (own, others)), area]
            )
        forms = "{:.3f}", "{:.1%}", "{:.0%}", "{:.3f}"
        yield [
            name,
            other,
            *map(str.format, forms, torch.tensor(found).mean(0).tolist()),
        ]


def wrong_labels(root: Path) -> Rows:
    """Give 5% of the samples another class, learn them, and audit the same source."""
    yield ["source", "wrong labels", "found among twice as many rows"]
    sources: dict[str, Pairs] = {
        "Banking77, 10 a class": pairs(root / "intents/banking77-few/10-shot.csv"),
        "20 of Caltech-101, 20 a class": pairs(root / "photos/caltech101/train")[-400:],
    }
    for name, samples in sources.items():
        draw, labels = random.Random(0), sorted({y for _, y in samples})
        wrong = {x for x, _ in draw.sample(samples, len(samples) // 20)}
        noisy = [
            (x, draw.choice([n for n in labels if n != y]) if x in wrong else y)
            for x, y in samples
        ]
        size = None if isinstance(samples[0][0], str) else IMAGE_SIZE
        with tempfile.TemporaryDirectory() as folder:
            learner = Learner(folder, device="cpu")
            learner.learn(noisy, task="noisy", image_size=size)
            listed = {row.input for row in learner.audit(noisy)[: 2 * len(wrong)]}
        yield [name, str(len(wrong)), f"{len(listed & wrong) / len(wrong):.0%}"]
