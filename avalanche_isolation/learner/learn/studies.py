"""Keeping the model that a study's cell has trained."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from avalanche_isolation._files import readable
from avalanche_isolation.engine.state import ROUTERS, task_tree
from avalanche_isolation.experiments.protocol.cells import Cell
from avalanche_isolation.experiments.running.building import Site, open_backbone
from avalanche_isolation.learner.folder.base import NETWORKS, Base
from avalanche_isolation.learner.folder.manifest import Manifest, PartEntry
from avalanche_isolation.learner.folder.model_folder import ModelFolder
from avalanche_isolation.learner.folder.tasks import network_tree, portable, with_id
from avalanche_isolation.models import IsolatedModel


def save_cell(
    strategy: Any, benchmark: Any, cell: Cell, site: Site, path: Path
) -> None:
    """Fill the empty folder ``path``: as a model folder, where one can hold the model.

    Otherwise it gets the strategy's own file, or else the model's ``state_dict``.
    """
    model = strategy.model
    if (base := _base(model, benchmark, cell, site)) is not None:
        _write_folder(model.cpu(), base, benchmark, cell, ModelFolder(path))
    elif hasattr(strategy, "save") and hasattr(strategy, "restore"):
        strategy.save(path / "strategy.safetensors")
    else:
        state = {k: v.cpu().contiguous().clone() for k, v in model.state_dict().items()}
        save_file(state, path / "state_dict.safetensors")


def _base(model: Any, benchmark: Any, cell: Cell, site: Site) -> Base | None:
    """The base of a classifier that a model folder can build again without code."""
    if not isinstance(model, IsolatedModel):
        return None
    store, router = model.predictor.store, model.predictor.router
    if (
        not model.objective.exclusive_classes
        or (router is not None and router.name not in ROUTERS)
        or store.sharing.batch_statistics  # An answer would depend on the other inputs.
        or model.class_names.keys() != model.subnetworks.keys()
        or "tokenizer" in cell.stream.options
        or cell.model.options.get("cached")
    ):
        return None
    size = benchmark.info.preprocessing.get("image_size")
    if cell.model.name in NETWORKS:
        return Base.of_network(cell.model.name, size, cell.model.options)
    backbone = open_backbone(cell.model, site)
    if backbone is None or (backbone.local and backbone.trust_remote_code):
        return None
    base = Base.of_backbone(backbone, size)
    tensors = {**store.ledger.values, **store.initial}
    return base.with_drawn({n: tensors[n].cpu() for n in base.drawn})


def _write_folder(
    model: IsolatedModel, base: Base, benchmark: Any, cell: Cell, folder: ModelFolder
) -> None:
    predictor, store = model.predictor, model.predictor.store
    preprocessing = portable(benchmark.info.preprocessing)
    shared = {"outputs": benchmark.n_classes} if store.sharing.shared_head else {}
    entry = base.entry.model_copy(update=shared)
    manifest = Manifest(
        method=cell.method.name, base=entry, preprocessing=preprocessing
    )
    trees, columns = [], [source.columns for source in benchmark.info.sources]
    own_files = cell.method.name == "graft" and base.backbone is not None
    if not own_files:
        whole = predictor.with_store(replace(store, preprocessing=preprocessing))
        trees.append(network_tree(whole, model.module))
        manifest = manifest.with_network(trees[0]["id"])
    for index, name in _task_names(model, benchmark, cell).items():
        if own_files:
            trees.append(with_id(task_tree(predictor, index, model.module)))
        part = PartEntry(
            id=trees[-1]["id"] if own_files else None,
            subnetwork=None if own_files else index,
            classes=model.class_names[index],
            columns=columns[0] if len({*columns}) == 1 else (),
            bit_depths=benchmark.info.preprocessing.get("bit_depths", []),
        )
        manifest = manifest.with_task(name, [*manifest.tasks.get(name, []), part])
    with folder.locked():
        base.commit(folder, manifest, trees)


def _task_names(model: IsolatedModel, benchmark: Any, cell: Cell) -> dict[int, str]:
    """The task of each subnetwork. Those of one label are one, if they can be."""
    names, labels = list(map(readable, benchmark.info.names)), model.subnetworks
    joined = model.routes or model.predictor.store.sharing.shared_head
    if joined and benchmark.info.scenario != "task":
        own = "sources" in cell.stream.options
        return dict.fromkeys(labels, "all" if own else cell.stream.name)
    first = benchmark.train_stream[0].task_label
    places = {i: label - first if joined else i for i, label in labels.items()}
    found = {place: names[place % len(names)] for place in places.values()}
    counts = Counter(found.values())
    return {
        index: found[place] + (f" ({place + 1})" if counts[found[place]] > 1 else "")
        for index, place in places.items()
    }
