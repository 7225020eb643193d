"""A linear head on a frozen network, whose features are computed once and kept."""

from __future__ import annotations

import hashlib
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_isolation._errors import refusal
from avalanche_isolation._files import cache_folder, user_path
from avalanche_isolation.engine.growth import frozen_base
from avalanche_isolation.routing.base import Network
from avalanche_isolation.routing.features.frozen_base import BaseFeatures, find_taps
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.modules import clone, named_tensors
from avalanche_isolation.subnets.precision import full_precision

_WAIT = 600  # Seconds for which a process waits while another one writes.
_PROBE_TOKENS = 4  # Enough for any two ways of pooling to differ.
_ROUNDING = 1e-2  # Of their length. Devices and libraries change features by far less.


def _digest(tensors: Iterable[Tensor], start: bytes = b"") -> bytes:
    found = hashlib.sha256(start)
    for tensor in tensors:
        found.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        flat = tensor.detach().cpu().contiguous().view(-1)
        found.update(flat.view(torch.uint8).numpy().data)
    return found.digest()


def _samples(x: Inputs) -> Iterator[list[Tensor]]:
    """The tensors of each sample, without the padding that its batch gave it."""
    x = batches.move(x, torch.device("cpu"))
    mask = x.get("attention_mask") if isinstance(x, Mapping) else None
    for row in range(batches.count(x)):
        yield [
            t[row][mask[row] != 0]
            if mask is not None and t.shape == mask.shape
            else t[row]
            for t in batches.tensors_in(x)
        ]


def _probe(x: Inputs) -> Inputs:
    """One made-up sample like those of ``x``, whatever the length of its texts."""
    mask = x.get("attention_mask") if isinstance(x, Mapping) else None

    def ones(like: Tensor) -> Tensor:
        text = mask is not None and like.shape == mask.shape
        return like.new_ones((1, _PROBE_TOKENS) if text else (1, *like.shape[1:]))

    return batches.map_tensors(ones, x)


class _Base:
    """The frozen network and its file of features. All copies of a model share it.

    :ivar widths: Of the features of four layers, and of what the head receives.
    """

    def __init__(self, network: nn.Module, x: Inputs, path: Path):
        store = frozen_base(network := clone(network), x).store
        head = store.layout.head
        if (layer := head.linear_layer(network)) is None:
            reason = "its output does not come from one linear layer"
            raise refusal("network", reason, "use it without CachedFeatures")
        self.path, self.classes = path, layer.out_features
        self.reader = BaseFeatures(Network(store), find_taps(Network(store), x))
        tensors = named_tensors(network).items()
        self.digest = _digest(t for name, t in tensors if not head.holds(name))
        fresh = self._computed(probe := _probe(x))
        self.widths = [fresh.shape[1] - layer.in_features, layer.in_features]
        kept = self.features(probe)  # Weights do not show, say, another pooling.
        if kept.shape != fresh.shape or kept.dist(fresh) > _ROUNDING * fresh.norm():
            reason = "it has other features of a network with the same weights"
            raise refusal(str(path), reason, "delete it, or give another cache=")

    def __deepcopy__(self, memo: Any) -> _Base:
        return self

    @torch.no_grad()
    def _computed(self, x: Inputs) -> Tensor:
        with full_precision(device := batches.main_input(x).device):
            parts: Any = self.reader.to(device).encode(x)
        return torch.cat(parts, 1).float().cpu()

    def features(self, x: Inputs) -> Tensor:
        """Both kinds side by side, on the CPU. Each batch is written as it is done."""
        keys = [_digest(sample, self.digest) for sample in _samples(x)]
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with closing(sqlite3.connect(self.path, _WAIT)) as file, file:
                file.execute("CREATE TABLE IF NOT EXISTS rows (key PRIMARY KEY, value)")
                query = "SELECT key, value FROM rows WHERE key = ?"
                rows = dict(r for key in keys for r in file.execute(query, [key]))
                if new := {k: i for i, k in enumerate(keys) if k not in rows}:
                    found = self._computed(
                        batches.select(x, torch.tensor([*new.values()]))
                    )
                    pairs = zip(new, found.numpy(), strict=True)
                    rows |= (added := {key: row.tobytes() for key, row in pairs})
                    insert = "INSERT OR IGNORE INTO rows VALUES (?, ?)"
                    file.executemany(insert, added.items())
        except sqlite3.Error as error:
            remedy = "make room there, delete it, or give another cache="
            reason = f"it cannot hold features ({error})"
            raise refusal(str(self.path), reason, remedy) from error
        if not keys:
            return torch.zeros(0, sum(self.widths))
        data = bytearray().join(rows[key] for key in keys)
        return torch.frombuffer(data, dtype=torch.float32).view(len(keys), -1)


class CachedFeatures(nn.Module):
    """A new linear head on a frozen network, which runs only once for each sample.

    The features go to a file that methods, runs and processes share, so a run that is
    interrupted loses only its last batch. They are found by the network's weights and
    the sample's own values. The file only grows, and deleting it is safe.

    Only the head can be trained, saved or counted as bytes. To load a saved model,
    build this from the same network again. It cannot be exported.

    :param network: A classifier that ends in one linear layer. It is copied.
    :param example: A batch of two inputs or more.
    :param earlier_layers: Give the head what Graft's router reads: the mean of three
        earlier layers too, with each of the four scaled to a length of 1.
    :param cache: The file. By default it is in the folder of the cached images.
    """

    fingerprint: Tensor

    def __init__(
        self,
        network: nn.Module,
        example: Inputs,
        *,
        earlier_layers: bool = False,
        cache: str | os.PathLike[str] | None = None,
    ):
        super().__init__()
        path = user_path(cache or cache_folder() / "features-v1.sqlite").absolute()
        self._base, self._part = _Base(network, example, path), int(not earlier_layers)
        self.register_buffer("fingerprint", torch.tensor(list(self._base.digest)))
        self.head = nn.Linear(self._base.widths[self._part], self._base.classes)

    def forward(self, x: Inputs) -> Tensor:
        if bytes(self.fingerprint.tolist()) != self._base.digest:
            reason = "its head was trained on the features of another network"
            raise refusal("model", reason, "build CachedFeatures from that one")
        features = self._base.features(x).split(self._base.widths, 1)[self._part]
        return self.head(features.to(self.head.weight))
