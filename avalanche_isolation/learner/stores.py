"""From a model folder's files to a ``TaskStore``, and back."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from avalanche_isolation._errors import refusal
from avalanche_isolation.learner import weight_files
from avalanche_isolation.learner.manifest import Manifest
from avalanche_isolation.learner.weight_files import Tree
from avalanche_isolation.routing import ClassStatistics, InputStatistics, Router
from avalanche_isolation.subnets.batches import Calling
from avalanche_isolation.subnets.heads import Head
from avalanche_isolation.subnets.io import snapshot
from avalanche_isolation.subnets.layout import analyse
from avalanche_isolation.subnets.modules import named_tensors
from avalanche_isolation.subnets.store.ledger import Ledger, unowned
from avalanche_isolation.subnets.store.tasks import Sharing, TaskStore, skeleton_of

ROUTERS = {router.name: router for router in (ClassStatistics(), InputStatistics())}


@dataclass(frozen=True)
class Tasks:
    """Some tasks of a model, ready to run.

    :param subnetworks: The ids of each task's parts in ``store``.
    """

    store: TaskStore
    router: Router | None
    subnetworks: Mapping[str, list[int]]

    def classes(self, name: str) -> dict[int, str]:
        """The name of each output of a task."""
        parts = (self.store.subnetworks[index] for index in self.subnetworks[name])
        return dict(sorted(c for p in parts for c in (p.class_names or {}).items()))


@dataclass(frozen=True)
class Stored:
    """Some tasks of a model as they were read, all in one state of the folder.

    :param trees: The content of each file, by its path in the folder.
    """

    manifest: Manifest
    names: list[str]
    trees: Mapping[str, Tree]

    @classmethod
    def read(cls, path: Path, manifest: Manifest, names: Iterable[str]) -> Stored:
        """Read the files of these tasks, and no others."""
        names = [name for name in names if manifest.parts(name)]
        ids = {f: i for name in names for f, i in manifest.weight_files(name).items()}
        trees = {file: weight_files.read(path / file, ids[file]) for file in ids}
        return cls(manifest, names, trees)

    def on(self, network: nn.Module) -> Tasks:
        """Put the tasks on their base. They may share its tensors."""
        (place, first), *_ = self.trees.items()
        if self.manifest.network:
            store = snapshot.store_from_tree(first["model"], network, place)
            ids: Any = {
                name: [part.subnetwork for part in self.manifest.tasks[name]]
                for name in self.names
            }
            return Tasks(store, ROUTERS.get(first["router"]), ids)
        store, given = _empty_store(network, first, place), named_tensors(network)
        subnetworks: dict[int, Any] = {}
        ids = {name: [] for name in self.names}
        for label, name in enumerate(self.names):
            for file in self.manifest.weight_files(name):
                saved = self.trees[file]["subnetwork"] | {"label": label}
                _check_names([*saved["private"], *saved["changes"]], given, file)
                ids[name].append(len(subnetworks))
                subnetworks[len(subnetworks)] = snapshot.subnetwork_from_tree(
                    saved, given, store.sharing, file
                )
        store = replace(store, subnetworks=subnetworks, next_id=len(subnetworks))
        return Tasks(store, ROUTERS.get(first["router"]), ids)


def part_tree(store: TaskStore, index: int, router: Router | None) -> Tree:
    """The file of one subnetwork on a base that never changes."""
    return weight_files.stamped(
        {
            "head": asdict(store.layout.head),
            "calling": asdict(store.layout.calling),
            "sharing": asdict(store.sharing),
            "router": router and router.name,
            "subnetwork": snapshot.subnetwork_tree(store.get(index)) | {"label": 0},
        }
    )


def network_tree(store: TaskStore, router: Router | None) -> Tree:
    """The file of subnetworks that share weights. ``IsolatedModel.load`` opens it."""
    return weight_files.stamped(
        {
            "model": snapshot.store_tree(store),
            "router": router and router.name,
            "objective": {"name": "classification", "options": {}},
        }
    )


def portable(preprocessing: Mapping[str, Any]) -> dict[str, Any]:
    """A benchmark's preprocessing, without paths and what differs among tasks."""
    others = ("backbone", "revision", "tokenizer", "bit_depths")
    own = {key: value for key, value in preprocessing.items() if key not in others}
    return json.loads(json.dumps(own))


def _check_names(names: Iterable[str], given: Mapping[str, Any], place: str) -> None:
    if missing := [name for name in names if name not in given]:
        reason = f"the backbone, as it is built here, has no {missing[0]}"
        remedy = "install the release of transformers or timm that learned the task"
        raise refusal(place, reason, remedy)


def _empty_store(network: nn.Module, part: Tree, place: str) -> TaskStore:
    """Like ``TaskStore.open``, without a copy of the base."""
    head, tensors = Head(**part["head"]), named_tensors(network)
    _check_names(head.axes, tensors, place)
    head = replace(
        head,
        width=next((tensors[n].shape[a] for n, a in head.axes.items()), head.width),
    )
    layout = analyse(network, head, Calling(**part["calling"]))
    values = {name: tensors[name].detach() for name in layout.shared}
    owners = {name: unowned(value, True) for name, value in values.items()}
    return TaskStore(
        layout,
        Sharing(**part["sharing"]),
        skeleton_of(network),
        Ledger(values, owners, dict.fromkeys(values, 0.0)),
        {name: tensors[name].detach() for name in layout.private + layout.frozen},
        seed=0,
    )
