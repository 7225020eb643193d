"""The hashes that tie a cell to its data, and to its code as this process runs it."""

from __future__ import annotations

import ast
import functools
import hashlib
import importlib.util
import inspect
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import version
from pathlib import Path
from typing import Any

from avalanche_isolation._errors import refusal
from avalanche_isolation.experiments.protocol.catalog import pretrained_source
from avalanche_isolation.experiments.protocol.cells import Cell
from avalanche_isolation.experiments.running.import_paths import load, source_of

_LENGTH = 16  # Hexadecimal digits: enough that no two versions collide by chance.
_ROOT = Path(__file__).parents[2]
_CHANGES_NO_RESULT = ("cli/", "evaluation/plots/", "experiments/reporting/")


def with_digests(cell: Cell, benchmark: Any, folder: Path) -> Cell:
    """Return ``cell`` with the hashes of its data, its weights and all its code."""
    digests = tuple(digest for _, digest in _digests(cell, benchmark, folder))
    return cell.model_copy(update={"digests": digests})


def check_unchanged(cell: Cell, benchmark: Any, folder: Path) -> None:
    """Refuse to go on with other data or code than the cell's key stands for."""
    present = _digests(cell, benchmark, folder)
    if tuple(digest for _, digest in present) != cell.digests:
        changed = [name for name, digest in present if digest not in cell.digests]
        reason = "it has changed since the study started, or differs on this machine"
        raise refusal(", ".join(changed) or "the data", reason, "run the study again")


def _digests(cell: Cell, benchmark: Any, folder: Path) -> list[tuple[str, str]]:
    found = [(each.name, each.sha256[:_LENGTH]) for each in benchmark.info.sources]
    if "backbone" in (inputs := benchmark.info.preprocessing):
        found.append((inputs["backbone"], inputs["revision"][:_LENGTH]))
    names = [cell.model.name, cell.method.name]
    if pretrained_source(cell.model.name, folder):  # A folder may have a colon.
        del names[0]
    found += [(name, code_digest(name, folder)) for name in names if ":" in name]
    return [*found, ("avalanche_isolation", package_digest())]


@functools.cache
def _meaning(source: bytes) -> bytes:
    """Hash a module's syntax tree, in which comments and docstrings do not count.

    Empty fields are left out, since new versions of Python add some.
    """
    tokens: list[Any] = []
    waiting: list[Any] = [ast.parse(source)]
    while waiting:
        if not isinstance(node := waiting.pop(), ast.AST):
            tokens.append(node)
            continue
        tokens.append(type(node).__name__)
        for name, value in ast.iter_fields(node):
            values = value if isinstance(value, list) else [value] * (value is not None)
            if values := [each for each in values if not _does_nothing(each)]:
                tokens.append((name, len(values)))
                waiting += values
    return hashlib.sha256(ascii(tokens).encode()).digest()


def _does_nothing(node: Any) -> bool:
    bare_value = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return bare_value or isinstance(node, ast.Pass)


def _combined(hashes: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(sorted(hashes))).hexdigest()[:_LENGTH]


def _package_sources() -> list[bytes]:
    names = (path.relative_to(_ROOT).as_posix() for path in _ROOT.rglob("[!.]*.py"))
    counted = (name for name in names if not name.startswith(_CHANGES_NO_RESULT))
    return [(_ROOT / name).read_bytes() for name in counted]


_BEFORE_IMPORTS = _package_sources()


@functools.cache
def package_digest() -> str:
    """Our version, and a hash that also tells apart the edits of a checkout."""
    digest = _combined(map(_meaning, _BEFORE_IMPORTS))
    if _combined(map(_meaning, _package_sources())) != digest:
        reason = "it changed while it was being imported"
        raise refusal("avalanche_isolation", reason, "run the study again")
    return f"{version('avalanche_isolation')}+{digest}"


def code_digest(target: str, folder: Path) -> str:
    """Hash the module that ``target`` names and those that define its object.

    Local modules, which are not installed among the libraries, bring along every
    local module that their ``import`` statements name.
    """
    module, value = load(target, folder)
    texts: dict[str, bytes] = {}
    waiting = [module.__spec__, *map(_find, _defining_modules(value))]
    while waiting:
        spec = waiting.pop()
        if spec is None or not spec.has_location or str(spec.origin) in texts:
            continue
        texts[origin := str(spec.origin)] = source_of(spec)
        if origin.endswith(".py") and _is_local(spec):
            found = map(_find, _imports(texts[origin], spec.parent))
            waiting += [other for other in found if other and _is_local(other)]
    return _combined(
        _meaning(content) if file.endswith(".py") else hashlib.sha256(content).digest()
        for file, content in texts.items()
    )


def _defining_modules(value: Any) -> Iterator[str]:
    if isinstance(value, functools.partial):
        for part in (value.func, *value.args, *value.keywords.values()):
            if callable(part):
                yield from _defining_modules(part)
    elif name := getattr(inspect.unwrap(value), "__module__", None):
        yield name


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
