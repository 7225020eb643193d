"""A strategy's arguments: taking its plugin's, and showing the inherited ones."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer
from typing_extensions import Required, TypedDict

from avalanche_isolation.routing import Router
from avalanche_isolation.subnets.head_search import HeadPaths
from avalanche_isolation.subnets.objectives import Objective

Precision = Literal["fp32", "bf16", "fp16"]


class LoopOptions(TypedDict, total=False):
    """The arguments that every strategy passes on to its loop, for ``Unpack``."""

    criterion: Any
    train_mb_size: int
    eval_mb_size: int | None
    device: str | torch.device
    evaluator: Any
    eval_every: int
    peval_mode: str
    precision: Precision
    accumulate: int
    channels_last: bool


class StrategyOptions(LoopOptions, total=False):
    """The arguments of :class:`IsolatingStrategy`, for type annotations.

    Annotate your strategy's ``**options`` as ``Unpack[StrategyOptions]``, and editors
    will show the inherited arguments.
    """

    model: Required[nn.Module]
    optimizer: Required[Optimizer]
    head: HeadPaths
    router: bool | Router
    objective: str | Objective | None
    train_epochs: int
    plugins: Sequence[Any] | None
    distributed: bool


def constructor(strategy: type[Any], plugin: Callable[..., Any]) -> Any:
    """An ``__init__`` that gives ``plugin`` its options, and passes on the others."""
    own = inspect.signature(plugin).parameters

    def __init__(self: Any, **options: Any) -> None:
        given = {name: options.pop(name) for name in own if name in options}
        super(strategy, self).__init__(isolation=partial(plugin, **given), **options)

    first, rest = inspect.signature(__init__).parameters.values()
    vars(__init__)["__signature__"] = inspect.Signature([first, *own.values(), rest])
    return __init__


def inherit_arguments(strategy: type[Any], parent: type[Any]) -> None:
    """Spell out in a strategy's signature and docstring what its ``**options`` are."""
    own = inspect.signature(strategy.__init__)
    named = [p for p in own.parameters.values() if p.kind is not p.VAR_KEYWORD]
    if len(named) == len(own.parameters):
        return
    inherited = [
        p
        for p in inspect.signature(parent.__init__).parameters.values()
        if p.kind is p.KEYWORD_ONLY and p.name not in (*own.parameters, "isolation")
    ]
    required = [p for p in inherited if p.name in ("model", "optimizer")]
    ordered = [*required, *named, *(p for p in inherited if p not in required)]
    ordered.sort(key=lambda parameter: parameter.kind)
    strategy.__init__.__signature__ = own.replace(parameters=ordered)
    text = inspect.cleandoc(parent.__doc__ or "")
    shared = re.search(r"^:param (model|precision):.*", text, re.DOTALL | re.MULTILINE)
    if strategy.__doc__ and shared:
        strategy.__doc__ = f"{inspect.cleandoc(strategy.__doc__)}\n\n{shared[0]}"
