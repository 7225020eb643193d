"""Choosing weights by magnitude."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from avalanche_isolation.subnets.active.layers import Layer


def kth_largest(scores: Tensor, count: int, among: Tensor | None = None) -> Tensor:
    """The smallest of the ``count`` highest scores, of those under ``among``."""
    flat = scores.detach().flatten().float()
    if flat.device.type != "cpu":
        return flat[_ranked(flat, among)[count - 1 : count]][0]
    # NumPy's selection is several times faster than torch's on a CPU.
    flat = flat if among is None else flat[among.flatten()]
    return torch.as_tensor(np.partition(flat.numpy(), -count)[-count])


def _ranked(flat: Tensor, among: Tensor | None) -> Tensor:
    """Places by falling score. Sorting is fast on a GPU, and does not wait for it."""
    flat = flat if among is None else flat.masked_fill(~among.flatten(), -math.inf)
    return flat.argsort(descending=True, stable=True)


def largest(scores: Tensor, count: int, among: Tensor | None = None) -> Tensor:
    """Mark exactly ``count`` of the highest scores; ties go to the first entries.

    :param among: A Boolean tensor of the entries that may be marked.
    """
    flat = scores.detach().flatten().float()
    mask = torch.zeros_like(flat, dtype=torch.bool)
    if flat.device.type != "cpu":
        mask.scatter_(0, _ranked(flat, among)[:count], True)
    elif among is not None:  # Selecting among many equal scores would be slow.
        places = among.flatten().nonzero()[:, 0]
        mask[places] = largest(flat[places], count)
    elif count > 0:
        edge = kth_largest(flat, count)
        mask = flat > edge
        mask[(flat == edge).nonzero()[: count - int(mask.count_nonzero()), 0]] = True
    return mask.view(scores.shape)


def cubic(start: float, end: float, progress: float) -> float:
    """A value that falls fast at first and reaches ``end`` at a progress of 1."""
    return end + (start - end) * (1 - min(progress, 1)) ** 3


def kept_counts(layers: Mapping[str, Layer]) -> dict[str, int]:
    """How many of the ledger's entries each layer would take now."""
    return {
        n: int(layer.keep.count_nonzero())
        for n, layer in layers.items()
        if not layer.private
    }


def prune(layers: Mapping[str, Layer], wanted: Mapping[str, int], room: int) -> None:
    """Drop each layer's smallest kept weights, until the ``wanted`` number is left.

    All numbers fall where more than ``room`` weights would stay. A layer keeps one
    weight at least while there is room, since an empty layer passes nothing on.
    """
    kept = kept_counts(layers)
    counts = {n: min(k, max(1, wanted[n])) for n, k in kept.items()}
    if sum(counts.values()) > room:
        least = int(room >= len(counts))
        share = (room - least * len(counts)) / sum(counts.values())
        counts = {n: min(c, least + int(c * share)) for n, c in counts.items()}
    for name, count in counts.items():
        layer = layers[name]
        if count < kept[name]:
            layer.set_keep(largest(layer.parameter.abs(), count, layer.keep))
