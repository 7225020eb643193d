"""``model.json``: what a model folder holds. Replacing it is what changes the model.

A task has one *part* for each time that it was learned, and a part is one subnetwork.
On a base that never changes, each part is a file in ``tasks/``. Otherwise all parts
share weights, and are in one ``network-ID.safetensors``. No file is ever rewritten, and
each holds the id under which the manifest lists it.

The classes here are the file's schema: their fields are its keys, and their defaults
are what an absent key means. A test spells out both for each version.
"""

from __future__ import annotations

import hashlib
import json
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from avalanche_isolation._errors import refusal, suggest
from avalanche_isolation._text_table import one_line

FORMAT = "avalanche_isolation model folder"
#: Version 2 reads a backbone as its own library does. It only adds keys, to the base's
#: options and the preprocessing, so a folder of version 1 stays one as it learns on.
VERSION = 2
#: The weights that a backbone's classifier has, and its published files lack.
DRAWN = "base.safetensors"
#: The copy of a backbone that came from a folder.
COPY = "base"

_Id = Annotated[str, Field(pattern="^[0-9a-f]{8}$")]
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
    """

    name: str
    kind: Literal["published", "copied", "network"]
    modality: Literal["image", "text"] = "image"
    revision: str = ""
    sha256: str = ""
    options: dict[str, Any] = {}
    drawn: _Id | None = None
    outputs: Annotated[int, Field(ge=1, le=1_000_000)] = 2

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
    :param classes: The name of each of its outputs.
    :param samples: How many it was trained on.
    :param altered: How many of those were cut, as texts, or stretched, as images.
    :param accuracy: The task's on this part's held-out samples, from 0 to 1.
    :param bit_depths: Those of its images, if they are not 8.
    :param columns: Those of its table that held the inputs and the labels.
    :param folder: The name of its source's folder, if the source's own is generic.
    """

    id: _Id | None = None
    subnetwork: int | None = None
    classes: dict[int, str] = Field(min_length=1)
    samples: int | None = None
    altered: int = 0
    accuracy: float | None = None
    bit_depths: list[int] = []
    columns: tuple[str, str] | tuple[()] = ()
    folder: str = ""


class Manifest(_Entry):
    """The content of ``model.json``.

    :param method: ``graft`` or ``grapa-plus``; or another, if a study saved the model.
    :param network: The id of the file that holds all the parts, if they share one.
    """

    format: str = FORMAT
    version: int = VERSION
    method: str
    base: BaseEntry
    preprocessing: dict[str, Any]
    network: _Id | None = None
    tasks: dict[str, Annotated[list[PartEntry], Field(min_length=1)]] = {}

    @model_validator(mode="after")
    def _check_complete(self) -> Manifest:
        parts = (part for parts in self.tasks.values() for part in parts)
        if any((p.subnetwork if self.network else p.id) is None for p in parts):
            raise ValueError("a task does not say where its weights are")
        needed = {"image_size", "channels", "resize", "crop", "mean", "std"}
        needed = {"max_length"} if self.base.modality == "text" else needed
        if missing := sorted(needed - self.preprocessing.keys()):
            raise ValueError(f"its preprocessing lacks {', '.join(missing)}")
        return self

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
        """Set a task's parts; with none it goes. Tasks are kept in order of name."""
        tasks = sorted({**self.tasks, name: parts}.items())
        return self.model_copy(update={"tasks": {n: p for n, p in tasks if p}})

    def with_part(self, name: str, part: PartEntry) -> Manifest:
        """Add a part to a task, unless that has the very same file already."""
        older = self.tasks.get(name, [])
        known = part.id is not None and any(part.id == each.id for each in older)
        return self if known else self.with_task(name, [*older, part])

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
        """The files that hold these tasks, each with its id."""
        parts = [(n, i, part) for n in names for i, part in enumerate(self.parts(n))]
        if self.network and parts:
            return {f"network-{self.network}.safetensors": self.network}
        return {_task_file(name, i): str(part.id) for name, i, part in parts}

    def paths(self) -> dict[str, str]:
        """All that belongs to the model but ``model.json``, each file with its id."""
        found = self.task_files(*self.tasks)
        found |= {DRAWN: self.base.drawn} if self.base.drawn else {}
        return found | ({COPY: ""} if self.base.kind == "copied" else {})


def _task_file(name: str, position: int) -> str:
    """Where a part is. No name leaves ``tasks/`` or collides, on any system."""
    if not _PLAIN.fullmatch(name):
        letters = re.sub(r"[^a-z0-9]+", "-", name.lower())[:40].strip("-")
        name = f"{letters}~{hashlib.sha256(ascii(name).encode()).hexdigest()[:12]}"
    return f"tasks/{name}{f'.{position + 1}' if position else ''}.safetensors"
