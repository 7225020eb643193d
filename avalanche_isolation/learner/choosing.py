"""What ``learn`` takes a request to mean: the task's name, and the base."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from avalanche_isolation._errors import refusal, suggest
from avalanche_isolation._files import user_path
from avalanche_isolation._text_table import one_line
from avalanche_isolation.benchmarks.sources.source import (
    TEST_NAMES,
    TRAIN_NAMES,
    class_name,
)
from avalanche_isolation.learner import bases
from avalanche_isolation.learner.bases import NETWORKS, Origin
from avalanche_isolation.learner.manifest import Manifest
from avalanche_isolation.models.backbones import Backbone

_LONGEST_NAME = 200
_ANOTHER = "leave it out, or learn into another folder"


def located(sources: Sequence[Any]) -> list[str]:
    """The sources of a call, which may have been given as one list."""
    if len(sources) == 1 and isinstance(sources[0], list | tuple):
        sources = sources[0]
    if not sources:
        raise refusal("source", "there is none", "give an image folder or a table")
    return list(map(_located, sources))


def _located(source: Any) -> str:
    """A source's path, which any process can follow; or else a known source's name."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        remedy = "give the path of an image folder, an .npz file or a table"
        raise refusal("source", f"{source!r:.60} is no path", remedy)
    path = user_path(source)
    return os.path.abspath(path) if path.exists() else os.fspath(source)


def source_name(source: str) -> str:
    """The name of a source's task. ``birds/train`` is named after its folder."""
    path = Path(source)
    name = path.name if path.is_dir() else path.stem
    part = name.casefold() in (*TRAIN_NAMES, *TEST_NAMES)
    return class_name(path.parent.name if part and path.parent.name else name)


def task_name(given: Any, source: str) -> str:
    """The name that the user gave, or else the source's."""
    name = source_name(source) if given is None else given
    fits = isinstance(name, str) and name.strip() and len(name) <= _LONGEST_NAME
    if not fits or one_line(name) != name:
        remedy = f"pass task= with one line of up to {_LONGEST_NAME} characters"
        raise refusal("task", f"{name!r:.60} is no name for a task", remedy)
    return class_name(name)


def modalities_of(source: str, text_column: str | None) -> tuple[str, ...]:
    """``"text"``, ``"image"``, or both for a table of both, the likelier first."""
    # Not at the top: it imports Avalanche, which predicting does without.
    from avalanche_isolation.benchmarks.sources.resolve import modalities

    return modalities(Path(source), text_column)


def check_modality(
    source: str, modality: str, model: str, text_column: str | None = None
) -> None:
    """Refuse images for a model of text, and the reverse."""
    if os.path.exists(source) and modality not in modalities_of(source, text_column):
        reason = f"it is no source of {modality}s, which {model} reads"
        remedy = "keep images and text in two model folders, each with its backbone"
        raise refusal(source, reason, remedy)


def new_origin(
    name: Any, image_size: Any, max_length: int | None, modality: str, trust: bool
) -> Origin:
    """The base of a new model. Without a ``name`` it is the default for its inputs."""
    if name is None:
        if find_spec("transformers") is None:
            remedy = 'run pip install "avalanche_isolation[pretrained]"'
            remedy += ", or pass backbone=cnn" if modality == "image" else ""
            raise refusal("backbone", "the default one needs transformers", remedy)
        name = bases.DEFAULTS[modality]
    if name in NETWORKS:
        return bases.network_origin(name, image_size, {})
    if isinstance(name, str) and "/" not in name and not user_path(name).exists():
        remedy = f"give OWNER/NAME or a folder, or {suggest(name, NETWORKS)}"
        raise refusal("backbone", f"{name!r} is unknown", remedy)
    backbone = _opened(name, trust)
    if backbone.fixed_length and max_length:  # It need not pad beyond that.
        backbone = replace(backbone, max_length=max_length)
    return bases.backbone_origin(backbone, image_size)


def _opened(name: Any, trust: bool) -> Backbone:
    revision = None
    if isinstance(name, str) and "@" in name and not user_path(name).exists():
        name, _, revision = name.rpartition("@")
    return Backbone.open(name, revision=revision, trust_remote_code=trust)


def check_repeated(
    manifest: Manifest, name: Any, image_size: Any, max_length: int | None, trust: bool
) -> None:
    """Refuse options that the model's first task has settled otherwise."""
    base = manifest.base
    if manifest.method != ("grapa-plus" if base.kind == "network" else "graft"):
        reason = f"learn does not continue {manifest.method} on {base.name}"
        raise refusal("model", reason, "learn into another folder")
    own = manifest.preprocessing.get("image_size")
    if image_size is not None and bases.sides(image_size) != bases.sides(own):
        reason = f"the model's is {own}, not {image_size}" if own else "it reads text"
        raise refusal("image_size", reason, _ANOTHER)
    if max_length not in (None, own := manifest.preprocessing.get("max_length")):
        reason = f"the model's is {own}, not {max_length}" if own else "it reads images"
        raise refusal("max_length", reason, _ANOTHER)
    pinned = base.name, f"{base.name}@{base.revision}"
    if name is None or (name in pinned and not user_path(name).is_dir()):
        return
    if name not in NETWORKS and (user_path(name).is_dir() or "@" in str(name)):
        given = _opened(name, trust)
        # Hash the files that the model's way of reading a backbone needs.
        given = replace(given, pooling=base.options.get("pooling", ()))
        pin = bases.files_hash(given) if given.local else given.revision
        if pin == (base.sha256 if given.local else base.revision):
            return
        name = f"{name} ({pin[:12]})"
    elif name == base.name:
        return
    raise refusal("backbone", f"the model is built on {base}, not on {name}", _ANOTHER)
