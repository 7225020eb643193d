"""Giving an unedited network one head for each task."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_isolation._errors import refusal
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.head_search import HeadPaths, guess_head
from avalanche_isolation.subnets.heads import Head
from avalanche_isolation.subnets.modules import clone
from avalanche_isolation.subnets.objectives import Objective
from avalanche_isolation.training.baselines.per_task import PerTask, put


class _SplitHead(nn.Module):
    """A head of several modules or tensors, each under its number."""

    def __init__(self, parts: list[Any]):
        super().__init__()
        for number, part in enumerate(parts):
            if isinstance(part, nn.Module | nn.Parameter):
                setattr(self, str(number), part)
            else:
                self.register_buffer(str(number), part)


class TaskHeads(PerTask):
    """Gives a network a head for each task label, for any Avalanche strategy.

    A batch that mixes tasks is padded with -10,000. Avalanche's ``MultiHeadClassifier``
    pads with 0, which can beat a task's own logits.

    :param network: Its head is taken out, and the rest becomes the body. A task's head
        goes into that place for the length of a forward pass.
    :param head: The path of the output layer, if it is not found by itself.
    :param objective: What the targets are for. It decides each head's width.
    """

    def __init__(
        self,
        network: nn.Module,
        head: HeadPaths = None,
        objective: str | Objective = "classification",
    ):
        super().__init__(network, head, objective)
        self.body = network
        self.heads = nn.ModuleDict()
        self._take_original(guess_head(network, head))

    def _take_original(self, head: Head) -> None:
        if "" in head.paths:
            reason = "the network is its own head, so it has no body"
            raise refusal("head", reason, "put it in an nn.Sequential")
        bare = [name for name in head.axes if not Head(head.paths).holds(name)]
        self._places = [*head.paths, *bare]
        self._original = (self._take_out().cpu(),)  # A tuple is no part of the model.

    def _take_out(self) -> nn.Module:
        parts = []
        for place in self._places:
            parent, _, leaf = place.rpartition(".")
            parts.append(part := getattr(self.body.get_submodule(parent), leaf))
            put(self.body, place, None if isinstance(part, Tensor) else nn.Identity())
        alone = len(parts) == 1 and isinstance(parts[0], nn.Module)
        return parts[0] if alone else _SplitHead(parts)

    def _put_in(self, head: nn.Module) -> None:
        for number, place in enumerate(self._places):
            part = getattr(head, str(number)) if isinstance(head, _SplitHead) else head
            put(self.body, place, part)

    @contextmanager
    def _using(self, head: nn.Module) -> Iterator[nn.Module]:
        self._put_in(head)
        try:
            yield self.body
        finally:
            self._take_out()

    def _with_own_head(self) -> AbstractContextManager[nn.Module]:
        return self._using(self._original[0])

    def _use_head(self, head: Head) -> None:
        self._put_in(self._original[0])
        self._take_original(head)
        super()._use_head(head)

    def add(self, task: int, width: int) -> None:
        super().add(task, width)
        self._put_in(clone(self._original[0]))
        self._new_head(self.body, width)
        self.heads[str(task)] = self._take_out().train(self.training)

    def _add_heads_to(self, optimizer: torch.optim.Optimizer) -> None:
        """Put new heads in the groups of the original, which Avalanche cannot guess."""
        groups = optimizer.param_groups
        place = {id(p): group for group in groups for p in group["params"]}
        homes: dict[str, Any] = {}
        for head in *self._original, *self.heads.values():
            for name, parameter in head.named_parameters():
                if id(parameter) in place:
                    homes.setdefault(name, place[id(parameter)])
                elif head not in self._original:
                    homes.get(name, groups[0])["params"].append(parameter)

    def _output(self, x: Inputs, task: int) -> Any:
        if self._linear_heads:  # Format version 1 put them after the whole body.
            return self.heads[str(task)](batches.call(self.body, x))
        with self._using(self.heads[str(task)]) as network:
            return batches.call(network, x)

    def forward_all_tasks(self, x: Inputs) -> dict[int, Tensor]:
        if not (self._head and self._head.direct and len(self._places) == 1):
            return super().forward_all_tasks(x)
        features = batches.main_output(batches.call(self.body, x))
        return {int(task): head(features) for task, head in self.heads.items()}
