"""One network for each experience: no forgetting, no transfer, no saving."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn
from typing_extensions import Unpack

from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.head_search import HeadPaths
from avalanche_isolation.subnets.modules import clone
from avalanche_isolation.subnets.objectives import Objective
from avalanche_isolation.training.baselines.base import Baseline, BaselineOptions
from avalanche_isolation.training.baselines.per_task import PerTask


class _SeparateNetworks(PerTask):
    by_experience = True

    def __init__(self, network: nn.Module, head: HeadPaths, objective: Objective):
        super().__init__(network, head, objective)
        self.networks = nn.ModuleList([network])
        # In a tuple, so that the untrained copy is no part of the model's size.
        self._initial: tuple[nn.Module, ...] = ()

    def _with_own_head(self) -> AbstractContextManager[nn.Module]:
        return nullcontext(self.networks[0])

    def add(self, task: int, width: int) -> None:
        super().add(task, width)
        if self._initial:
            self.networks.append(clone(self._initial[0]).train())
        else:
            self._initial = (clone(self.networks[0]).cpu(),)
        self._new_head(self.networks[-1], width)

    def _output(self, x: Inputs, task: int) -> Any:
        return batches.call(self.networks[list(self.widths).index(task)], x)


class Independent(Baseline, stored_name="Independent"):
    """Train a copy of the network, from its given weights, on each experience.

    On a pretrained network that is a fully fine-tuned copy for each task.

    It is told the experience of every test sample, also where the stream has no
    task labels: ``strategy.model(x, i)`` runs the network of experience ``i``.
    """

    _needs_whole_tasks = True

    def __init__(self, **options: Unpack[BaselineOptions]):
        super().__init__(**options)
        self.optimized_param_id: Any = dict(self._network.named_parameters())

    def _model_for(self, network: nn.Module) -> nn.Module:
        return _SeparateNetworks(network, self._head_paths, self.objective)

    def make_optimizer(self, **kwargs: Any) -> None:
        # The new network's parameters take the groups of their namesakes, and the
        # optimizer lets go of the finished ones.
        groups, namesakes = self.optimizer.param_groups, self.optimized_param_id or {}
        place = {id(p): group for group in groups for p in group["params"]}
        for group in groups:
            group["params"] = []
        self.optimized_param_id = dict(self.model.networks[-1].named_parameters())
        for name, parameter in self.optimized_param_id.items():
            place.get(id(namesakes.get(name)), groups[0])["params"].append(parameter)
        self.optimizer.state.clear()
