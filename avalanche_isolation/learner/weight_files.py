"""The safetensors files of a model folder, each of which holds its own id."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from avalanche_isolation._errors import refusal
from avalanche_isolation.learner.folder import Writer
from avalanche_isolation.subnets.io import files

Tree = dict[str, Any]


def stamped(tree: Mapping[str, Any]) -> Tree:
    """The tree with an id that depends on its content alone."""
    content = {key: value for key, value in tree.items() if key != "id"}
    return content | {"id": files.checksum(content)}


def writer(tree: Tree) -> Writer:
    """What writes a stamped tree."""
    return partial(files.write, tree=tree)


def read(path: Path, expected: str) -> Tree:
    """Read a file, which must be the one that the manifest lists."""
    remedy = "restore it from another copy of the folder, or forget its task"
    if not path.is_file():
        raise refusal(str(path), "it is missing", remedy)
    tree = files.read(path)
    if tree.get("id") != expected:
        raise refusal(str(path), "it is not the file that model.json lists", remedy)
    return tree
