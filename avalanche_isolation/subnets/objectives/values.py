"""Objectives with a target for each output: regression and multi-label."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.heads import ABSENT, pad_outputs, width_of
from avalanche_isolation.subnets.objectives.base import Criterion, Tallied, unsuitable


def _aligned(output: Tensor, y: Tensor, fill: float) -> tuple[Tensor, Tensor]:
    """Give both one shape. A sample sent to the wrong task may have another width."""
    if output.numel() == y.numel():
        return output, y.reshape(output.shape)
    output = pad_outputs(output, width_of(y), fill)[:, : width_of(y)]
    return output, y.reshape(output.shape)


def _columns(tensor: Tensor) -> Tensor:
    """A column for each output, and a row for each sample or pixel."""
    return tensor.reshape(len(tensor), width_of(tensor), -1).mT.flatten(0, 1)


class _PerOutput(Tallied):
    def outputs(self, targets: Iterable[Tensor]) -> Sequence[int] | None:
        shapes = [y.shape for y in targets]  # Reading them all also checks them all.
        return range(shapes[0][1]) if len(shapes[0]) == 2 else None

    def narrow(
        self, criterion: Any, output: Any, y: Tensor, outputs: tuple[int, ...]
    ) -> tuple[Any, Any, Tensor]:
        main, y = _aligned(batches.main_output(output), y, 0)
        return criterion, batches.with_main_output(output, main), y.to(main.dtype)


@dataclass(frozen=True)
class Regression(_PerOutput):
    """One or more numbers for each sample or pixel, under the mean squared error.

    The score is R², averaged over the outputs, and 0 where it would be negative.
    """

    metric = "R²"
    outputs_are_values = True

    def criterion(self) -> Criterion:
        return nn.MSELoss()

    def _tally(self, output: Tensor, y: Tensor) -> Tensor:
        output, y = map(_columns, _aligned(output, y, 0))
        if y.device.type == "cpu":  # Targets far from 0 leave few digits to a variance.
            y = y.double()
        error = (output.nan_to_num(0) - y).square()
        return torch.stack([torch.ones_like(y), y, y.square(), error]).sum(1)

    def _summarise(self, total: Tensor) -> Tensor:
        count, values, squares, error = total
        variation = squares - values.square() / count
        explained = (1 - error / variation.clamp(min=0)).nan_to_num(1, 0, 0)
        return explained.clamp(0, 1).mean().float()

    def targets(self, y: Tensor) -> Tensor:
        if not (y.is_floating_point() and y.isfinite().all()):
            raise unsuitable(y, "regression", "give the targets as floats")
        return (y[:, None] if y.dim() == 1 else y).float()


@dataclass(frozen=True)
class MultiLabel(_PerOutput):
    """Any number of labels for each sample, as a row of zeros and ones.

    A label is predicted where its logit is positive. The score is F1 over all labels
    together (micro-averaged).
    """

    metric = "F1"
    padding = ABSENT

    def criterion(self) -> Criterion:
        return nn.BCEWithLogitsLoss()

    def _tally(self, output: Tensor, y: Tensor) -> Tensor:
        output, y = _aligned(output, y, ABSENT)
        said, true = output > 0, y > 0.5
        return torch.stack([(said & true).sum(), said.sum() + true.sum()])

    def _summarise(self, total: Tensor) -> Tensor:
        return (2 * total[0] / total[1]).nan_to_num(1)

    def targets(self, y: Tensor) -> Tensor:
        if not ((y == 0) | (y == 1)).all():
            raise unsuitable(y, "multilabel")
        return (y[:, None] if y.dim() == 1 else y).float()
