"""Public names that are imported on first use, as Avalanche takes seconds to load."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any


def lazy_names(
    package: str, usual: str, **others: str
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Make the ``__getattr__`` and ``__dir__`` that offer a package's ``__all__``.

    :param usual: The submodule that defines most of the names.
    :param others: The submodule of each other name.
    """
    namespace = vars(sys.modules[package])

    def find(name: str) -> Any:
        if name not in namespace["__all__"]:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{others.get(name, usual)}"), name)

    return find, lambda: sorted({*namespace, *namespace["__all__"]})
