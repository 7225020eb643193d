"""What an isolation method chose and owns, cut down to a few kB for the figures."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from avalanche_isolation.experiments.results import Result

# What a figure of a page's width can show: rows and columns, of so many layers.
_SAMPLE, _SAMPLED_LAYERS = (24, 48), 4


def pack_tasks(records: Sequence[Any], usage: Any) -> list[dict[str, Any]]:
    """Merge task records with a model's usage. Lists run over its ``layer_sizes``.

    ``keep`` has the keep ratios, in thousandths, of the epochs in which they changed.
    ``votes`` maps an older subnetwork to its mean cosines, in hundredths, and to a
    string with ``1`` for each reused layer.
    """
    layers, tasks = list(usage.layer_sizes), []
    by_subnetwork = {record.subnetwork: record for record in records}
    for owned in usage.tasks:
        task = {
            "owned": [owned.owned_by_layer.get(layer, 0) for layer in layers],
            "reused": owned.reused,
            "private": owned.private,
        }
        if record := by_subnetwork.get(owned.subnetwork):
            task |= {
                "rate": _rounded(record.rate),
                "base_accuracy": _rounded(record.base_accuracy),
                "probes": [
                    [_rounded(p.rate), _rounded(p.accuracy), _rounded(p.reward)]
                    for p in record.probes
                ],
                "keep": _pack_keep_ratios(record.keep_ratios, layers),
                "votes": _pack_votes(record.votes, layers),
            }
        tasks.append({k: v for k, v in task.items() if v not in (None, [], {})})
    return tasks


def unpack_records(result: Result) -> list[SimpleNamespace]:
    """Rebuild what the figures read of a strategy's records, without PyTorch.

    A vote keeps only its mean cosine.
    """
    records = []
    for index, task in enumerate(result.tasks):
        record = SimpleNamespace(
            subnetwork=index,
            rate=task.get("rate"),
            base_accuracy=task.get("base_accuracy"),
            probes=[
                SimpleNamespace(rate=rate, accuracy=accuracy, reward=reward)
                for rate, accuracy, reward in task.get("probes", ())
            ],
            votes=[
                SimpleNamespace(
                    subnetwork=int(older),
                    layer=layer,
                    cosines=() if cosine is None else (cosine / 100,),
                    reused=bit == "1",
                )
                for older, (cosines, bits) in task.get("votes", {}).items()
                for layer, cosine, bit in zip(result.layers, cosines, bits, strict=True)
                if bit != "-"
            ],
            keep_ratios=[],
        )
        row: list[int] = []
        for epoch in range(result.cell.settings.epochs if "keep" in task else 0):
            row = task["keep"].get(str(epoch), row)
            ratios = zip(result.layers, row, strict=True)
            record.keep_ratios.append({layer: n / 1000 for layer, n in ratios})
        records.append(record)
    return records


def unpack_usage(result: Result) -> SimpleNamespace:
    """Rebuild the part of a model's usage that says who owns how much."""
    tasks = [
        SimpleNamespace(
            subnetwork=index,
            owned_by_layer=dict(zip(result.layers, task.get("owned", ()), strict=True)),
        )
        for index, task in enumerate(result.tasks)
    ]
    return SimpleNamespace(layer_sizes=result.layers, tasks=tasks)


def pack_ownership(ownership: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Keep evenly spaced rows and columns of the owners of a few layers, if any."""
    names = list(ownership)
    if not any((owners >= 0).any() for owners in ownership.values()):
        return {}
    packed = {}
    for index in _spaced(len(names), _SAMPLED_LAYERS):
        owners = ownership[names[index]].cpu().numpy()
        owners = owners.reshape(len(owners), -1)
        sample = owners[np.ix_(*map(_spaced, owners.shape, _SAMPLE))].astype("<i2")
        packed[names[index]] = {
            "shape": sample.shape,
            "of": owners.shape,
            "owners": base64.b64encode(zlib.compress(sample.tobytes(), 9)).decode(),
        }
    return packed


def unpack_ownership(layer: Mapping[str, Any]) -> np.ndarray:
    """Return one layer's sample of owners, with -1 where free and -2 in a base."""
    raw = zlib.decompress(base64.b64decode(layer["owners"]))
    return np.frombuffer(raw, "<i2").reshape(layer["shape"])


def _spaced(size: int, most: int) -> np.ndarray:
    return np.linspace(0, size - 1, min(size, most)).round().astype(int)


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 4)


def _pack_keep_ratios(
    epochs: Sequence[Mapping[str, float]], layers: list[str]
) -> dict[str, list[int]]:
    rows = [[round(1000 * ratios.get(n, 1.0)) for n in layers] for ratios in epochs]
    return {str(i): row for i, row in enumerate(rows) if not i or row != rows[i - 1]}


def _pack_votes(votes: Sequence[Any], layers: list[str]) -> dict[str, list[Any]]:
    cast = {(vote.subnetwork, vote.layer): vote for vote in votes}
    packed: dict[str, list[Any]] = {}
    for older in sorted({subnetwork for subnetwork, _ in cast}):
        row = [cast.get((older, layer)) for layer in layers]
        packed[str(older)] = [
            [round(100 * np.mean(v.cosines)) if v and v.cosines else None for v in row],
            "".join(str(int(v.reused)) if v else "-" for v in row),
        ]
    return packed
