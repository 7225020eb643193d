"""The protocols of published tables on intents, on their own splits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from benchmarks.growing.data import TEXT, Embedded, embedded, pairs
from benchmarks.growing.fits import Rows, accuracy, learned, regression

BART, MPNET = "facebook/bart-base", "sentence-transformers/all-mpnet-base-v2"
_TASKS = {"banking77": 7, "clinc150": 10}
# KLDA's settings: its random features, the RBF kernel's gamma, and its ensemble.
_WIDTH, _GAMMA, _MEMBERS = 5000, 1e-4, 5


def _lda(train: Tensor, classes: Tensor, test: Tensor) -> Tensor:
    """Minus the Mahalanobis distances under the pooled scatter, up to a constant."""
    counts = classes.bincount()[:, None]
    means = (
        train.new_zeros(len(counts), train.shape[1]).index_add(0, classes, train)
        / counts
    )
    residuals, centre = train - means[classes], means.mean(0)
    scatter = (residuals.T @ residuals).double()
    scatter.diagonal().add_(1e-4 * scatter.diagonal().mean())  # For its pseudoinverse.
    weights = torch.linalg.solve(scatter, (means - centre).T.double()).float()
    return 2 * (test - centre) @ weights - ((means - centre) * weights.T).sum(1)


def _klda(train: Embedded, test: Embedded, seed: int) -> Tensor:
    """LDA on random Fourier features. Its statistics do not depend on the tasks."""
    generator = torch.manual_seed(seed)
    frequencies = torch.randn(
        train.raw.shape[1], _WIDTH, generator=generator
    ) * math.sqrt(2 * _GAMMA)
    phases = 2 * math.pi * torch.rand(_WIDTH, generator=generator)
    x, new = ((part.raw @ frequencies + phases).cos() for part in (train, test))
    return _lda(x, train.classes, new)


def _percent(outputs: Sequence[Tensor], test: Embedded) -> float:
    right = [(output.argmax(1) == test.classes).float().mean() for output in outputs]
    return 100 * fmean(map(float, right))


def class_incremental(root: Path) -> Rows:
    """KLDA's splits, with the classes in a random order and no replay."""
    yield ["method", "backbone", "Banking77", "CLINC150"]
    found: dict[tuple[str, str], list[float]] = {}
    for name, tasks in _TASKS.items():
        parts = [
            pairs(root / f"intents/{name}-klda/{p}.csv") for p in ("train", "test")
        ]
        train, test = embedded(BART, *parts)
        members = [_klda(train, test, seed) for seed in range(_MEMBERS)]
        scores = {
            ("LDA", "BART-base"): _percent(
                [_lda(train.raw, train.classes, test.raw)], test
            ),
            ("KLDA", "BART-base"): _percent(members, test),
            ("five of KLDA", "BART-base"): _percent(
                [sum(m.softmax(1) for m in members)], test
            ),
        }
        ranks = torch.randperm(
            int(train.classes.max()) + 1, generator=torch.manual_seed(0)
        )
        steps = [ranks[train.classes] % tasks == task for task in range(tasks)]
        for title, backbone in ("BART-base", BART), ("MiniLM", TEXT):
            train, test = embedded(backbone, *parts)
            scores["ours", title] = accuracy(learned(train, steps), test)
        for key, score in scores.items():
            found.setdefault(key, []).append(score)
    yield from ([*key, *(f"{s:.1f}" for s in each)] for key, each in found.items())


def few_shots(root: Path) -> Rows:
    """The usual draws of 5 and 10 samples a class, and the official test sets."""
    yield ["method", "backbone", "Banking77, 5", "10", "CLINC150, 5", "10"]
    for title, backbone in ("MiniLM", TEXT), ("mpnet-base", MPNET):
        ours, theirs = [], []
        for name in _TASKS:
            for count in 5, 10:
                files = f"{count}-shot", "test"
                parts = [pairs(root / f"intents/{name}-few/{f}.csv") for f in files]
                parts.append(pairs(root / f"intents/{name}-few/valid.csv", 500))
                train, test, valid = embedded(backbone, *parts)
                ours.append(f"{accuracy(learned(train), test):.1f}")
                theirs.append(f"{regression(train, valid, test):.1f}")
        yield ["logistic regression", title, *theirs]
        yield ["ours", title, *ours]
