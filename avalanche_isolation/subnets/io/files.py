"""The file format: a tree of plain data and tensors, as safetensors with JSON.

The header holds ``format``, ``version``, ``tree`` and ``checksum``. In the tree a
tensor is ``{"$tensor": key}``, a tuple ``{"$tuple": [...]}``, and a mapping with keys
that are not text ``{"$items": [[key, value], ...]}``. Nothing is unpickled.

The checksum is a CRC-32 of the tree and the tensors. A model's tree has the entries
``model``, ``router``, ``objective`` and ``usage``, and ``run`` if a strategy wrote it.
A baseline's tree has ``baseline`` instead.

``model`` holds the shared weights and the initial private tensors. For each subnetwork
it holds a mask of one bit for each weight, its task weights, its private tensors and
its route. A weight's owner is the first subnetwork whose mask includes it.

Tensors of a transformers model have the names that they have in its checkpoints, which
stay the same from release to release. ``library`` says which release wrote the file.
"""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from avalanche_isolation._errors import refusal
from avalanche_isolation._files import atomic_path, user_path
from avalanche_isolation.subnets.io.migrations import upgrade

FORMAT = "avalanche_isolation"
VERSION = 3

_ANOTHER_COPY = "use another copy of the file, or save it again"


def flatten(tree: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Tensor]]:
    """Split a tree into a header of text and tensors by path."""
    tensors: dict[str, Tensor] = {}

    def encode(value: Any, path: str) -> Any:
        if isinstance(value, Tensor):
            tensors[path] = value.detach()
            return {"$tensor": path}
        if isinstance(value, Mapping):
            items = {k: encode(v, f"{path}/{k}".lstrip("/")) for k, v in value.items()}
            plain = all(isinstance(k, str) and k[:1] != "$" for k in items)
            return items if plain else {"$items": list(items.items())}
        if isinstance(value, (list, tuple)):
            parts = [encode(v, f"{path}/{i}") for i, v in enumerate(value)]
            return {"$tuple": parts} if isinstance(value, tuple) else parts
        return value.item() if isinstance(value, np.generic) else value

    text = json.dumps(encode(tree, ""), separators=(",", ":"))
    return {"format": FORMAT, "version": str(VERSION), "tree": text}, tensors


def _check_version(header: Mapping[str, str], place: str) -> None:
    version = header.get("version", "")
    if header.get("format") != FORMAT or not version.isdecimal():
        reason = "it was not saved by avalanche_isolation"
        raise refusal(
            place, reason, "give what IsolatedModel.save or strategy.save wrote"
        )
    if int(version) > VERSION:
        reason = f"its format version is {version}; this release reads up to {VERSION}"
        raise refusal(place, reason, "upgrade avalanche_isolation")


def unflatten(
    header: Mapping[str, str], tensors: Mapping[str, Tensor], place: str
) -> dict[str, Any]:
    """Undo :func:`flatten`, and upgrade an older version's tree.

    :param place: Names the source in errors.
    """

    def decode(node: dict[str, Any]) -> Any:
        if "$tensor" in node:
            if node["$tensor"] not in tensors:
                reason = f"it lacks the tensor {node['$tensor']!r}"
                raise refusal(place, reason, _ANOTHER_COPY)
            return tensors[node["$tensor"]]
        if "$tuple" in node:
            return tuple(node["$tuple"])
        return dict(node["$items"]) if "$items" in node else node

    _check_version(header, place)
    tree = json.loads(header["tree"], object_hook=decode)
    return upgrade(tree, int(header["version"]))


def _checksum(header: Mapping[str, str], tensors: Mapping[str, Tensor]) -> str:
    value = zlib.crc32(header.get("tree", "").encode())
    for key in sorted(tensors):
        value = zlib.crc32(tensors[key].flatten().view(torch.uint8).numpy().data, value)
    return f"{value:08x}"


def checksum(tree: Mapping[str, Any]) -> str:
    """Eight digits that depend on a tree's content alone."""
    header, tensors = flatten(tree)
    return _checksum(header, {k: t.cpu().contiguous() for k, t in tensors.items()})


def write(path: str | os.PathLike[str], tree: Mapping[str, Any]) -> None:
    """Write a tree, so that a crash leaves the old file or the new one."""
    if user_path(path).is_dir():
        raise refusal(os.fspath(path), "it is a folder", "give the path of a file")
    header, tensors = flatten(tree)
    packed = {
        key: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, tensor in tensors.items()
    }
    with atomic_path(path) as temporary:
        save_file(packed, temporary, header | {"checksum": _checksum(header, packed)})


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read what :func:`write` wrote."""
    place = os.fspath(user_path(path))
    if not os.path.isfile(place):
        raise refusal(place, "there is no such file", "check the path")
    try:
        with safe_open(place, "pt") as file:
            header = file.metadata() or {}
            _check_version(header, place)
            # Copies, so that no memory map keeps the file open.
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        reason = f"it is truncated, damaged or no safetensors file ({error})"
        raise refusal(place, reason, _ANOTHER_COPY) from error
    if header.get("checksum") != _checksum(header, tensors):
        raise refusal(place, "it is damaged: its checksum is wrong", _ANOTHER_COPY)
    return unflatten(header, tensors, place)
