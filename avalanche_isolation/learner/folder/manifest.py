"""``model.json``: what a model folder holds. Replacing it is what changes the model.

A task is a list of *parts*, and a part is one subnetwork. On a pretrained backbone it
has one, which grows. A network that is trained from scratch adds a part for each time
that the task is learned, and all of those are in one ``network-ID.safetensors``. No
file is ever rewritten, and each holds the id under which the manifest lists it.

The classes here are the file's schema: their fields are its keys, and their defaults
are what an absent key means. A test spells out both for each version.
"""

from __future__ import annotations

import hashlib
import json
import re
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictFloat,
    ValidationError,
    model_validator,
)

from avalanche_isolation._errors import refusal, suggest
from avalanche_isolation._text_table import one_line

FORMAT = "avalanche_isolation model folder"
#: Version 2 reads a backbone as its own library does, and 3 has parts that grow. Each
#: only adds keys, so an older folder keeps its way of reading inputs as it learns on.
VERSION = 3
#: The weights that a backbone's classifier has, and its published files lack.
DRAWN = "base.safetensors"
#: The copy of a backbone that came from a folder.
COPY = "base"

_Id = Annotated[str, Field(pattern="^[0-9a-f]{8}$")]
_Count = Annotated[int, Field(ge=1, strict=True)]
# A name that every system takes for a file as it is. Windows reserves a few.
_PLAIN = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)$)[a-z0-9][a-z0-9_-]{0,63}")


class _Entry(BaseModel):
    model_config = ConfigDict(frozen=True)


class BaseEntry(_Entry):
    """The network on which the tasks are learned.

    :param kind: A ``published`` model, a model ``copied`` from a folder, or one of
        this package's own ``network`` classes.
    :param sha256: Of a published model's weight files, or of all the copied files.
    :param options: A network's arguments, or the other fields of a ``Backbone``.
    :param drawn: The id of :data:`DRAWN`, if there is one.
    :param outputs: The width of its head. It matters only if all tasks share that.
    :param objective: Whether its tasks classify, or generate text.
    """

    name: str
    kind: Literal["published", "copied", "network"]
    modality: Literal["image", "text"] = "image"
    revision: str = ""
    sha256: str = ""
    options: dict[str, Any] = {}
    drawn: _Id | None = None
    outputs: Annotated[int, Field(ge=1, le=1_000_000)] = 2
    objective: Literal["classification", "generation"] = "classification"

    def __str__(self) -> str:
        pin = self.revision or self.sha256
        return one_line(f"{self.name} ({pin[:12]})" if pin else self.name)

    def same_as(self, other: BaseEntry) -> bool:
        """Whether they have the same weights. A copied folder's name does not count."""
        skip = {"name"} if self.kind == "copied" else set()
        return self.model_dump(exclude=skip) == other.model_dump(exclude=skip)


class PartEntry(_Entry):
    """One subnetwork of a task.

    :param id: That of its file, if it has its own.
    :param subnetwork: Otherwise, its id in the shared file.
    :param memory: The id of the file with its samples' fingerprints, if it has one.
    :param grows: Whether that file also holds statistics, to which samples are added.
    :param classes: The name of each of its outputs. No other file has the names.
    :param renamed: The class that an earlier name stands for, in later sources.
    :param samples: How many it has learned.
    :param altered: How many of those were cut, as texts, or stretched, as images.
    :param accuracy: The mean over classes on held-out samples, from 0 to 1. For a task
        that generates, and so has no classes, it is ROUGE-L.
    :param bit_depths: Those of its images, if they are not 8.
    :param columns: Those of its table that held the inputs and the labels.
    :param folder: The name of its source's folder, if the source's own is generic.
    """

    id: _Id | None = None
    subnetwork: int | None = None
    memory: _Id | None = None
    grows: bool = False
    classes: dict[int, Annotated[str, Field(min_length=1)]] = {}
    renamed: dict[str, str] = {}
    samples: int | None = None
    altered: int = 0
    accuracy: float | None = None
    bit_depths: list[int] = []
    columns: tuple[str, str] | tuple[()] = ()
    folder: str = ""


