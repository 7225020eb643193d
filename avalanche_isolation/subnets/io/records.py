"""Task records for a file. Votes grow with the square of the tasks, so are tensors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from avalanche_isolation.subnets.records import Probe, TaskRecord, Vote


def records_tree(records: Iterable[TaskRecord]) -> dict[str, Any]:
    """The records, with each layer's name stored once."""
    layers: dict[str, int] = {}

    def place(name: str) -> int:
        return layers.setdefault(name, len(layers))

    def packed(record: TaskRecord) -> dict[str, Any]:
        votes, epochs = record.votes, list(enumerate(record.keep_ratios))
        tables = {
            "votes": [
                (v.subnetwork, place(v.layer), v.reused, len(v.cosines)) for v in votes
            ],
            "cosines": [cosine for vote in votes for cosine in vote.cosines],
            "probes": [(p.rate, p.accuracy, p.reward) for p in record.probes],
            "keep_ratios": [(i, place(n), r) for i, e in epochs for n, r in e.items()],
        }
        tensors = {k: torch.tensor(v, dtype=torch.float64) for k, v in tables.items()}
        return tensors | {
            "subnetwork": record.subnetwork,
            "label": record.label,
            "rate": record.rate,
            "base_accuracy": record.base_accuracy,
            "extra_steps": record.extra_steps,
            "epochs": len(epochs),
        }

    return {"tasks": [packed(record) for record in records], "layers": list(layers)}


def records_from_tree(tree: Mapping[str, Any]) -> list[TaskRecord]:
    """Undo :func:`records_tree`."""
    layers, records = tree["layers"], []
    for saved in tree["tasks"]:
        cosines = iter(saved["cosines"].tolist())
        votes = [
            Vote(owner, layers[layer], tuple(next(cosines) for _ in range(n)), bool(on))
            for owner, layer, on, n in saved["votes"].long().tolist()
        ]
        probes = [Probe(*row) for row in saved["probes"].tolist()]
        ratios: list[dict[str, float]] = [{} for _ in range(saved["epochs"])]
        for epoch, layer, ratio in saved["keep_ratios"].tolist():
            ratios[int(epoch)][layers[int(layer)]] = ratio
        record = TaskRecord(
            subnetwork=saved["subnetwork"],
            label=saved["label"],
            rate=saved["rate"],
            base_accuracy=saved["base_accuracy"],
            votes=votes,
            probes=probes,
            keep_ratios=ratios,
            extra_steps=saved["extra_steps"],
        )
        records.append(record)
    return records
