"""Faults that only show when a batch runs, found on copies before training."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from avalanche_isolation._errors import Problem
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.active.task import ActiveTask
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.head_search import run_on
from avalanche_isolation.subnets.heads import Head
from avalanche_isolation.subnets.precision import all_finite

#: A head grows to the highest class id, so ids past this must be in use.
_MOST_UNUSED_OUTPUTS = 100_000


def width_problems(head: Head, classes: list[int]) -> list[Problem]:
    """Check that the head can have an output for each of ``classes``."""
    if not head.axes and head.width <= classes[-1]:
        reason = (
            f"the experience has class {classes[-1]}, but this head has {head.width} "
            "outputs and cannot grow, being shared, tied, frozen or of a fixed shape"
        )
        place = ", ".join(head.paths) or "model"
        remedy = "build it with an output for every class; give head= all of it or none"
        return [Problem(place, reason, remedy)]
    if classes[-1] >= max(len(classes) + _MOST_UNUSED_OUTPUTS, head.width):
        reason = f"the class id {classes[-1]:,} would need a head of as many outputs"
        return [Problem("targets", reason, "number the classes from 0")]
    return []


def _leak_problems(module: nn.Module, output: Tensor) -> list[Problem]:
    """Find parameters of the original that a copy computes with."""
    trained = {n: p for n, p in module.named_parameters() if p.requires_grad}
    nodes, seen, reached = [output.grad_fn], set(), set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            reached.add(id(getattr(node, "variable", None)))
            nodes += [following for following, _ in node.next_functions]
    reason = "a copy of the model still uses the original's tensor, through a closure"
    remedy = "call the layer through self, not through a stored lambda or a global"
    return [Problem(n, reason, remedy) for n, p in trained.items() if id(p) in reached]


def _bypass_problems(task: ActiveTask, x: Inputs) -> list[Problem]:
    """Find computations that read a scratch parameter instead of its masked weight."""
    weights = {n: a.values.detach().requires_grad_() for n, a in task.layers.items()}
    for layer in task.layers.values():
        layer.parameter.data.fill_(math.nan)
    output = batches.main_output(task(x, weights))
    try:  # Zeros still carry a NaN back, and cannot overflow in half precision.
        output.backward(torch.zeros_like(output))
        tensors = [*weights.values(), *task.module.parameters()]
        results = [output, *(t.grad for t in tensors if t.grad is not None)]
        clean = not any(result.isnan().any() for result in results)
    except torch.utils.checkpoint.CheckpointError:
        clean = False
    if clean and all(a.parameter.grad is None for a in task.layers.values()):
        return []
    reason = (
        "it reads weights outside their layers' forward pass, as activation "
        "checkpointing does, and would get wrong gradients"
    )
    remedy = "switch activation checkpointing off, and keep no list of weights"
    return [Problem("model", reason, remedy)]


@torch.enable_grad()
def first_output(task: ActiveTask, x: Inputs) -> Any:
    """What a copy of the untrained network returns in training mode."""
    return run_on(task.module.train(), x, task.store.layout.calling.arguments)


@torch.enable_grad()
def batch_problems(
    module: nn.Module, copy: ActiveTask, x: Inputs, output: Tensor
) -> list[Problem]:
    """Check that ``module`` can learn inputs like ``x`` in isolation.

    :param copy: A task on a copy of ``module``, which this spoils.
    :param output: The main part of its :func:`first_output`.
    """
    if not all_finite([output]):
        if not all_finite(batches.tensors_in(x)):
            return [Problem("inputs", "they hold NaN or infinity", "clean the data")]
        reason = "its output is NaN or infinite before any training"
        return [Problem("model", reason, "check its weights and the inputs' scale")]
    if not output.requires_grad:
        reason = "its output depends on no trainable parameter"
        return [Problem("model", reason, "unfreeze its head, at least")]
    return _leak_problems(module, output) or _bypass_problems(copy, x)
