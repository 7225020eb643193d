"""Changing a task without its samples: forgetting, undoing and renaming."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from avalanche_isolation._errors import refusal, suggest
from avalanche_isolation.engine.state import Tree
from avalanche_isolation.learner.folder.base import Base
from avalanche_isolation.learner.folder.manifest import Manifest, PartEntry
from avalanche_isolation.learner.folder.memory import Memory
from avalanche_isolation.learner.folder.model_folder import ModelFolder
from avalanche_isolation.learner.folder.tasks import TaskFiles, grown_part, network_tree


@contextmanager
def _editing(folder: ModelFolder) -> Iterator[Manifest]:
    folder.manifest()  # Refuse a missing model, whose folder the lock would make.
    with folder.locked():
        yield folder.manifest()


def forget(folder: ModelFolder, task: str, last: bool, trust: bool) -> None:
    """Remove a task, or only undo its newest change."""
    with _editing(folder) as before:
        parts = before.parts(task)
        kept = _before_newest(before, task) if last else []
        after, trees = before.with_task(task, kept), []
        if not after.tasks:
            after = after.with_network(None)
        elif before.network and len(kept) < len(parts):
            network = Base.read(folder.path, before, trust).network()
            tasks = TaskFiles.read(folder.path, before, [task]).load(network)
            store = tasks.predictor.store
            for index in reversed(tasks.subnetworks[task][len(kept) :]):
                store = store.without(index)
            trees = [network_tree(tasks.predictor.with_store(store), network)]
            after = after.with_network(trees[0]["id"])
        folder.commit(after, trees)


def _before_newest(manifest: Manifest, task: str) -> list[PartEntry]:
    if task in manifest.previous:
        return manifest.previous[task]
    *older, newest = manifest.parts(task)
    if newest.grows or manifest.generates:
        reason = "its newest change is undone already, and no earlier state is kept"
        remedy = "learn it again with replace=True, or forget all of it"
        raise refusal(f"task {task!r}", reason, remedy)
    return older  # A part that does not grow is what one learn has added.


def forget_label(folder: ModelFolder, task: str, label: str, trust: bool) -> None:
    """Remove one class of a task."""
    with _editing(folder) as before:
        gone, classes = _class_id(before, task, label), before.classes(task)
        if len(classes) < 3:
            reason = "it would be left with one class, so nothing to tell apart"
            raise refusal(f"task {task!r}", reason, "forget the whole task")
        ids = {c: c for c in classes if c != gone}
        renamed = before.parts(task)[-1].renamed
        renamed = {old: new for old, new in renamed.items() if new != label}
        _renumber(folder, before, task, ids, renamed, trust)


def rename(folder: ModelFolder, task: str, old: str, new: str, trust: bool) -> None:
    """Give a class another name. If that is a class already, the two become one."""
    with _editing(folder) as before:
        moved, classes = _class_id(before, task, old), before.classes(task)
        if new == old:
            raise refusal("rename", f"both names are {old!r}", "give another new one")
        parts = before.parts(task)
        renamed = {a: new if b == old else b for a, b in parts[-1].renamed.items()}
        renamed = {a: b for a, b in (renamed | {old: new}).items() if a != new}
        if new not in classes.values():
            edited = [
                {"classes": {c: new if c == moved else n for c, n in p.classes.items()}}
                | {"renamed": renamed}
                for p in parts
            ]
            after = [p.model_copy(update=e) for p, e in zip(parts, edited, strict=True)]
            folder.commit(before.edited(task, after), [])
        elif len(classes) < 3:
            reason = "it would be left with one class, so nothing to tell apart"
            raise refusal(f"task {task!r}", reason, "choose a name that it lacks")
        else:
            ids = {c: c for c in classes} | {moved: _class_id(before, task, new)}
            _renumber(folder, before, task, ids, renamed, trust)


def _class_id(manifest: Manifest, task: str, name: str) -> int:
    ids = {label: c for c, label in manifest.classes(task).items()}
    if name not in ids:
        reason = f"it has no class {name!r}"
        raise refusal(f"task {task!r}", reason, suggest(name, ids))
    return ids[name]


def _renumber(
    folder: ModelFolder,
    before: Manifest,
    task: str,
    ids: Mapping[int, int],
    renamed: dict[str, str],
    trust: bool,
) -> None:
    part = before.growing_part(task, "a class cannot be removed or joined")
    files = TaskFiles.read(folder.path, before, [task], [task])
    memory = files.memories(task)[0].renumbered(ids)
    base, entry = Base.read(folder.path, before, trust), {"renamed": renamed}
    parts, trees = regrown(files, base, memory, part.model_copy(update=entry))
    folder.commit(before.edited(task, parts), trees)


def regrown(
    files: TaskFiles, base: Base, memory: Memory, entry: PartEntry
) -> tuple[list[PartEntry], list[Tree]]:
    """The parts and the new files of a growing task whose statistics have changed."""
    predictor = files.load(network := base.network()).predictor
    own = predictor.store.get(0)
    kind = own.route and own.route["kind"]
    part, trees, _ = grown_part(predictor, own, kind, memory, entry, [], network)
    return [part], trees
