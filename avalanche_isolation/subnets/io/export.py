"""Plain modules that need neither this package nor Avalanche."""

from __future__ import annotations

import torch
from torch import nn

from avalanche_isolation.subnets.modules import clone
from avalanche_isolation.subnets.store.copies import (
    build_copy,
    flattened,
    shared_weights,
)
from avalanche_isolation.subnets.store.tasks import TaskStore


@torch.no_grad()
def export_subnetwork(store: TaskStore, index: int) -> nn.Module:
    """A copy of the user's module that shares no tensor with the store."""
    store.get(index)
    return flattened(clone(build_copy(store, index, shared_weights(store, index))))
