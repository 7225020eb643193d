"""The user's criterion, applied to the classes that a task has."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from avalanche_isolation.subnets.heads import ABSENT, pad_logits


def _on_columns(criterion: Any, logits: Tensor, y: Tensor, columns: Tensor) -> Tensor:
    """Apply the criterion as if ``columns`` were all the classes there are."""
    weight = getattr(criterion, "weight", None)
    ignores = getattr(criterion, "ignore_index", -1) >= 0
    if (isinstance(weight, Tensor) and weight.dim() == 1) or ignores:
        criterion = copy.deepcopy(criterion)
        criterion.ignore_index = -100  # The caller has dropped those rows.
        if isinstance(weight, Tensor):
            criterion.weight = weight.to(logits.device)[columns]
    if y.is_floating_point():  # Class probabilities.
        return criterion(logits[:, columns], y[:, columns])
    return criterion(logits[:, columns], torch.searchsorted(columns, y))


def is_narrow(criterion: Any, logits: Tensor) -> bool:
    """Whether the criterion has class weights of another width than the logits."""
    weight = getattr(criterion, "weight", None)
    return isinstance(weight, Tensor) and weight.shape[-1:] != logits.shape[1:]


def task_loss(criterion: Any, logits: Tensor, y: Tensor, *, training: bool) -> Tensor:
    """The loss in which absent classes play no part, under label smoothing too.

    A row whose own class is absent is left out in training, where it is a replayed
    sample of another subnetwork. In evaluation it counts, with a huge loss.
    """
    soft = y.is_floating_point()
    width = y.shape[-1] if soft else int(y.max()) + 1
    if width > logits.shape[1]:
        logits = pad_logits(logits, width)
    elif not is_narrow(criterion, logits) and not logits.min() < ABSENT / 2:
        return criterion(logits, y)
    present = ~(logits < ABSENT / 2)
    rows = torch.arange(len(y), device=y.device)
    if not soft:
        rows = rows[(y >= 0) & (y != getattr(criterion, "ignore_index", -1))]
        if training:
            rows = rows[present[rows, y[rows]]]
        else:
            present[rows, y[rows]] = True
    total = 0 * logits.float().sum()
    summed = getattr(criterion, "reduction", "mean") == "sum"
    remaining = rows
    while len(remaining):
        pattern = present[remaining[0]]
        alike = (present[remaining] == pattern).all(1)
        group, remaining = remaining[alike], remaining[~alike]
        loss = _on_columns(criterion, logits[group], y[group], pattern.nonzero()[:, 0])
        total = total + (loss if summed else loss * (len(group) / len(rows)))
    return total
