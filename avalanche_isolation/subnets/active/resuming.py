"""A task in the middle of its training, as plain data and tensors, and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.active.gates import Gate
from avalanche_isolation.subnets.active.task import ActiveTask
from avalanche_isolation.subnets.io import files
from avalanche_isolation.subnets.modules import named_tensors, overwrite
from avalanche_isolation.subnets.weights import pack_bits, unpack_bits


def _is_data(value: Any) -> bool:
    try:
        files.flatten({"value": value})
    except TypeError:
        return False
    return not any(isinstance(t, nn.Parameter) for t in batches.tensors_in(value))


def _gate_state(gate: Gate) -> dict[str, Any]:
    names = gate.stored_attributes
    if names is None:
        names = {n: n for n, v in vars(gate).items() if n[0] != "_" and _is_data(v)}
    return {
        "tensors": gate.state_dict(),
        "attributes": {key: getattr(gate, name) for key, name in names.items()},
        "optimizer": gate.optimizer and gate.optimizer.state_dict(),
    }


def task_state(task: ActiveTask, optimizer: Optimizer) -> dict[str, Any]:
    """What has changed since the task and its gates were started."""
    store, tensors = task.store, named_tensors(task.module)
    layers = store.sharing.trainable(task.layers)
    parameters = task.module.named_parameters()
    return {
        "tensors": {name: tensors[name] for name in (*store.layout.private, *layers)},
        "keep": {name: pack_bits(layer.keep) for name, layer in layers.items()},
        "batches": task.batches_seen,
        "gates": [_gate_state(gate) for gate in task.gates],
        "moments": {
            n: optimizer.state[p] for n, p in parameters if p in optimizer.state
        },
    }


def load_task_state(
    task: ActiveTask, optimizer: Optimizer, state: Mapping[str, Any]
) -> None:
    """Bring a task that was started alike to ``state``."""
    device = next(task.module.parameters()).device
    overwrite(task.module, state["tensors"])
    task.batches_seen = state["batches"]
    for name, bits in state["keep"].items():
        layer = task.layers[name]
        if not torch.equal(keep := unpack_bits(bits, layer.keep), layer.keep):
            layer.set_keep(keep)
    for gate, saved in zip(task.gates, state["gates"], strict=True):
        gate.load_state_dict(saved["tensors"])
        values = batches.move(saved["attributes"], device)
        if (names := gate.stored_attributes) is not None:
            values = {name: values[key] for key, name in names.items()}
        vars(gate).update(values)
        if gate.optimizer is not None:
            gate.optimizer.load_state_dict(saved["optimizer"])
    names = {id(p): name for name, p in task.module.named_parameters()}
    held = [
        names.get(id(p)) for group in optimizer.param_groups for p in group["params"]
    ]
    moments = {
        i: state["moments"][n] for i, n in enumerate(held) if n in state["moments"]
    }
    optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
