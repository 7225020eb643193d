"""A task's head: its width, and the classes that it lacks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

#: The logit of a class that a task lacks. It is finite in half precision.
ABSENT = -1e4

HEAD_TYPES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def head_width(head: nn.Module) -> int:
    """The number of logits that ``head`` gives."""
    return getattr(head, _width_attribute(head))


def _width_attribute(head: nn.Module) -> str:
    return "out_features" if isinstance(head, nn.Linear) else "out_channels"


def resize_head(head: Any, width: int) -> None:
    """Give ``head`` new, freshly initialised parameters with ``width`` rows."""
    for name, old in list(head.named_parameters(recurse=False)):
        setattr(head, name, nn.Parameter(old.new_empty(width, *old.shape[1:])))
    setattr(head, _width_attribute(head), width)
    head.reset_parameters()


def masked_bias(head: Any, classes: Sequence[int]) -> Tensor:
    """The head's bias, or zeros, with :data:`ABSENT` outside ``classes``."""
    like = next(head.parameters())
    present = torch.zeros(head_width(head), dtype=torch.bool, device=like.device)
    present[list(classes)] = True
    bias = like.new_zeros(()) if head.bias is None else head.bias
    return torch.where(present, bias, ABSENT)


def spread_rows(rows: Tensor, classes: Sequence[int]) -> Tensor:
    """Put each class's row at its id, with zeros between."""
    spread = rows.new_zeros(max(classes) + 1, *rows.shape[1:])
    spread[list(classes)] = rows
    return spread


def mask_head(head: Any, classes: Sequence[int] | None, rows: int | None) -> None:
    """Finish the head of a copy: record its ``rows`` and silence absent classes."""
    if rows is not None:
        setattr(head, _width_attribute(head), rows)
    if classes is not None and len(classes) < head_width(head):
        head.bias = nn.Parameter(masked_bias(head, classes).detach())


def pad_logits(logits: Tensor, width: int) -> Tensor:
    """Widen ``logits`` with absent classes."""
    return nn.functional.pad(logits, (0, width - logits.shape[1]), value=ABSENT)
