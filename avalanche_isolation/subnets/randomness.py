"""Random streams that leave the user's own untouched."""

from __future__ import annotations

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def random_state() -> dict[str, Any]:
    """Capture the global streams of torch, NumPy and Python."""
    kind, keys, *position = np.random.get_state()
    version, words, gaussian = random.getstate()
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        "numpy": (kind, torch.tensor(np.asarray(keys, dtype=np.int64)), *position),
        "python": (version, torch.tensor(words), gaussian),
    }


def set_random_state(state: dict[str, Any]) -> None:
    """Put back what :func:`random_state` captured."""
    torch.set_rng_state(state["torch"])
    torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
    kind, keys, *position = state["numpy"]
    np.random.set_state((kind, keys.numpy().astype(np.uint32), *position))
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))


def derive(*keys: int | str) -> int:
    """Turn a seed and a purpose into a seed of its own."""
    return zlib.crc32(repr(keys).encode())


@contextmanager
def seeded(*keys: int | str) -> Iterator[None]:
    """Run the block on streams derived from ``keys``, then restore the user's."""
    state, seed = random_state(), derive(*keys)
    torch.default_generator.manual_seed(seed)
    if state["cuda"]:
        torch.cuda.manual_seed_all(seed)
    np.random.seed(seed)
    random.seed(seed)
    try:
        yield
    finally:
        set_random_state(state)
