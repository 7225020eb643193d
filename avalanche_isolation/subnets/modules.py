"""Copying a user's module, putting tensors into it, and switching its modes."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Every parameter and buffer, a tied one under its first name."""
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def slots(module: nn.Module) -> dict[str, list[str]]:
    """Every place that holds each tensor; tied weights have several."""
    names = {id(tensor): name for name, tensor in named_tensors(module).items()}
    places: dict[str, list[str]] = {name: [] for name in names.values()}
    for path, part in module.named_modules():
        for attribute, tensor in [*part._parameters.items(), *part._buffers.items()]:
            if tensor is not None:
                places[names[id(tensor)]].append(f"{path}.{attribute}".lstrip("."))
    return places


def clone(module: nn.Module, tensors: Mapping[str, Tensor] | None = None) -> nn.Module:
    """Deep-copy ``module``, with ``tensors`` in the places of those so named.

    Ties survive, and the tensors that are replaced are never copied.
    """
    memo: dict[int, Any] = {}
    for part in module.modules():
        # Weight and spectral norm keep a computed weight, which deepcopy refuses.
        for value in vars(part).values():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, Tensor) and not item.is_leaf:
                    memo[id(item)] = item.detach()
    present = named_tensors(module)
    for name, tensor in (tensors or {}).items():
        old = present[name]
        if isinstance(old, nn.Parameter):
            tensor = nn.Parameter(tensor.detach(), old.requires_grad)
        memo[id(old)] = tensor
    return copy.deepcopy(module, memo)


def set_tensor(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Replace the parameter or buffer ``name`` by a new one."""
    path, _, attribute = name.rpartition(".")
    layer = module.get_submodule(path)
    old = getattr(layer, attribute)
    if isinstance(old, nn.Parameter):
        tensor = nn.Parameter(tensor, old.requires_grad)
    setattr(layer, attribute, tensor)


@torch.no_grad()
def overwrite(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Copy tensors into ``module`` by name, and drop their gradients."""
    present = named_tensors(module)
    for name, tensor in state.items():
        if present[name].shape == tensor.shape:
            present[name].copy_(tensor)
            present[name].grad = None
        else:  # A buffer that grew.
            set_tensor(module, name, tensor.clone())


@contextmanager
def in_mode(modules: list[nn.Module], training: bool) -> Iterator[None]:
    """Switch exactly these modules' mode for the block."""
    before = [module.training for module in modules]
    for module in modules:
        module.training = training
    try:
        yield
    finally:
        for module, mode in zip(modules, before, strict=True):
            module.training = mode


@contextmanager
def eval_mode_backward(module: nn.Module) -> Iterator[None]:
    """Allow a backward pass in evaluation mode, which cuDNN's RNNs refuse."""
    recurrent = any(isinstance(layer, nn.RNNBase) for layer in module.modules())
    # ``cudnn.flags`` would also reset ``deterministic`` and the TF32 settings.
    before = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = before and not recurrent
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


@contextmanager
def averaging(norms: list[Any], batches: int) -> Iterator[None]:
    """Raise the norms' momentum to that of a plain mean over ``batches``, if higher."""
    before = [norm.momentum for norm in norms]
    for norm in norms:
        norm.momentum = max(norm.momentum or 0, 1 / batches)
    try:
        yield
    finally:
        for norm, momentum in zip(norms, before, strict=True):
            norm.momentum = momentum


def running_norms(module: nn.Module) -> list[nn.Module]:
    """The normalisation layers that keep running statistics."""
    return [m for m in module.modules() if getattr(m, "track_running_stats", False)]
