"""Labelled samples, and what a backbone's head receives of them.

Most groups compare classifiers on the same features. So those are computed once, by the
code that ``learn`` runs, and are kept in ``build/growing``.
"""

from __future__ import annotations

import csv
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from avalanche_isolation.benchmarks.assembly import assemble
from avalanche_isolation.benchmarks.options import Options
from avalanche_isolation.benchmarks.preparation import prepared
from avalanche_isolation.benchmarks.sources.source import digest
from avalanche_isolation.engine.growth import Features, frozen_base, read_features
from avalanche_isolation.learner.learn.options import DEFAULT_BACKBONES
from avalanche_isolation.models import Backbone
from avalanche_isolation.subnets.batches import chunks

TEXT, IMAGES = DEFAULT_BACKBONES["text"], DEFAULT_BACKBONES["image"]
IMAGE_SIZE = 112  # The photos have a shorter side of 96 pixels.
CACHE = Path(__file__).parents[2] / "build" / "growing"

Pairs = list[tuple[Any, str]]


class Embedded(NamedTuple):
    """Samples' features, and the place of each one's class among the sorted names."""

    features: Features
    classes: Tensor

    def rows(self, rows: Tensor) -> Embedded:
        return Embedded(self.features.rows(rows), self.classes[rows])

    @property
    def raw(self) -> Tensor:
        """The features at their own length, as a network's head gets them."""
        return self.features.head * self.features.lengths[:, None]


def pairs(path: Path, limit: int | None = None) -> Pairs:
    """The samples of a table, a folder or an array, or a seeded draw of them."""
    if path.is_dir():
        found: Pairs = [(file, file.parent.name) for file in sorted(path.glob("*/*"))]
    elif path.parent.suffix == ".npz":  # As in kmnist.npz/train.
        arrays = np.load(path.parent)
        x, y = (arrays[f"{name}_{path.name}"][:limit] for name in "xy")
        found = [(Image.fromarray(a), str(b)) for a, b in zip(x, y, strict=True)]
    else:
        with open(path, encoding="utf-8", newline="") as file:
            rows = csv.reader(file, delimiter="\t" if path.suffix == ".tsv" else ",")
            found = [(row[0], row[-1]) for row in list(rows)[1:]]
    chosen = np.random.RandomState(0).permutation(len(found))[:limit]
    return [found[row] for row in sorted(chosen)]


@cache
def _reader(name: str) -> tuple[Any, Any, Any]:
    backbone = Backbone.open(name)
    if backbone.modality == "text":
        rules = {"tokenizer": name, "max_length": backbone.max_length}
        return backbone.classifier(2), rules, backbone.tokenizer()
    options = Options(["digits"], "task", backbone=backbone, image_size=IMAGE_SIZE)
    options.train_limit = options.test_limit = 10
    rules = assemble(options).info.preprocessing
    return backbone.classifier(2, IMAGE_SIZE), rules, None


def features_of(samples: Pairs, name: str) -> Features:
    """Pass the inputs through a backbone, unless that was done before."""
    inputs = [x for x, _ in samples]
    keys = [x.tobytes().hex() if isinstance(x, Image.Image) else str(x) for x in inputs]
    if not (path := CACHE / f"{digest(name, keys)}.pt").exists():
        network, rules, tokenizer = _reader(name)
        order = torch.arange(len(inputs))
        if tokenizer is not None:
            order = torch.tensor(list(map(len, tokenizer(inputs).input_ids))).argsort()
        parts = ([inputs[row] for row in rows] for rows in order.split(32))
        batches = [prepared(part, rules, tokenizer=tokenizer)[0] for part in parts]
        predictor = frozen_base(network, next(chunks(batches[0], 2)))
        found = read_features(predictor, None, None, batches).rows(order.argsort())
        CACHE.mkdir(parents=True, exist_ok=True)
        torch.save(found[:2], path)
    return Features(*torch.load(path), None)


def embedded(name: str, *parts: Pairs) -> list[Embedded]:
    """Each of ``parts``, with the classes of the first."""
    ids = {label: i for i, label in enumerate(sorted({y for _, y in parts[0]}))}
    return [
        Embedded(
            features_of(part, name), torch.tensor([ids.get(y, -1) for _, y in part])
        )
        for part in parts
    ]


def shots(data: Embedded, counts: Any, seed: int) -> Tensor:
    """A draw of so many rows of each class: one number, or one for each."""
    order = torch.randperm(len(data.classes), generator=torch.manual_seed(seed))
    ids = data.classes.unique()
    sizes = torch.as_tensor(counts).expand(len(ids)).tolist()
    own = (order[data.classes[order] == c][:n] for c, n in zip(ids, sizes, strict=True))
    return order[torch.isin(order, torch.cat(list(own)))]
