"""Objectives whose targets are class ids: one for a sample, or one for a pixel."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from avalanche_isolation._errors import Problem, refusal
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.devices import constant
from avalanche_isolation.subnets.heads import ABSENT, pad_outputs, width_of
from avalanche_isolation.subnets.objectives.base import (
    Criterion,
    Tallied,
    is_whole,
    unsuitable,
)

_IGNORED = -100  # PyTorch's own default.
_ROUNDING = 1e-2  # Probabilities in half precision add up to 1 within this.


def on_columns(
    criterion: Any, output: Any, y: Tensor, outputs: tuple[int, ...], ignored: int
) -> tuple[Any, Any, Tensor]:
    """Keep the columns ``outputs``, and renumber the classes from 0 to match.

    A target that is not among them becomes ``ignored``.
    """
    logits, columns = batches.main_output(output), constant(outputs, y.device)
    width, weight = width_of(logits), getattr(criterion, "weight", None)
    if len(outputs) < width:
        output = batches.map_tensors(
            lambda t: t.index_select(1, columns) if t.shape[1:2] == (width,) else t,
            output,
        )
    weighs = isinstance(weight, Tensor) and weight.dim() == 1
    if weighs or getattr(criterion, "ignore_index", ignored) != ignored:
        criterion = copy.deepcopy(criterion)
        criterion.ignore_index = ignored
        if weighs:
            criterion.weight = criterion.weight.to(y.device)[columns]
    if y.is_floating_point():  # Class probabilities.
        return criterion, output, pad_outputs(y, width, 0).index_select(1, columns)
    places = torch.searchsorted(columns, y.contiguous()).clamp(max=len(outputs) - 1)
    return criterion, output, torch.where(columns[places] == y, places, ignored)


def _present(targets: Iterable[Tensor]) -> list[int]:
    return sorted({value for y in targets for value in y.unique().tolist()})


@dataclass(frozen=True)
class Classification(Tallied):
    """One class for each sample. The score is the accuracy.

    Targets are class ids of any numeric type, or rows of class probabilities.
    """

    metric = "accuracy"
    exclusive_classes = targets_are_class_ids = True
    padding = ABSENT

    def criterion(self) -> Criterion:
        return nn.CrossEntropyLoss()

    def _tally(self, output: Tensor, y: Tensor) -> Tensor:
        right = (output.argmax(1) == self.classes(y)).float()
        return torch.stack([right.sum(), right.new_full((), len(right))])

    def _summarise(self, total: Tensor) -> Tensor:
        return total[0] / total[1]

    def chance(self, outputs: int) -> float:
        return 1 / outputs

    def targets(self, y: Tensor) -> Tensor:
        if y.dim() <= 2 and width_of(y) == 1 and is_whole(y):
            return y.long().flatten()
        if y.dim() == 2 and (y >= 0).all() and ((y.sum(1) - 1).abs() < _ROUNDING).all():
            return y.float()
        raise unsuitable(y, "classification", "give one class id for each sample")

    def outputs(self, targets: Iterable[Tensor]) -> Sequence[int]:
        found = _present(map(self.classes, targets))
        if found[0] < 0:
            raise refusal("targets", "a class id is negative", "count from 0")
        return found

    def classes(self, y: Tensor) -> Tensor:
        return y.argmax(1) if y.dim() == 2 else y

    def narrow(
        self, criterion: Any, output: Any, y: Tensor, outputs: tuple[int, ...]
    ) -> tuple[Any, Any, Tensor]:
        weight = getattr(criterion, "weight", None)
        widths = {len(outputs), width_of(batches.main_output(output))}
        widths |= (
            {len(weight)} if isinstance(weight, Tensor) and weight.dim() else set()
        )
        if len(widths | ({width_of(y)} if y.dim() == 2 else set())) == 1:
            return criterion, output, y
        if (ignored := getattr(criterion, "ignore_index", -1)) >= 0 and y.dim() == 1:
            y = y.masked_fill(y == ignored, _IGNORED)
        return on_columns(criterion, output, y, outputs, _IGNORED)


@dataclass(frozen=True)
class Segmentation(Tallied):
    """One class for each pixel. The score is the mean intersection over union.

    Targets have the shape (batch, height, width). Logits of another height and width
    are resized to match.

    :param ignore_index: The target of pixels that count in no loss or score. Negative
        targets are ignored too.
    """

    ignore_index: int = 255
    metric = "mIoU"
    per_pixel = targets_are_class_ids = True
    padding = ABSENT

    def criterion(self) -> Criterion:
        return nn.CrossEntropyLoss(ignore_index=self.ignore_index)

    def criterion_problems(self, criterion: Any) -> list[Problem]:
        ignored = getattr(criterion, "ignore_index", None)
        if ignored is None or ignored < 0 or ignored == self.ignore_index:
            return []
        reason = f"it ignores {ignored}, and the objective {self.ignore_index}"
        remedy = f"give objective=Segmentation(ignore_index={ignored})"
        return [Problem("criterion", reason, remedy)]

    def _counts(self, y: Tensor) -> Tensor:
        return (y != self.ignore_index) & (y >= 0)

    def _resized(self, logits: Tensor, y: Tensor) -> Tensor:
        if logits.dim() != 4 or y.dim() != 3 or logits.shape[2:] == y.shape[1:]:
            return logits
        return F.interpolate(logits, y.shape[1:], mode="bilinear")

    def _tally(self, output: Tensor, y: Tensor) -> Tensor:
        # Classes past the head's width cannot be told apart here, and count as one.
        counts, width = self._counts(y).flatten().float(), width_of(output)
        true, said = y.flatten().clamp(0, width), self._resized(output, y).argmax(1)
        rows = (true, true == said.flatten()), (true, 1), (said.flatten(), 1)
        zeros = counts.new_zeros(width + 1)
        return torch.stack([zeros.index_add(0, ids, counts * on) for ids, on in rows])

    def _summarise(self, total: Tensor) -> Tensor:
        union = total[1] + total[2] - total[0]
        return (total[0] / union.clamp(min=1)).sum() / (union > 0).sum().clamp(min=1)

    def targets(self, y: Tensor) -> Tensor:
        if y.dim() < 3 or not is_whole(y):
            raise unsuitable(y, "segmentation")
        return (y.squeeze(1) if y.dim() > 3 else y).long()

    def outputs(self, targets: Iterable[Tensor]) -> Sequence[int]:
        if found := _present(y[self._counts(y)] for y in targets):
            return found
        reason = f"every pixel has the ignored index {self.ignore_index}"
        raise refusal("targets", reason, "give Segmentation another ignore_index")

    def narrow(
        self, criterion: Any, output: Any, y: Tensor, outputs: tuple[int, ...]
    ) -> tuple[Any, Any, Tensor]:
        width = width_of(batches.main_output(output))
        output = batches.map_tensors(
            lambda t: self._resized(t, y) if t.shape[1:2] == (width,) else t, output
        )
        ignored = self.ignore_index
        if 0 <= ignored < len(outputs):  # Renumbering gives that id to a real class.
            ignored = _IGNORED
        return on_columns(criterion, output, y, outputs, ignored)
