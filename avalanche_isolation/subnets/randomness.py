"""Random streams that leave the user's own untouched."""

from __future__ import annotations

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch


def _accelerators() -> dict[str, Any]:
    """The modules of the device types that are present, such as ``torch.cuda``."""
    names = "cuda", "mps", "xpu", torch._C._get_privateuse1_backend_name()
    modules = {name: getattr(torch, name, None) for name in names}
    return {name: m for name, m in modules.items() if m and _is_available(m)}


@cache
def _is_available(module: Any) -> bool:
    if not hasattr(module, "get_rng_state"):
        return False
    # In PyTorch 2.4, torch.mps has no is_available.
    return bool((getattr(module, "is_available", None) or module.device_count)())


def random_state() -> dict[str, Any]:
    """Capture the global streams of torch, its started devices, NumPy and Python."""
    kind, keys, *position = np.random.get_state()
    version, words, gaussian = random.getstate()
    return {
        "torch": torch.get_rng_state(),
        "numpy": (kind, torch.tensor(np.asarray(keys, dtype=np.int64)), *position),
        "python": (version, torch.tensor(words), gaussian),
    } | {
        name: [module.get_rng_state(index) for index in range(module.device_count())]
        for name, module in _accelerators().items()
        if not hasattr(module, "is_initialized") or module.is_initialized()
    }


def set_random_state(state: dict[str, Any]) -> None:
    """Put back what :func:`random_state` captured."""
    torch.set_rng_state(state["torch"])
    for name, module in _accelerators().items():
        for index, saved in enumerate(state.get(name, [])[: module.device_count()]):
            module.get_rng_state(index)  # Starts it, or a waiting seed would win later.
            module.set_rng_state(saved, index)
    kind, keys, *position = state["numpy"]
    np.random.set_state((kind, keys.numpy().astype(np.uint32), *position))
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))


def derive(*keys: int | str) -> int:
    """Turn a seed and a purpose into a seed of its own."""
    return zlib.crc32(repr(keys).encode())


def reseed(*keys: int | str) -> dict[str, Any]:
    """Derive every stream from ``keys``, and return the state that they had."""
    state, seed = random_state(), derive(*keys)
    torch.default_generator.manual_seed(seed)
    for name, module in _accelerators().items():
        if name in state:
            (getattr(module, "manual_seed_all", None) or module.manual_seed)(seed)
    np.random.seed(seed)
    random.seed(seed)
    return state


@contextmanager
def seeded(*keys: int | str) -> Iterator[None]:
    """Run the block on streams derived from ``keys``, then restore the user's."""
    state = reseed(*keys)
    try:
        yield
    finally:
        set_random_state(state)
