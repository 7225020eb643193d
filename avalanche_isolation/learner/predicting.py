"""Answering a stream of inputs in order, in bounded memory."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import torch

from avalanche_isolation._errors import IsolationError
from avalanche_isolation.benchmarks.preparation import alteration, prepared
from avalanche_isolation.engine.predictor import BATCH
from avalanche_isolation.learner.answering import Answerer
from avalanche_isolation.learner.inputs import Item
from avalanche_isolation.learner.manifest import Manifest
from avalanche_isolation.learner.outcomes import Prediction
from avalanche_isolation.subnets.batches import Inputs

# The inputs in memory at once. With more, each task's share fills whole batches, and
# texts of one length go together.
_WINDOWS = {"image": 4 * BATCH, "text": 16 * BATCH}


class Prepared(NamedTuple):
    """A batch, the item behind each of its rows, and why the other items have none."""

    x: Inputs
    rows: list[int]
    errors: dict[int, str]


class Preparer:
    """Prepares inputs as a model's training data was.

    :param tokenizer: The backbone's, for text.
    """

    def __init__(self, manifest: Manifest, tokenizer: Any):
        parts = (part for parts in manifest.tasks.values() for part in parts)
        depths = sorted({depth for part in parts for depth in part.bit_depths})
        own = {"bit_depths": depths} if tokenizer is None else {"tokenizer": ""}
        self.preprocessing, self.tokenizer = manifest.preprocessing | own, tokenizer
        self.window = _WINDOWS[manifest.base.modality]
        self._altered = self._total = 0

    @contextmanager
    def counting(self) -> Iterator[Preparer]:
        """Give a copy, and warn at the end of the inputs that it cut or stretched."""
        own = copy.copy(self)
        own._altered = own._total = 0
        yield own
        if own._altered:
            said = alteration(own._altered, own._total, self.preprocessing)
            warnings.warn(said, stacklevel=4)

    def __call__(self, items: Sequence[Item]) -> Prepared:
        """Decode images, or tokenize texts and sort them by length."""
        errors = {i: item.error for i, item in enumerate(items) if item.error}
        rows = [i for i in range(len(items)) if i not in errors]
        if not rows:
            return Prepared(None, rows, errors)
        self._total += len(rows)
        if self.tokenizer is not None:
            texts = [items[i].value for i in rows]
            x, cut = prepared(texts, self.preprocessing, tokenizer=self.tokenizer)
            self._altered += cut
            real = x.get("attention_mask", x["input_ids"] != 0)
            order = real.sum(1).argsort(stable=True)
            x = {key: value[order] for key, value in x.items()}
            return Prepared(x, [rows[i] for i in order.tolist()], errors)
        # Pillow releases the interpreter's lock while it decodes.
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            images = dict(
                zip(rows, pool.map(self._image, (items[i] for i in rows)), strict=True)
            )
        errors |= {i: why for i, why in images.items() if isinstance(why, str)}
        rows = [i for i in rows if i not in errors]
        x = torch.cat([images[i][0] for i in rows]) if rows else None
        self._altered += sum(images[i][1] for i in rows)
        return Prepared(x, rows, errors)

    def _image(self, item: Item) -> Any:
        try:
            return prepared([item.value], self.preprocessing)
        except IsolationError as error:
            return error.problems[0].reason.replace(f" {str(item.value)!r}", "")


class Opened(NamedTuple):
    """Some tasks of a model in one of its states, ready for inputs."""

    manifest: Manifest
    preparer: Preparer
    answerer: Answerer


def predictions(
    items: Iterable[Item],
    preparer: Preparer,
    answerer: Answerer,
    unknown: bool,
    window: int | None = None,
) -> Iterator[Prediction]:
    """Yield one prediction for each item."""
    remaining = iter(items)
    with preparer.counting() as counted:
        while some := list(islice(remaining, window or preparer.window)):
            yield from answered(some, counted(some), answerer, unknown)


def answered(
    items: Sequence[Item], batch: Prepared, answerer: Answerer, unknown: bool = False
) -> list[Prediction]:
    """The prediction for each of the items that were prepared together."""
    x, rows, errors = batch
    found = {i: Prediction(items[i].name, error=why) for i, why in errors.items()}
    if rows:
        answers = answerer(x, unknown)
        usual = answers.familiarity
        columns = (
            *(column.tolist() for column in answers[:3]),
            [None] * len(rows) if usual is None else (usual < 0).tolist(),
        )
        for i, task, output, probability, flag in zip(rows, *columns, strict=True):
            name, label = answerer.names[task], answerer.classes[task][output]
            found[i] = Prediction(items[i].name, name, label, probability, flag)
    return [found[i] for i in range(len(items))]
