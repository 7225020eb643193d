"""What a trained method stores: its model, and the samples that it replays."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.training import Cumulative, ExemplarsBuffer
from avalanche.training.plugins import AGEMPlugin, GEMPlugin, GSS_greedyPlugin
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from avalanche_isolation.models import IsolatedModel

# Avalanche's methods that keep samples outside an ``ExemplarsBuffer``, and where.
_MEMORIES = {
    AGEMPlugin: ("buffers",),
    Cumulative: ("dataset",),
    GEMPlugin: ("memory_x", "memory_y", "memory_tid"),
    GSS_greedyPlugin: ("ext_mem_list_x", "ext_mem_list_y"),
}


class Size(NamedTuple):
    """A method's size. Penalties and teachers, such as EWC's or LwF's, are left out."""

    used_params: int
    stored_bytes: int
    router_bytes: int = 0
    used_fraction: float | None = None


def model_size(model: nn.Module) -> Size:
    """Measure an isolated model by its usage, and any other by its state_dict."""
    if isinstance(model, IsolatedModel):
        usage = model.usage()
        return Size(*(getattr(usage, name) for name in Size._fields))
    entries = model.state_dict(keep_vars=True).values()
    state = {t for t in entries if isinstance(t, Tensor)}  # A tied one counts once.
    return Size(
        used_params=sum(t.numel() for t in state if t.is_floating_point()),
        stored_bytes=sum(t.numel() * t.element_size() for t in state),
    )


def task_bytes(model: nn.Module) -> list[int]:
    """The bytes that each task has for itself; none where tasks share everything.

    A subnetwork has its private tensors, masks, changes and route, and the shared
    weights that it owns. With a network for each task, it is that network. Any other
    model can give its own figures by a method of this name.
    """
    if callable(own_count := getattr(model, "task_bytes", None)):
        return list(own_count())
    separate = getattr(model, "networks", ()) if hasattr(model, "by_experience") else ()
    return [model_size(network).stored_bytes for network in separate]


def strategy_size(strategy: SupervisedTemplate) -> Size:
    """Measure the model, and add the bytes of the samples that are kept for replay."""
    size = model_size(strategy.model)
    memories = {id(memory): memory for memory in _memories(strategy)}
    kept = sum(map(_memory_bytes, memories.values()))
    return size._replace(stored_bytes=size.stored_bytes + kept)


def _memories(strategy: SupervisedTemplate) -> Iterator[Any]:
    for holder in (strategy, *strategy.plugins):
        for value in vars(holder).values():
            for item in value.values() if isinstance(value, dict) else [value]:
                buffer = getattr(item, "storage_policy", item)
                if isinstance(buffer, ExemplarsBuffer):
                    yield buffer
        for kind, names in _MEMORIES.items():
            if isinstance(holder, kind):
                yield from tree_leaves([getattr(holder, name) for name in names])


def _memory_bytes(memory: Any) -> int:
    if isinstance(memory, ExemplarsBuffer):
        memory = memory.buffer
    if memory is None or not len(memory):
        return 0
    # Evaluation's transforms draw no random number.
    sample = memory.eval()[0] if isinstance(memory, AvalancheDataset) else [memory[0]]
    return len(memory) * sum(map(_value_bytes, tree_leaves(list(sample))))


def _value_bytes(value: Any) -> int:
    """The bytes of one field of a sample. An image counts as 8-bit pixels."""
    if not hasattr(value, "shape"):
        return 8  # A Python number, such as a label.
    tensor = torch.as_tensor(value)
    return tensor.numel() * (1 if tensor.dim() == 3 else tensor.element_size())
