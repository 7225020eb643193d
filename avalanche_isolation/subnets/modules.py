"""Copying a user's module and putting tensors into it."""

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
            tensor = nn.Parameter(tensor, old.requires_grad)
        memo[id(old)] = tensor
    return copy.deepcopy(module, memo)


@torch.no_grad()
def overwrite(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Copy tensors into ``module`` by name, and drop their gradients."""
    present = named_tensors(module)
    for name, tensor in state.items():
        if present[name].shape == tensor.shape:
            present[name].copy_(tensor)
            present[name].grad = None
        else:  # A buffer that grew.
            path, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(path), attribute, tensor.clone())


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
def averaging(norms: list[Any], batches: int) -> Iterator[None]:
    """Raise the norms' momentum to that of a plain mean over ``batches``, if higher."""
    before = [norm.momentum for norm in norms]
    for norm in norms:
        norm.momentum = norm.momentum and max(norm.momentum, 1 / batches)
    try:
        yield
    finally:
        for norm, momentum in zip(norms, before, strict=True):
            norm.momentum = momentum


def running_norms(module: nn.Module) -> list[nn.Module]:
    """The normalisation layers that keep running statistics."""
    return [m for m in module.modules() if getattr(m, "track_running_stats", False)]
