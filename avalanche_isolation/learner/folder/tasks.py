"""From a model folder's files to tasks that can answer, and back."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from avalanche_isolation._errors import refusal
from avalanche_isolation.engine import state
from avalanche_isolation.engine.predictor import Predictor, TaskChoice
from avalanche_isolation.engine.state import Tree
from avalanche_isolation.learner.folder.manifest import Manifest
from avalanche_isolation.routing import ClassStatistics
from avalanche_isolation.subnets.io import files


class NamedTasks:
    """A predictor on a device, with the names of its tasks and of their classes.

    :param subnetworks: The ids of each task's subnetworks in ``predictor``.
    :ivar classes: The name of each output of each task.
    :ivar knows_unknown: Whether the router can tell inputs that are unlike every task.
    """

    def __init__(
        self,
        predictor: Predictor,
        subnetworks: Mapping[str, Sequence[int]],
        device: str = "cpu",
    ):
        store = predictor.store.converted(lambda tensor: tensor.to(device))
        self.predictor, self.subnetworks = predictor.with_store(store), subnetworks
        self.names, ids = list(subnetworks), list(subnetworks.values())
        named = [[store.get(index).class_names or {} for index in own] for own in ids]
        self.classes = [
            dict(sorted(c for p in own for c in p.items())) for own in named
        ]
        if store.sharing.shared_head:
            ids = [predictor.among()] * len(ids)
        self.choice = TaskChoice(ids, self.classes).to(device)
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

    :param trees: The content of each file, by its path in the folder.
    """

    manifest: Manifest
    names: list[str]
    trees: Mapping[str, Tree]

    @classmethod
    def read(cls, path: Path, manifest: Manifest, names: Iterable[str]) -> TaskFiles:
        """Read the files of these tasks, and no others."""
        ids = manifest.task_files(*(names := list(names)))
        return cls(manifest, names, {f: read_tree(path / f, ids[f]) for f in ids})

    def load(self, network: nn.Module, device: str = "cpu") -> NamedTasks:
        """Put the tasks on their base. They may share its tensors."""
        ids: Any = {name: [] for name in self.names}
        if self.manifest.network:
            ((place, tree),) = self.trees.items()
            tree = state.for_network(tree, network)
            predictor = state.load_model(tree, network, None, None, place)
            for name in self.names:
                ids[name] = [part.subnetwork for part in self.manifest.tasks[name]]
            return NamedTasks(predictor, ids, device)
        trees: list[Any] = []
        for label, name in enumerate(self.names):
            for file in self.manifest.task_files(name):
                ids[name].append(len(trees))
                trees.append((file, label, self.trees[file]))
        return NamedTasks(state.load_tasks(trees, network), ids, device)


def with_id(tree: Tree) -> Tree:
    """The content of a new file, with an id that depends on nothing else."""
    return tree | {"id": files.checksum(tree)}


def read_tree(path: Path, expected_id: str) -> Tree:
    """Read a file, which must be the one that the manifest lists."""
    remedy = "restore it from another copy of the folder, or forget its task"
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
