"""Avalanche benchmarks from named streams and from your own images and texts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .generators import heterogeneous_benchmark, named_benchmark
    from .preparation import prepare
    from .preview import contact_sheet, describe

__all__ = [
    "contact_sheet",
    "describe",
    "heterogeneous_benchmark",
    "named_benchmark",
    "prepare",
]


def __getattr__(name: str) -> Any:
    # Resolved on first use, so that reading the catalogue does not import torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = ".generators" if name.endswith("_benchmark") else ".preview"
    module = ".preparation" if name == "prepare" else module
    return getattr(import_module(module, __name__), name)
