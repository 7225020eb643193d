"""Hashing the code behind an import path, as this process runs it."""

from __future__ import annotations

import ast
import functools
import hashlib
import importlib.util
import inspect
import site
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from avalanche_isolation.experiments.running.import_paths import load

# The text of each module when it was first found imported. Edits do not reach it.
_imported: dict[str, bytes] = {}


def code_digest(target: str, folder: Path) -> str:
    """Hash the module that ``target`` names and those that define its object.

    Local modules, which are not installed among the libraries, bring along every
    local module that their ``import`` statements name.
    """
    value, module, text = load(target, folder)
    texts: dict[str, bytes] = {}
    waiting = [module.__spec__, *map(_find, _defining_modules(value))]
    while waiting:
        spec = waiting.pop()
        if spec is None or not spec.has_location or str(spec.origin) in texts:
            continue
        origin = str(spec.origin)
        named = text is not None and spec.name == module.__name__
        texts[origin] = text if named and text is not None else _text(spec)
        if origin.endswith(".py") and (named or _is_local(spec)):
            found = map(_find, _imports(texts[origin], spec.parent))
            waiting += [other for other in found if other and _is_local(other)]
    hashes = sorted(
        hashlib.sha256(content.replace(b"\r\n", b"\n")).digest()
        for content in texts.values()
    )
    return hashlib.sha256(b"".join(hashes)).hexdigest()[:16]


def _defining_modules(value: Any) -> Iterator[str]:
    if isinstance(value, functools.partial):
        for part in (value.func, *value.args, *value.keywords.values()):
            if callable(part):
                yield from _defining_modules(part)
    elif name := getattr(inspect.unwrap(value), "__module__", None):
        yield name


def _text(spec: ModuleSpec) -> bytes:
    origin = str(spec.origin)
    if origin in _imported:
        return _imported[origin]
    text = Path(origin).read_bytes()
    if spec.name in sys.modules:
        _imported[origin] = text
    return text


def _is_local(spec: ModuleSpec) -> bool:
    if not spec.has_location or spec.name.partition(".")[0] == "avalanche_isolation":
        return False
    libraries = [
        sysconfig.get_path("stdlib"),
        site.getusersitepackages(),
        *(path for path in site.getsitepackages() if path.endswith("-packages")),
    ]
    return not any(map(Path(str(spec.origin)).is_relative_to, libraries))


def _find(name: str) -> ModuleSpec | None:
    """Find a module without running it or its packages."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    parent = name.rpartition(".")[0]
    if not parent:
        return importlib.util.find_spec(name)
    folders = getattr(_find(parent), "submodule_search_locations", None)
    # By its last name, since a namespace package would look for its imported parent.
    spec = PathFinder.find_spec(name[len(parent) + 1 :], folders) if folders else None
    if spec is None or not spec.has_location:
        return spec
    return importlib.util.spec_from_file_location(name, spec.origin)


@functools.cache
def _imports(text: bytes, package: str | None) -> frozenset[str]:
    """Every name that may be a module which ``text`` imports, with its packages."""
    names = []
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            names += [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            above = package.split(".") if package and node.level else []
            start = above[: len(above) + 1 - node.level]
            start += node.module.split(".") if node.module else []
            names += [[*start, alias.name] for alias in node.names]
    return frozenset(".".join(n[: i + 1]) for n in names for i in range(len(n)))