class _Preprocessing(BaseModel):
    """The values that those keys of the preprocessing may have which it holds."""

    max_length: _Count = 1
    max_answer_length: _Count = 1
    image_size: _Count | tuple[_Count, _Count] = 1
    resize_to: tuple[_Count, _Count] = (1, 1)
    channels: Literal[1, 3] = 3
    resize: Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"] = (
        "box"
    )
    crop: Literal["central square", "central", "none"] = "none"
    crop_fraction: Annotated[float, Field(gt=0, le=1, strict=True)] = 1
    crop_rounding: Literal["down", "even"] = "down"
    max_aspect: Annotated[float, Field(ge=1, strict=True)] = 1
    channel_order: Literal["RGB", "BGR"] = "RGB"
    mean: StrictFloat | list[StrictFloat] = 0
    std: StrictFloat | list[StrictFloat] = 1
    prompt: str = ""
    lowercase: bool = False
    padding_side: Literal["left", "right"] = "right"


class Manifest(_Entry):
    """The content of ``model.json``.

    :param method: ``graft`` or ``grapa-plus``; or another, if a study saved the model.
    :param network: The id of the file that holds all the parts, if they share one.
    :param route: Whether routes read several ``layers``, or what the ``head`` receives.
    :param previous: The parts that a task had before its newest change.
    """

    format: str = FORMAT
    version: int = VERSION
    method: str
    base: BaseEntry
    preprocessing: dict[str, Any]
    network: _Id | None = None
    tasks: dict[str, Annotated[list[PartEntry], Field(min_length=1)]] = {}
    route: Literal["layers", "head"] = "layers"
    previous: dict[str, list[PartEntry]] = {}

    @model_validator(mode="after")
    def _check_complete(self) -> Manifest:
        for parts in (*self.tasks.values(), *self.previous.values()):
            if any((p.subnetwork if self.network else p.id) is None for p in parts):
                raise ValueError("a task does not say where its weights are")
            if any(part.grows and not part.memory for part in parts):
                raise ValueError("a task does not say where its statistics are")
            if any(bool(part.classes) == self.generates for part in parts):
                raise ValueError("a task's classes do not suit the model's objective")
        _Preprocessing.model_validate(self.preprocessing)
        needed = {"image_size", "channels", "resize", "crop", "mean", "std"}
        needed = {"max_length"} if self.base.modality == "text" else needed
        if self.generates:
            needed |= {"max_answer_length", "stop_token", "before", "after"}
            needed |= {"causal", "chat"}
        if missing := sorted(needed - self.preprocessing.keys()):
            raise ValueError(f"its preprocessing lacks {', '.join(missing)}")
        return self

    @property
    def generates(self) -> bool:
        """Whether its tasks answer with texts of their own."""
        return self.base.objective == "generation"

    @classmethod
    def parse(cls, data: bytes, place: str) -> Manifest:
        """Check the bytes of ``model.json``."""
        restore = "restore it from another copy of the folder"
        try:
            content = json.loads(data)
        except ValueError as error:
            raise refusal(place, f"it is damaged ({error})", restore) from None
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            reason = "it was not written by avalanche_isolation"
            raise refusal(place, reason, "give a folder that learn made")
        if isinstance(found := content.get("version"), int) and found > VERSION:
            reason = f"its format version is {found}; this release reads {VERSION}"
            raise refusal(place, reason, "upgrade avalanche_isolation")
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            reason = f"it is damaged ({where or 'as a whole'}: {first['msg']})"
            raise refusal(place, one_line(reason), restore) from None

    def text(self) -> str:
        """What ``model.json`` holds."""
        content = self.model_dump(mode="json", exclude_defaults=True)
        content["base"]["modality"] = self.base.modality  # Also if it is the default.
        content = {"format": self.format, "version": self.version} | content
        return json.dumps(content, indent=1, ensure_ascii=False) + "\n"

    def with_task(self, name: str, parts: list[PartEntry]) -> Manifest:
        """Set a task's parts for good; with none it goes. Tasks are kept sorted."""
        tasks = {n: p for n, p in sorted({**self.tasks, name: parts}.items()) if p}
        previous = {n: p for n, p in self.previous.items() if n != name}
        return self.model_copy(update={"tasks": tasks, "previous": previous})

    def edited(
        self, name: str, parts: list[PartEntry], undo: list[PartEntry] | None = None
    ) -> Manifest:
        """Set a task's parts. Undoing leads to ``undo``, or else the present ones."""
        undo = self.tasks.get(name, []) if undo is None else undo
        previous = dict(sorted({**self.previous, name: undo}.items()))
        changes = {"previous": previous, "version": VERSION}
        return self.with_task(name, parts).model_copy(update=changes)

    def growing_part(self, name: str, lack: str) -> PartEntry:
        """The only part of a task that grows. Any other is refused for ``lack``."""
        part, *others = self.parts(name)
        if others or not part.grows:
            reason = f"it holds trained subnetworks, so {lack}"
            remedy = "learn all its samples again with replace=True"
            if self.network:
                remedy = "forget it and learn it again, or use a pretrained backbone"
            raise refusal(f"task {name!r}", reason, remedy)
        return part

    def with_network(self, network: str | None) -> Manifest:
        """Name the file that holds all the parts."""
        return self.model_copy(update={"network": network})

    def parts(self, name: str) -> list[PartEntry]:
        """The parts of a task that the user named."""
        if name not in self.tasks:
            remedy = suggest(name, self.tasks) if self.tasks else "learn it first"
            raise refusal(f"task {name!r}", "the model has no such task", remedy)
        return self.tasks[name]

    def classes(self, name: str) -> dict[int, str]:
        """The name of each output of a task."""
        return dict(
            sorted(c for part in self.parts(name) for c in part.classes.items())
        )

    def columns(self, name: str | None) -> list[tuple[str, ...]]:
        """The columns that a task, or else each task, last learned from."""
        tasks = self.tasks if name is None else {name} & self.tasks.keys()
        return [self.tasks[task][-1].columns for task in tasks]

    def task_files(self, *names: str) -> dict[str, str]:
        """The files with which these tasks answer, each with its id."""
        parts = {name: self.parts(name) for name in names}
        if self.network and parts:
            return {f"network-{self.network}.safetensors": self.network}
        return {f: i for name in names for f, i in _weights(name, parts[name]).items()}

    def memory_files(self, name: str) -> dict[str, str]:
        """The files with which a task learns on, each with its id."""
        return _memories(name, self.parts(name))

    def paths(self) -> dict[str, str]:
        """All that belongs to the model but ``model.json``, each file with its id."""
        found = self.task_files(*self.tasks)
        for name, parts in (*self.tasks.items(), *self.previous.items()):
            found |= _weights(name, parts) | _memories(name, parts)
        found |= {DRAWN: self.base.drawn} if self.base.drawn else {}
        return found | ({COPY: ""} if self.base.kind == "copied" else {})


def _weights(name: str, parts: list[PartEntry]) -> dict[str, str]:
    """Classes without a memory are named by their place, as they are never replaced."""
    files: dict[str, str] = {}
    for position, part in enumerate(parts):
        by_id = part.memory or not part.classes
        ending = f".{part.id}" if by_id else f".{position + 1}" * bool(position)
        files |= {f"{_stem(name)}{ending}.safetensors": part.id} if part.id else {}
    return files


def _memories(name: str, parts: list[PartEntry]) -> dict[str, str]:
    ids = (part.memory for part in parts if part.memory)
    return {f"{_stem(name)}.{own}.samples.safetensors": own for own in ids}


def _stem(name: str) -> str:
    """How a task's files begin. No name leaves ``tasks/`` or collides, anywhere."""
    if not _PLAIN.fullmatch(name):
        letters = re.sub(r"[^a-z0-9]+", "-", name.lower())[:40].strip("-")
        name = f"{letters}~{hashlib.sha256(ascii(name).encode()).hexdigest()[:12]}"
    return f"tasks/{name}"
