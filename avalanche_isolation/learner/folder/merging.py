"""Adding the tasks of other model folders."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from avalanche_isolation._errors import IsolationError, refusal
from avalanche_isolation.engine.state import Tree
from avalanche_isolation.learner.folder.base import Base
from avalanche_isolation.learner.folder.editing import regrown
from avalanche_isolation.learner.folder.manifest import Manifest, PartEntry
from avalanche_isolation.learner.folder.memory import Memory
from avalanche_isolation.learner.folder.model_folder import ModelFolder
from avalanche_isolation.learner.folder.tasks import TaskFiles
from avalanche_isolation.subnets.io.files import checksum


def merge(folder: ModelFolder, others: Sequence[ModelFolder], trust: bool) -> list[str]:
    """Add the tasks of ``others``, all or none. Return the names that have changed."""
    read = [other.read(partial(_read_whole, other, trust)) for other in others]
    added = [(str(o.path), files) for o, (files, _) in zip(others, read, strict=True)]
    base = read[0][1]
    if folder.find() is None:
        _merged(folder, added, base)  # Refuse before the lock makes an empty folder.
    with folder.locked():
        before, (after, trees) = folder.find(), _merged(folder, added, base)
        base.commit(folder, after, trees)
    older = before.tasks if before else {}
    return [name for name, parts in after.tasks.items() if parts != older.get(name)]


def _read_whole(
    folder: ModelFolder, trust: bool, manifest: Manifest
) -> tuple[TaskFiles, Base]:
    _check_separate(str(folder.path), manifest)
    base = Base.read(folder.path, manifest, trust)
    if manifest.base.kind == "copied":
        base.check_files()
    return TaskFiles.read(folder.path, manifest, manifest.tasks, manifest.tasks), base


def _check_separate(place: str, manifest: Manifest) -> None:
    if manifest.network or manifest.base.kind == "network":
        reason = "its tasks share trained weights, so they cannot be merged"
        remedy = "learn them in turn into one folder, or on a pretrained backbone"
        raise refusal(place, reason, remedy)


def _merged(
    folder: ModelFolder, added: Sequence[tuple[str, TaskFiles]], base: Base
) -> tuple[Manifest, list[Tree]]:
    """The folder's manifest with the tasks of others, and the files that it needs."""
    first, start = str(folder.path), folder.find()
    if start is None:
        first, other = added[0]
        start = other.manifest.model_copy(update={"tasks": {}, "previous": {}})
    _check_separate(first, start)
    shared = [name for name in start.tasks if any(name in f.names for _, f in added)]
    trees = dict(TaskFiles.read(folder.path, start, shared, shared).trees)
    merged = start
    for place, files in added:
        _check_same_base(place, files.manifest, first, start)
        trees |= files.trees
        for name, parts in files.manifest.tasks.items():
            own = merged.tasks.get(name, [])
            if len(own) == len(parts) == 1 and own[0].grows and parts[0].grows:
                pair = [TaskFiles(m, [name], trees) for m in (merged, files.manifest)]
                parts, new = _joined(place, name, pair, base)
                trees |= {tree["id"]: tree for tree in new}
            else:
                parts = own + [p for p in parts if all(p.id != o.id for o in own)]
                _check_classes(place, name, parts)
            if parts != own:
                merged = merged.edited(name, parts, start.tasks.get(name, []))
    return merged, list(trees.values())


def _check_same_base(place: str, own: Manifest, first: str, merged: Manifest) -> None:
    again = "learn its tasks again with the other's options"
    if own.base.objective != merged.base.objective:
        reason = (
            f"it is for {own.base.objective}, and {first} for {merged.base.objective}"
        )
        raise refusal(place, reason, "keep them as two folders")
    if not own.base.same_as(merged.base):
        reason = f"it is built on {own.base}, and {first} on {merged.base}"
        if str(own.base) == str(merged.base):
            reason = f"its {own.base} has other weights than that of {first}"
            if own.base.options != merged.base.options:
                reason = "another release made it, and read the backbone otherwise"
                again = f"learn its sources into {first}"
        raise refusal(place, reason, again)
    settings, others = ({"method": m.method} | m.preprocessing for m in (own, merged))
    for key in sorted(settings.keys() | others.keys()):
        if (found := settings.get(key)) != (wanted := others.get(key)):
            reason = f"its {key} is {found}, and that of {first} is {wanted}"
            raise refusal(place, reason, again)


def _joined(
    place: str, name: str, pair: Sequence[TaskFiles], base: Base
) -> tuple[list[PartEntry], list[Tree]]:
    """One growing task from two. If one has all the other's samples, that stays."""
    parts = [files.manifest.tasks[name][0] for files in pair]
    ours, theirs = memories = [files.memories(name)[0] for files in pair]
    labelled = [
        {(key, part.classes[label]) for key, label in memory.classes.items()}
        for part, memory in zip(parts, memories, strict=True)
    ]
    for part, own, other in zip(parts, labelled, labelled[::-1], strict=True):
        if own >= other:
            return [part], []
    stored = [pair[0].trees[str(part.id)]["subnetwork"] for part in parts]
    features = [{"mask": s["changes"], "kind": s["route"]["kind"]} for s in stored]
    if len(set(map(checksum, features))) > 1:
        raise _unmergeable(place, name, "has another mask or other features than")
    if count := len(ours.classes.keys() & theirs.classes.keys()):
        raise _unmergeable(place, name, f"shares {count:,} sample(s) with")
    ids = {label: c for c, label in parts[0].classes.items()}
    for label in parts[1].classes.values():
        ids.setdefault(label, max(ids.values()) + 1)
    theirs = theirs.renumbered({c: ids[n] for c, n in parts[1].classes.items()})
    assert ours.growth is not None and theirs.growth is not None
    both = Memory({**ours.classes, **theirs.classes}, ours.growth.joined(theirs.growth))
    renamed = parts[1].renamed | parts[0].renamed
    changes = {
        "classes": {c: label for label, c in ids.items()},
        "altered": parts[0].altered + parts[1].altered,
        "bit_depths": sorted({*parts[0].bit_depths, *parts[1].bit_depths}),
        "renamed": {old: new for old, new in renamed.items() if old not in ids},
    }
    return regrown(pair[0], base, both, parts[0].model_copy(update=changes))


def _unmergeable(place: str, name: str, how: str) -> IsolationError:
    reason = f"its task {name!r} {how} the task of that name"
    remedy = "learn it under another name, or learn its source into the other folder"
    return refusal(place, reason, remedy)


def _check_classes(place: str, name: str, parts: Sequence[PartEntry]) -> None:
    """Parts answer together, so an output must mean the same in all of them."""
    if len(parts) > 1 and not parts[0].classes:
        raise _unmergeable(place, name, "generates with another mask than")
    pairs = {pair for part in parts for pair in part.classes.items()}
    if not len(pairs) == len(dict(pairs)) == len({label for _, label in pairs}):
        raise _unmergeable(place, name, "has other classes than")
