"""From a model folder's files to tasks that can answer, and back."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from avalanche_isolation._errors import refusal
from avalanche_isolation.engine import state
from avalanche_isolation.engine.growth import grown
from avalanche_isolation.engine.predictor import Predictor, TaskChoice
from avalanche_isolation.engine.state import Tree
from avalanche_isolation.learner.folder.manifest import Manifest, PartEntry
from avalanche_isolation.learner.folder.memory import Memory
from avalanche_isolation.routing import ClassStatistics
from avalanche_isolation.subnets.io import files
from avalanche_isolation.subnets.objectives import as_objective
from avalanche_isolation.subnets.store.subnetwork import Subnetwork


class NamedTasks:
    """A predictor on a device, with the names of its tasks and of their classes.

    :param parts: Those of each task. Parts with files of their own are the predictor's
        subnetworks, in this order.
    :param any_task: As for ``TaskChoice``.
    :ivar subnetworks: The ids of each task's subnetworks in ``predictor``.
    :ivar classes: The name of each output of each task.
    :ivar knows_unknown: Whether the router can tell inputs that are unlike every task.
    """

    def __init__(
        self,
        predictor: Predictor,
        parts: Mapping[str, Sequence[PartEntry]],
        device: str = "cpu",
        any_task: bool = False,
    ):
        store = predictor.store.converted(lambda tensor: tensor.to(device))
        in_turn, named = iter(store.subnetworks), dict(store.subnetworks)
        self.names, self.subnetworks = (
            list(parts),
            {name: list[int]() for name in parts},
        )
        for name, part in ((n, p) for n, own in parts.items() for p in own):
            index = next(in_turn) if part.subnetwork is None else part.subnetwork
            if not {*store.get(index).classes} <= part.classes.keys() or (
                part.grows and len(part.classes) > len(store.get(index).classes)
            ):
                reason = (
                    f"it lists other classes for {name!r} than the task has learned"
                )
                raise refusal(
                    "model.json", reason, "restore it, and use rename or forget"
                )
            named[index] = replace(named[index], class_names=part.classes)
            self.subnetworks[name].append(index)
        self.predictor = predictor.with_store(replace(store, subnetworks=named))
        self.classes = [
            dict(sorted(c for part in own for c in part.classes.items()))
            for own in parts.values()
        ]
        ids = list(self.subnetworks.values())
        if store.sharing.shared_head:
            ids = [predictor.among()] * len(ids)
        self.choice = TaskChoice(ids, self.classes, any_task).to(device)
        router = predictor.router
        self.knows_unknown = predictor.routes and isinstance(router, ClassStatistics)

    def check_routes(self) -> None:
        """Refuse to choose among several subnetworks without a router."""
        if len(self.choice.among) > 1 and not self.predictor.routes:
            reason = "it was trained without a router, so it cannot choose a task"
            raise refusal("model", reason, "pass task=")


@dataclass(frozen=True)
class TaskFiles:
    """The files of some tasks, read into memory from one state of a folder.

    :param trees: The content of each file, by its id.
    """

    manifest: Manifest
    names: list[str]
    trees: Mapping[str, Tree]

    @classmethod
    def read(
        cls,
        path: Path,
        manifest: Manifest,
        names: Iterable[str],
        learning: Iterable[str] = (),
    ) -> TaskFiles:
        """Read the files of these tasks, and the memories of those in ``learning``."""
        ids = manifest.task_files(*(names := list(names)))
        for name in learning:
            ids |= manifest.memory_files(name)
        return cls(manifest, names, {i: read_tree(path / f, i) for f, i in ids.items()})

    def memories(self, name: str) -> list[Memory]:
        """Those of a task's parts that have one."""
        ids = (part.memory for part in self.manifest.parts(name) if part.memory)
        return [Memory.from_tree(self.trees[each]) for each in ids]

    def load(self, network: nn.Module, device: str = "cpu") -> NamedTasks:
        """Put the tasks on their base. They may share its tensors."""
        manifest = self.manifest
        trees = [
            (file, label, self.trees[own])
            for label, name in enumerate(self.names)
            for file, own in manifest.task_files(name).items()
        ]
        if manifest.network:
            place, _, tree = trees[0]
            tree = state.for_network(tree, network)
            predictor = state.load_model(tree, network, None, None, place)
        else:
            predictor = state.load_tasks(
                trees, network, as_objective(manifest.base.objective)
            )
        parts = {name: manifest.tasks[name] for name in self.names}
        return NamedTasks(predictor, parts, device, any_task=manifest.version < 3)


def grown_part(
    predictor: Predictor,
    own: Subnetwork,
    kind: Any,
    memory: Memory,
    entry: PartEntry,
    frozen: Sequence[PartEntry],
    network: nn.Module,
) -> tuple[PartEntry, list[Tree], Predictor]:
    """A growing part as its statistics have it now, its files, and the whole task.

    :param entry: All of the part that neither its files nor ``memory`` decide.
    :param frozen: The task's other parts, with which it shares the ids of classes.
    """
    used = sorted({*memory.classes.values()})
    ids = {old: old if frozen else new for new, old in enumerate(used)}
    if any(old != new for old, new in ids.items()):
        memory = memory.renumbered(ids)
    assert memory.growth is not None
    own = grown(predictor.store, own, memory.growth, kind)
    predictor = predictor.with_store(predictor.store.with_subnetwork(len(frozen), own))
    trees = [
        with_id(state.task_tree(predictor, len(frozen), network)),
        with_id(memory.tree()),
    ]
    changes = {
        "id": trees[0]["id"],
        "memory": trees[1]["id"],
        "grows": True,
        "classes": {new: entry.classes[old] for old, new in ids.items()},
        "samples": len(memory.classes),
        "altered": min(entry.altered, len(memory.classes)),
    }
    return entry.model_copy(update=changes), trees, predictor


def network_tree(predictor: Predictor, network: nn.Module) -> Tree:
    """The file of tasks that share weights. The manifest has their classes' names."""
    store = predictor.store
    unnamed = {i: replace(s, class_names=None) for i, s in store.subnetworks.items()}
    predictor = predictor.with_store(replace(store, subnetworks=unnamed))
    return with_id(state.model_tree(predictor, network))


def with_id(tree: Tree) -> Tree:
    """The content of a new file, with an id that depends on nothing else."""
    return tree | {"id": files.checksum(tree)}


def read_tree(path: Path, expected_id: str) -> Tree:
    """Read a file, which must be the one that the manifest lists."""
    remedy = "restore it from another copy of the folder, or replace or forget its task"
    if not path.is_file():
        raise refusal(str(path), "it is missing", remedy)
    tree = files.read(path)
    if tree.get("id") != expected_id:
        raise refusal(str(path), "it is not the file that model.json lists", remedy)
    return tree


def portable(preprocessing: Mapping[str, Any]) -> dict[str, Any]:
    """A benchmark's preprocessing, without paths and what differs among tasks."""
    others = ("backbone", "revision", "tokenizer", "bit_depths")
    own = {key: value for key, value in preprocessing.items() if key not in others}
    return json.loads(json.dumps(own))
