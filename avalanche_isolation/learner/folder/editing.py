"""Taking tasks out of a model folder, and joining folders."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from avalanche_isolation._errors import refusal
from avalanche_isolation.engine.state import model_tree
from avalanche_isolation.learner.folder.base import Base
from avalanche_isolation.learner.folder.manifest import Manifest, PartEntry
from avalanche_isolation.learner.folder.model_folder import ModelFolder
from avalanche_isolation.learner.folder.tasks import TaskFiles, with_id


def forget(folder: ModelFolder, task: str, last: bool, trust: bool) -> None:
    """Remove a task, or only its newest part."""
    folder.manifest()  # Refuse a missing model, whose folder the lock would make.
    with folder.locked():
        before = folder.manifest()
        kept = before.parts(task)[: -1 if last else 0]
        after, trees = before.with_task(task, kept).with_network(None), []
        if before.network and after.tasks:
            network = Base.read(folder.path, before, trust).network()
            tasks = TaskFiles.read(folder.path, before, [task]).load(network)
            store = tasks.predictor.store
            for index in reversed(tasks.subnetworks[task][len(kept) :]):
                store = store.without(index)
            trees = [with_id(model_tree(tasks.predictor.with_store(store), network))]
            after = after.with_network(trees[0]["id"])
        folder.commit(after, trees)


def merge(folder: ModelFolder, others: Sequence[ModelFolder]) -> list[str]:
    """Add the tasks of ``others``, all or none. Return the names that gained a part."""
    read = [other.read(partial(_read_whole, other)) for other in others]
    files, bases = zip(*read, strict=True)
    added = {str(o.path): f.manifest for o, f in zip(others, files, strict=True)}
    _merged(folder, added)  # Refuse before the lock makes an empty folder.
    with folder.locked():
        before, after = folder.find(), _merged(folder, added)
        bases[0].commit(folder, after, [t for f in files for t in f.trees.values()])
    older = before.tasks if before else {}
    return [name for name, parts in after.tasks.items() if parts != older.get(name)]


def _read_whole(folder: ModelFolder, manifest: Manifest) -> tuple[TaskFiles, Base]:
    _check_separate(str(folder.path), manifest)
    base = Base.read(folder.path, manifest, trust=False)
    if manifest.base.kind == "copied":
        base.check_files()
    return TaskFiles.read(folder.path, manifest, manifest.tasks), base


def _check_separate(place: str, manifest: Manifest) -> None:
    if manifest.network or manifest.base.kind == "network":
        reason = "its tasks share trained weights, so they cannot be merged"
        remedy = "learn them in turn into one folder, or on a pretrained backbone"
        raise refusal(place, reason, remedy)


def _merged(folder: ModelFolder, added: Mapping[str, Manifest]) -> Manifest:
    """The folder's manifest with the tasks of others, which are given by their path."""
    first, merged = str(folder.path), folder.find()
    if merged is None:
        first = next(iter(added))
        merged = added[first].model_copy(update={"tasks": {}})
    _check_separate(first, merged)
    for place, own in added.items():
        again = "learn its tasks again with the other's options"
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
            for part in parts:
                merged = merged.with_part(name, part)
            _check_classes(place, name, merged.tasks[name])
    return merged


def _check_classes(place: str, name: str, parts: Sequence[PartEntry]) -> None:
    """Parts answer together, so an output must mean the same in all of them."""
    pairs = {pair for part in parts for pair in part.classes.items()}
    if not len(pairs) == len(dict(pairs)) == len({label for _, label in pairs}):
        reason = f"its task {name!r} has other classes than the task of that name"
        remedy = (
            "learn it under another name, or learn its source into the other folder"
        )
        raise refusal(place, reason, remedy)
