"""Small things that must work on every kind of device."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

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


@contextmanager
def eval_mode_backward(module: nn.Module) -> Iterator[None]:
    """Allow a backward pass in evaluation mode, which cuDNN's RNNs refuse."""
    recurrent = any(isinstance(layer, nn.RNNBase) for layer in module.modules())
    # ``cudnn.flags`` would also reset ``deterministic`` and the TF32 settings.
    before = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = before and not recurrent
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


@lru_cache(maxsize=256)
def constant(values: tuple[int, ...], device: torch.device) -> Tensor:
    """A tensor that is copied to ``device`` once, as each copy waits for it."""
    with torch.inference_mode(False):
        return torch.tensor(values, device=device)


def all_finite(tensors: Iterable[Tensor]) -> bool:
    """Whether no tensor holds NaN or infinity. It waits for the device once."""
    floats = [t.detach() for t in tensors if t.is_floating_point() and t.numel()]
    ends = [end.float().to(floats[0].device) for t in floats for end in t.aminmax()]
    return not ends or bool(torch.stack(ends).isfinite().all())


def release_freed_memory() -> None:
    """Have glibc hand back the gaps that freed tensors left between living ones.

    Activations are too large to fill them, so they would add to the next peak.
    """
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
