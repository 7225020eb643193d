"""One network for each experience: no forgetting, no transfer, no saving."""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor, nn

from avalanche_isolation.training.baselines.base import Baseline
from avalanche_isolation.training.baselines.heads import PerTask, find_head, replace


class _SeparateNetworks(PerTask):
    by_experience = True

    def __init__(self, network: nn.Module, head: str | None):
        super().__init__()
        self._head, layer = find_head(network, head)
        self._features = layer.in_features
        # In a tuple, so that the untrained copy is no part of the model's size.
        self._initial = (copy.deepcopy(network),)
        self.networks = nn.ModuleList([network])

    def add(self, task: int, width: int) -> None:
        if self.widths:
            self.networks.append(copy.deepcopy(self._initial[0]).train())
        replace(self.networks[-1], self._head, nn.Linear(self._features, width))
        super().add(task, width)

    def logits(self, x: Tensor, task: int) -> Tensor:
        return self.networks[list(self.widths).index(task)](x)


class Independent(Baseline):
    """Train a copy of the network, from its given weights, on each experience.

    It is told the experience of every test sample, also where the stream has no
    task labels: ``strategy.model(x, i)`` runs the network of experience ``i``.

    :param head: The name of the head, by default the last linear layer.
    """

    optimized_param_id: Any

    def __init__(self, *, model: nn.Module, head: str | None = None, **kwargs: Any):
        super().__init__(model=_SeparateNetworks(model, head), **kwargs)

    def make_optimizer(self, **kwargs: Any) -> None:
        # The new network's parameters take the groups of their namesakes, and the
        # optimizer lets go of the finished ones.
        first, last = self.model.networks[0], self.model.networks[-1]
        if self.optimized_param_id is None:
            self.optimized_param_id = dict(first.named_parameters())
        groups = self.optimizer.param_groups
        place = {id(p): group for group in groups for p in group["params"]}
        for group in groups:
            group["params"] = []
        for name, parameter in last.named_parameters():
            group = place.get(id(self.optimized_param_id.get(name)), groups[0])
            group["params"].append(parameter)
        self.optimized_param_id = dict(last.named_parameters())
        self.optimizer.state.clear()
