"""Faults that only show when a batch runs, found on copies before training."""

from __future__ import annotations

import math

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from avalanche_isolation._errors import Problem, refusal
from avalanche_isolation.subnets import heads
from avalanche_isolation.subnets.bank import Bank
from avalanche_isolation.subnets.draft import Draft
from avalanche_isolation.subnets.modules import clone

_NAME_THE_HEAD = "name the layer that gives the logits with head="


def _logits(module: nn.Module, x: Tensor, arguments: tuple[int, ...]) -> Tensor:
    try:
        output = module(x, *arguments)
    except Exception as error:
        raise refusal(
            "model",
            f"it fails on a batch of shape {tuple(x.shape)} and type {x.dtype} "
            f"({type(error).__name__}: {error})",
            "match the network to the stream's channels, image size and type",
        ) from error
    if not isinstance(output, Tensor) or output.dim() != 2:
        tensor = isinstance(output, Tensor)
        got = f"shape {tuple(output.shape)}" if tensor else f"a {type(output).__name__}"
        remedy = "wrap it in a module that returns logits of shape (batch, classes)"
        raise refusal("model", f"its output is {got}", remedy)
    return output


@torch.no_grad()
def last_layer(module: nn.Module, x: Tensor, arguments: tuple[int, ...]) -> str | None:
    """The path of the last linear or convolutional layer that ``x`` passes."""
    twin, order = clone(module).eval(), []
    for path, layer in twin.named_modules():
        if isinstance(layer, heads.HEAD_TYPES):
            layer.register_forward_hook(lambda *_, path=path: order.append(path))
    _logits(twin, x, arguments)
    return order[-1] if order else None


def _head_problems(twin: nn.Module, bank: Bank, x: Tensor, width: int) -> list[Problem]:
    layout = bank.layout
    head = twin.get_submodule(layout.head)
    with torch.no_grad():
        given = _logits(twin.eval(), x, layout.arguments).shape[1]
        follows = given == heads.head_width(head)
        if follows and layout.resized:
            heads.resize_head(head, given + 1)
            try:
                follows = twin(x, *layout.arguments).shape[1] == given + 1
            except RuntimeError:
                follows = False
    if not follows:
        reason = "the model's output does not follow the width of this layer"
        return [Problem(layout.head, reason, _NAME_THE_HEAD)]
    if not layout.resized and given < width:
        reason = (
            f"the experience has class {width - 1}, but this head has {given} outputs "
            "and cannot grow, being shared, tied, frozen or reparametrised"
        )
        return [Problem(layout.head, reason, "build it with an output for every class")]
    return []


@torch.no_grad()
def _mask_problems(
    twin: nn.Module, bank: Bank, x: Tensor, draft: Draft
) -> list[Problem]:
    """Check that the head's bias can silence the classes that the task lacks."""
    layout = bank.layout
    before = twin.eval()(x, *layout.arguments)
    absent = [c for c in range(before.shape[1]) if c not in draft.classes]
    heads.mask_head(twin.get_submodule(layout.head), draft.classes, None)
    if not absent or not torch.equal(twin(x, *layout.arguments), before):
        return []
    reason = f"it ignores its bias, which has to silence classes such as {absent[0]}"
    remedy = "add self.bias in its forward, or number each task's classes from 0"
    return [Problem(layout.head, reason, remedy)]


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


def _bypass_problems(draft: Draft, x: Tensor) -> list[Problem]:
    """Find computations that read a scratch parameter instead of its masked weight."""
    weights = {
        n: w.detach().clone().requires_grad_() for n, w in draft.weights().items()
    }
    for layer in draft.layers.values():
        layer.parameter.data.fill_(math.nan)
    output = draft(x, weights)
    try:
        output.float().square().sum().backward()
        tensors = [*weights.values(), *draft.module.parameters()]
        results = [output, *(t.grad for t in tensors if t.grad is not None)]
        clean = not any(result.isnan().any() for result in results)
    except torch.utils.checkpoint.CheckpointError:
        clean = False
    if clean and all(a.parameter.grad is None for a in draft.layers.values()):
        return []
    reason = (
        "it reads weights outside their layers' forward pass, as activation "
        "checkpointing does, and would get wrong gradients"
    )
    remedy = "switch activation checkpointing off, and keep no list of weights"
    return [Problem("model", reason, remedy)]


def batch_problems(
    module: nn.Module, bank: Bank, x: Tensor, classes: list[int]
) -> list[Problem]:
    """Check that ``module`` can learn inputs like ``x`` in isolation."""
    if not x.isfinite().all():
        return [Problem("inputs", "they hold NaN or infinity", "clean the data")]
    draft = Draft(clone(module), bank, 0, classes[:1] if bank.sharing.head else classes)
    if found := _head_problems(clone(draft.module), bank, x, max(classes) + 1):
        return found
    twin = draft.module.train()
    x = x if len(x) > 1 else torch.cat([x, x])
    output = _logits(twin, x, bank.layout.arguments)
    if not output.isfinite().all():
        reason = "its output is NaN or infinite before any training"
        return [Problem("model", reason, "check its initial weights")]
    return (
        _leak_problems(module, output)
        or _mask_problems(clone(twin), bank, x, draft)
        or _bypass_problems(draft, x)
    )
