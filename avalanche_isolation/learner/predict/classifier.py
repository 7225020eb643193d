"""Answering a stream of inputs in order, in bounded memory."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, NamedTuple

import torch

from avalanche_isolation._errors import IsolationError
from avalanche_isolation.benchmarks.preparation import alteration, prepared
from avalanche_isolation.engine.predictor import BATCH
from avalanche_isolation.learner.folder.base import Base
from avalanche_isolation.learner.folder.tasks import TaskFiles
from avalanche_isolation.learner.outcomes import Prediction
from avalanche_isolation.learner.predict.inputs import Item
from avalanche_isolation.subnets.batches import Inputs

# The inputs in memory at once. With more, each task's share fills whole batches, and
# texts of one length go together.
_WINDOWS = {"image": 4 * BATCH, "text": 16 * BATCH}


class Batch(NamedTuple):
    """Some items, prepared together.

    :param rows: The position of the item behind each row of ``x``.
    :param errors: Why each other item has no row.
    :param altered: How many texts were cut, or images stretched.
    """

    items: Sequence[Item]
    x: Inputs
    rows: list[int]
    errors: dict[int, str]
    altered: int


class Classifier:
    """Prepares inputs as the training data was, and answers them with some tasks."""

    def __init__(self, files: TaskFiles, base: Base, device: str):
        self.manifest, self.backbone = files.manifest, base.backbone
        self.tasks = files.load(base.network(), device)
        self.tokenizer = base.tokenizer()
        parts = (part for parts in self.manifest.tasks.values() for part in parts)
        depths = sorted({depth for part in parts for depth in part.bit_depths})
        own = {"bit_depths": depths} if self.tokenizer is None else {"tokenizer": ""}
        self._preprocessing = self.manifest.preprocessing | own

    def batches(
        self, items: Iterable[Item], window: int | None = None
    ) -> Iterator[Batch]:
        """Prepare ``window`` items at a time, and at the end warn of altered ones."""
        remaining, altered, total = iter(items), 0, 0
        window = window or _WINDOWS[self.manifest.base.modality]
        while some := list(islice(remaining, window)):
            yield (batch := self.prepare(some))
            altered, total = altered + batch.altered, total + len(batch.rows)
        if altered:
            warnings.warn(alteration(altered, total, self._preprocessing), stacklevel=4)

    def prepare(self, items: Sequence[Item]) -> Batch:
        """Decode images, or tokenize texts and sort them by length."""
        errors = {i: item.error for i, item in enumerate(items) if item.error}
        rows = [i for i in range(len(items)) if i not in errors]
        values = [items[i].value for i in rows]
        if rows and self.tokenizer is not None:
            x, cut = prepared(values, self._preprocessing, tokenizer=self.tokenizer)
            lengths = x.get("attention_mask", x["input_ids"] != 0).sum(1)
            order = lengths.argsort(stable=True)
            x = {key: value[order] for key, value in x.items()}
            return Batch(items, x, [rows[i] for i in order.tolist()], errors, cut)
        # Pillow releases the interpreter's lock while it decodes.
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            images = dict(zip(rows, pool.map(self._decode, values), strict=True))
        errors |= {i: why for i, why in images.items() if isinstance(why, str)}
        rows = [i for i in rows if i not in errors]
        x = torch.cat([images[i][0] for i in rows]) if rows else None
        return Batch(items, x, rows, errors, sum(images[i][1] for i in rows))

    def _decode(self, image: Any) -> Any:
        """A batch of one and whether it was stretched, or else why it is unreadable."""
        try:
            return prepared([image], self._preprocessing)
        except IsolationError as error:
            return error.problems[0].reason.replace(f" {str(image)!r}", "")

    def answer(
        self, batch: Batch, unknown: bool = False, rate: float | None = None
    ) -> list[Prediction]:
        """A prediction for each item.

        :param unknown: Check for inputs that are unlike every task, if the router can.
        :param rate: The share of a task's own inputs that this may flag.
        """
        tasks, (items, x, rows, errors, _) = self.tasks, batch
        found = {i: Prediction(items[i].name, error=why) for i, why in errors.items()}
        if rows:
            tasks.check_routes()
            unknown = unknown and tasks.knows_unknown
            answers = tasks.predictor.predict(x, tasks.choice, unknown, rate)
            usual = answers.familiarity
            values = [None] * len(rows) if usual is None else usual.tolist()
            columns = [*(column.tolist() for column in answers[:3]), values]
            for i, task, output, probability, value in zip(rows, *columns, strict=True):
                flag = None if value is None else value < 0
                name, label = tasks.names[task], tasks.classes[task][output]
                found[i] = Prediction(
                    items[i].name, name, label, probability, flag, None, value
                )
        return [found[i] for i in range(len(items))]
