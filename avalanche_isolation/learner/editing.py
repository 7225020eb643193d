"""Taking tasks out of a model folder, and joining folders."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from avalanche_isolation._errors import refusal
from avalanche_isolation.learner import stores, weight_files
from avalanche_isolation.learner.bases import Origin
from avalanche_isolation.learner.folder import ModelFolder, Writer
from avalanche_isolation.learner.manifest import (
    Manifest,
    Part,
    network_file,
    task_file,
)
from avalanche_isolation.learner.stores import Stored


def forget(folder: ModelFolder, task: str, last: bool, trust: bool) -> None:
    """Remove a task, or only its newest part."""
    folder.manifest()  # Locking would make the folder.
    with folder.locked():
        before = folder.manifest()
        parts = before.parts(task)
        kept = parts[:-1] if last else []
        after, new = before.with_task(task, kept), {}
        if before.network and after.tasks:
            network = Origin.of(folder.path, before, trust).build()
            tasks = Stored.read(folder.path, before, [task]).on(network)
            store = tasks.predictor.store
            for index in reversed(tasks.subnetworks[task][len(kept) :]):
                store = store.without(index)
            tree = stores.network_tree(tasks.predictor.with_store(store), network)
            after = after.model_copy(update={"network": tree["id"]})
            new[network_file(tree["id"])] = weight_files.writer(tree)
        elif before.network:
            after = after.model_copy(update={"network": None})
        folder.commit(after, new)


def merge(folder: ModelFolder, others: Sequence[ModelFolder]) -> list[str]:
    """Add the tasks of ``others``, all or none. Return the names that gained a part."""
    sources = [other.read(partial(_Source.read, other)) for other in others]
    _merged(folder, folder.find(), sources)  # A refusal leaves no empty folder.
    with folder.locked():
        before = folder.find()
        after, new = _merged(folder, before, sources)
        folder.commit(after, new)
    older = before.tasks if before else {}
    return [name for name, parts in after.tasks.items() if parts != older.get(name)]


class _Source(NamedTuple):
    """A folder to merge, read whole."""

    place: str
    stored: Stored
    origin: Origin

    @classmethod
    def read(cls, folder: ModelFolder, manifest: Manifest) -> _Source:
        _check_separate(str(folder.path), manifest)
        stored = Stored.read(folder.path, manifest, manifest.tasks)
        origin = Origin.of(folder.path, manifest, False)
        if manifest.base.kind == "copied":
            origin.check_files()
        return cls(str(folder.path), stored, origin)


def _check_separate(place: str, manifest: Manifest) -> None:
    if manifest.network or manifest.base.kind == "network":
        reason = "its tasks share trained weights, so they cannot be merged"
        remedy = "learn them in turn into one folder, or on a pretrained backbone"
        raise refusal(place, reason, remedy)


def _merged(
    folder: ModelFolder, present: Manifest | None, sources: Sequence[_Source]
) -> tuple[Manifest, dict[str, Writer]]:
    merged = present or sources[0].stored.manifest.model_copy(update={"tasks": {}})
    first = str(folder.path) if present else sources[0].place
    _check_separate(first, merged)
    new = sources[0].origin.writers()
    for place, stored, _ in sources:
        own, again = stored.manifest, "learn its tasks again with the other's options"
        if not own.base.same_as(merged.base):
            reason = f"it is built on {own.base}, and {first} on {merged.base}"
            if str(own.base) == str(merged.base):
                reason = f"its {own.base} has other weights than that of {first}"
                if own.version != merged.version:
                    reason = "another release made it, and read the backbone otherwise"
                    again = f"learn its sources into {first}"
            raise refusal(place, reason, again)
        settings, others = (
            {"method": m.method} | m.preprocessing for m in (own, merged)
        )
        for key in sorted(settings.keys() | others.keys()):
            if (found := settings.get(key)) != (wanted := others.get(key)):
                reason = f"its {key} is {found}, and that of {first} is {wanted}"
                raise refusal(place, reason, again)
        for name, parts in own.tasks.items():
            for part, file in zip(parts, own.weight_files(name), strict=True):
                older = merged.tasks.get(name, [])
                if all(part.id != each.id for each in older):
                    _check_classes(place, name, part, older)
                    path = task_file(name, len(older))
                    new[path] = weight_files.writer(stored.trees[file])
                    merged = merged.with_task(name, [*older, part])
    return merged, new


def _check_classes(place: str, name: str, part: Part, older: Sequence[Part]) -> None:
    """Parts answer together, so an output must mean the same in all of them."""
    pairs = {pair for each in (part, *older) for pair in each.classes.items()}
    if not len(pairs) == len(dict(pairs)) == len({label for _, label in pairs}):
        reason = f"its task {name!r} has other classes than the task of that name"
        remedy = (
            "learn it under another name, or learn its source into the other folder"
        )
        raise refusal(place, reason, remedy)
