"""Choosing a device, and keeping constants on it."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from avalanche_isolation._errors import refusal


def choose_device(name: str) -> str:
    """Check a device's name; ``auto`` is CUDA or else MPS, where there is one."""
    if name == "auto":
        if torch.cuda.is_available():
            return "cuda"
        return "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        torch.zeros(1, device=name).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = f"{name!r} cannot be used ({str(error).splitlines()[0]:.100})"
        raise refusal("device", reason, "give auto, cpu, mps or cuda:N") from None
    return name


@lru_cache(maxsize=256)
def constant(values: tuple[int, ...], device: torch.device) -> Tensor:
    """A tensor that is copied to ``device`` once, as each copy waits for it."""
    with torch.inference_mode(False):
        return torch.tensor(values, device=device)
