"""Finding a method or a model by import path, and the options that it takes."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import inspect
import sys
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from avalanche_isolation._errors import refusal
from avalanche_isolation._files import user_path

# The text of a user's module as this process ran it, by its name and its file.
_sources: dict[tuple[str, str], bytes] = {}


def load(target: str, folder: Path) -> tuple[ModuleType, Any]:
    """Import ``package.module:name``, or ``file.py:name`` below ``folder``."""
    location, _, name = target.rpartition(":")
    try:
        if location.endswith(".py"):
            module = import_file((folder / user_path(location)).resolve())
        else:
            module = importlib.import_module(location)
        return module, getattr(module, name)
    except Exception as error:  # Importing runs the user's code.
        reason = f"it cannot be imported ({type(error).__name__}: {error})"
        remedy = "write package.module:name, or file.py:name beside the protocol"
        raise refusal(target, reason, remedy) from error


def resolve(target: str, folder: Path) -> Any:
    """Return the object that an import path names."""
    return load(target, folder)[1]


def source_of(spec: ModuleSpec) -> bytes:
    """A module's text. Once it is found imported, edits of its file do not count."""
    key = spec.name, str(spec.origin)
    text = _sources[key] if key in _sources else Path(key[1]).read_bytes()
    if spec.name in sys.modules:
        _sources[key] = text
    return text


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


@cache
def import_file(path: Path) -> ModuleType:
    """Run a file as a module. A process keeps to the text that it first read."""
    text = path.read_bytes()
    name = f"_study_{hashlib.sha256(bytes(path) + text).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    _sources[name, str(spec.origin)] = text
    # Not through the loader, whose cached bytecode can be older than the text.
    exec(compile(text, path, "exec", dont_inherit=True), vars(module))
    return module
