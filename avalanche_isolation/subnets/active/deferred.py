"""A weight that is composed only when a layer computes with it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from avalanche_isolation.subnets.weights import TaskWeights, compose

_DESCRIPTIONS = (
    *(getattr(Tensor, name).__get__ for name in ("dtype", "shape", "device", "ndim")),
    *(Tensor.size, Tensor.dim),
)


class DeferredWeight(Tensor):
    """Stands for frozen weights with a task's change, and holds no numbers itself.

    A linear layer computes through :meth:`TaskWeights.linear`. Any other operation gets
    the composed tensor. So a step never holds a changed copy of the whole network.
    """

    frozen: Tensor
    change: TaskWeights

    @classmethod
    def of(cls, frozen: Tensor, change: TaskWeights) -> DeferredWeight:
        """What stands for ``change.compose(frozen)``."""
        weight = torch.empty(0).as_subclass(cls)
        weight.frozen, weight.change = frozen, change
        return weight

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DESCRIPTIONS:
            return func(args[0].frozen, *args[1:], **kwargs)
        ours = [isinstance(argument, cls) for argument in args]
        if func is F.linear and ours == [False, True, False]:
            x, weight, bias = args
            return weight.change.linear(x, weight.frozen, bias, transposed=False)
        if func is torch.addmm and ours == [False, False, True] and not kwargs:
            bias, x, weight = args  # As in GPT-2.
            if bias.dim() == 1:
                return weight.change.linear(x, weight.frozen, bias, transposed=True)
        args, kwargs = tree_map_only(
            cls, lambda weight: compose(weight.frozen, [weight.change]), (args, kwargs)
        )
        return func(*args, **kwargs)
