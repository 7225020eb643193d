"""Floating-point precision: autocast, and the check for overflow."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def autocast_type(device: torch.device) -> torch.dtype | None:
    """The type that autocast computes in on ``device``, if it is switched on."""
    kind = device.type
    enabled = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled else None


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Switch autocast off for a block."""
    if autocast_type(device) is None:
        return nullcontext()
    return torch.autocast(device.type, enabled=False)


def all_finite(tensors: Iterable[Tensor]) -> bool:
    """Whether no tensor holds NaN or infinity. It waits for the device once."""
    floats = [t.detach() for t in tensors if t.is_floating_point() and t.numel()]
    ends = [end.float().to(floats[0].device) for t in floats for end in t.aminmax()]
    return not ends or bool(torch.stack(ends).isfinite().all())
