"""Avalanche benchmarks from named streams and from your own images and texts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .appending import appended_benchmark
    from .generators import heterogeneous_benchmark, named_benchmark
    from .online import online_stream
    from .preparation import prepare
    from .preview import contact_sheet, describe

__all__ = [
    "appended_benchmark",
    "contact_sheet",
    "describe",
    "heterogeneous_benchmark",
    "named_benchmark",
    "online_stream",
    "prepare",
]
_MODULES = {
    "appended_benchmark": ".appending",
    "contact_sheet": ".preview",
    "describe": ".preview",
    "online_stream": ".online",
    "prepare": ".preparation",
}


def __getattr__(name: str) -> Any:
    # Resolved on first use, so that reading the catalogue does not import torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES.get(name, ".generators"), __name__), name)
