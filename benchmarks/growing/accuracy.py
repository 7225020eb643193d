"""Accuracy: against a retrained regression, in many steps, and with rare classes."""

from __future__ import annotations

from pathlib import Path
from statistics import fmean

import torch

from benchmarks.growing.data import IMAGES, TEXT, Embedded, embedded, pairs, shots
from benchmarks.growing.fits import Rows, accuracy, learned, regression

#: The backbone, the training and test samples, and the most that are drawn of each.
DATASETS = {
    "Banking77": (
        TEXT,
        "intents/banking77-klda/train.csv",
        "intents/banking77-klda/test.csv",
        None,
    ),
    "CLINC150": (
        TEXT,
        "intents/clinc150-klda/train.csv",
        "intents/clinc150-few/test.csv",
        None,
    ),
    "DBpedia": (TEXT, "text/dbpedia/train.tsv", "text/dbpedia/test.tsv", 1000),
    "AG News": (TEXT, "text/agnews/train.csv", "text/agnews/test.csv", 1000),
    "Caltech-101": (IMAGES, "photos/caltech101/train", "photos/caltech101/test", None),
    "PACS cartoons": (
        IMAGES,
        "photos/pacs_cartoon/train",
        "photos/pacs_cartoon/test",
        None,
    ),
}
_SEEDS, _STEPS = range(3), 20


def dataset(root: Path, name: str) -> list[Embedded]:
    """Its training and its test samples, without test samples that are in both."""
    backbone, *paths, limit = DATASETS[name]
    train, test = (pairs(root / path, limit) for path in paths)
    seen = {x for x, _ in train}
    both = embedded(backbone, train, test)
    return [both[0], both[1].rows(torch.tensor([x not in seen for x, _ in test]))]


def against_regression(root: Path) -> Rows:
    """A fifth of each class tunes the regression, and neither method trains on it."""
    counts = [1, 2, 5, 10]
    yield ["samples a class", *map(str, counts), "all"]
    for name in DATASETS:
        whole, test = dataset(root, name)
        fifth = shots(whole, whole.classes.bincount() // 5, 0)
        pool = whole.rows(~torch.isin(torch.arange(len(whole.classes)), fifth))
        draws = [[pool.rows(shots(pool, n, s)) for s in _SEEDS] for n in counts]
        cells = []
        for trains in *draws, [pool]:
            ours = fmean(accuracy(learned(train), test) for train in trains)
            theirs = fmean(regression(t, whole.rows(fifth), test) for t in trains)
            cells.append(f"{ours:.1f} ({ours - theirs:+.1f})")
        yield [name, *cells]


def in_steps(root: Path) -> Rows:
    """Twenty steps in a random order, against learning at once."""
    yield ["", "at once", "in 20 steps by class", "in 20 steps by rows"]
    for name, count in ("Banking77", 10), ("Banking77", None), ("Caltech-101", None):
        train, test = dataset(root, name)
        train = train.rows(shots(train, count or len(train.classes), 0))
        ranks = torch.randperm(int(train.classes.max()) + 1) % _STEPS
        by_class = [ranks[train.classes] == step for step in range(_STEPS)]
        by_rows = torch.arange(len(train.classes)).tensor_split(_STEPS)
        found = (accuracy(learned(train, s), test) for s in (None, by_class, by_rows))
        yield [f"{name}, {len(train.classes):,} samples", *(f"{a:.1f}" for a in found)]


def rare_classes(root: Path) -> Rows:
    """The accuracy on classes of 10 samples, as the other classes grow to 1,000."""
    yield ["", "beside classes of 10", "beside classes of 1,000"]
    train, test = (pairs(root / f"text/snips/{part}.tsv") for part in ("train", "test"))
    names = sorted({y for _, y in train})
    train = [p for n in names for p in [p for p in train if p[1] == n][:1000]]
    train, test = embedded(TEXT, train, test)
    found: dict[int, list[float]] = {10: [], 1000: []}
    for seed in range(len(names)):  # Each class is one of the three rare ones thrice.
        rare = (seed + torch.tensor([0, 1, 3])) % len(names)
        own = test.rows(torch.isin(test.classes, rare))
        for count, scores in found.items():
            counts = torch.full((len(names),), count).index_fill(0, rare, 10)
            scores.append(
                accuracy(learned(train.rows(shots(train, counts, seed))), own)
            )
    yield [
        "three of SNIPS's seven classes",
        *(f"{fmean(s):.1f}" for s in found.values()),
    ]
