"""What one training experience leaves in a store."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from avalanche_isolation.subnets.weights import Change


@dataclass(frozen=True)
class Subnetwork:
    """A finished task.

    :param classes: The head's outputs that it uses.
    :param masks: The packed entries of the ledger that it sees, owned or reused. It
        sees the whole of a layer that is not listed.
    :param private: Its tensors outside the ledger, where they differ from the initial
        ones.
    :param changes: Its task weights, for the layers that have them.
    :param owned: How many entries it owns in each layer.
    :param reused: How many older entries it sees.
    :param route: What the router stores of it, as plain data and tensors.
    :param growth: Likewise, the statistics of a classifier that goes on growing.
    """

    label: int
    classes: tuple[int, ...]
    masks: Mapping[str, Tensor]
    private: Mapping[str, Tensor]
    changes: Mapping[str, tuple[Change, ...]]
    owned: Mapping[str, int]
    reused: int
    route: Mapping[str, Any] | None = None
    class_names: Mapping[int, str] | None = None
    growth: Mapping[str, Any] | None = None
