"""From a model folder's files to tasks that can answer, and back."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from avalanche_isolation.engine import state
from avalanche_isolation.engine.predictor import Predictor
from avalanche_isolation.learner import weight_files
from avalanche_isolation.learner.answering import Answerer
from avalanche_isolation.learner.manifest import Manifest
from avalanche_isolation.learner.weight_files import Tree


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

    def on(self, network: nn.Module, device: str = "cpu") -> Answerer:
        """Put the tasks on their base. They may share its tensors."""
        ids: Any = {name: [] for name in self.names}
        if self.manifest.network:
            ((place, tree),) = self.trees.items()
            tree = state.for_network(tree, network)
            for name in self.names:
                ids[name] = [part.subnetwork for part in self.manifest.tasks[name]]
            return Answerer(
                state.load_model(tree, network, None, None, place), ids, device
            )
        trees: list[Any] = []
        for label, name in enumerate(self.names):
            for file in self.manifest.weight_files(name):
                ids[name].append(len(trees))
                trees.append((file, label, self.trees[file]))
        return Answerer(state.load_tasks(trees, network), ids, device)


def part_tree(predictor: Predictor, index: int, network: nn.Module) -> Tree:
    """The file of one subnetwork on a base that never changes."""
    return weight_files.stamped(state.task_tree(predictor, index, network))


def network_tree(predictor: Predictor, network: nn.Module) -> Tree:
    """The file of subnetworks that share weights. ``IsolatedModel.load`` opens it."""
    return weight_files.stamped(state.model_tree(predictor, network))


def portable(preprocessing: Mapping[str, Any]) -> dict[str, Any]:
    """A benchmark's preprocessing, without paths and what differs among tasks."""
    others = ("backbone", "revision", "tokenizer", "bit_depths")
    own = {key: value for key, value in preprocessing.items() if key not in others}
    return json.loads(json.dumps(own))
