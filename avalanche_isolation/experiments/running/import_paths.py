"""Finding a method or a model by import path, and the options that it takes."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from avalanche_isolation._errors import refusal


def resolve(target: str, folder: Path) -> Any:
    """Import ``package.module:name``, or ``file.py:name`` below ``folder``."""
    location, _, name = target.rpartition(":")
    try:
        if location.endswith(".py"):
            return getattr(_import_file(folder / location), name)
        return getattr(importlib.import_module(location), name)
    except Exception as error:  # Importing runs the user's code.
        reason = f"it cannot be imported ({type(error).__name__}: {error})"
        remedy = "write package.module:name, or file.py:name beside the protocol"
        raise refusal(target, reason, remedy) from error


def source_digest(target: str, folder: Path) -> str:
    """Hash the file that defines ``target``, so that editing it makes new cells."""
    module = sys.modules[resolve(target, folder).__module__]
    text = Path(inspect.getfile(module)).read_bytes().replace(b"\r\n", b"\n")
    return hashlib.sha256(text).hexdigest()[:16]


def parameters(factory: Any) -> dict[str, inspect.Parameter]:
    """List a callable's arguments, following a class's ``**kwargs`` to its bases.

    The name ``**`` stands for arguments that cannot be listed.
    """
    functions = [factory]
    if inspect.isclass(factory):
        functions = [c.__init__ for c in factory.__mro__ if "__init__" in vars(c)]  # type: ignore[misc]
    found: dict[str, inspect.Parameter] = {}
    for function in functions:
        listed = inspect.signature(function).parameters.values()
        rest = [p for p in listed if p.kind is p.VAR_KEYWORD]
        for p in listed:
            named = p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
            if named and p.name != "self" and not p.name.startswith("_"):
                found.setdefault(p.name, p)
        if not rest:
            break
        if function is factory:
            found["**"] = rest[0]
    return found


def _import_file(path: Path) -> ModuleType:
    identity = hashlib.sha256(bytes(path.resolve()) + path.read_bytes()).hexdigest()
    name = f"_study_{identity[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
