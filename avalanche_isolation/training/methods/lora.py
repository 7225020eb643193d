"""LoRA (Hu et al., ICLR 2022) for each task: low-rank changes to frozen weights."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import nn
from typing_extensions import Unpack

from avalanche_isolation import IsolationError
from avalanche_isolation.allocation import FrozenBase
from avalanche_isolation.reuse import ReuseAll
from avalanche_isolation.subnets import Gate, LowRank, TargetModules, TaskWeights, Trial
from avalanche_isolation.training.isolation.plugin import IsolationPlugin
from avalanche_isolation.training.isolation.strategy import IsolatingStrategy
from avalanche_isolation.training.signatures import StrategyOptions


class _Adapters(Gate):
    lr_factor = 1.0
    stored_attributes: ClassVar = {}

    def __init__(self, trial: Trial, names: list[str], rank: int, scale: float):
        super().__init__()
        self.names, self.up, self.down = names, nn.ParameterList(), nn.ParameterList()
        for weight in (trial.layers[name].values for name in names):
            # Half precision would round most steps away.
            dtype = torch.promote_types(weight.dtype, torch.float32)
            down = weight.new_empty(rank, weight[0].numel(), dtype=dtype)
            self.down.append(nn.init.kaiming_uniform_(down, a=math.sqrt(5)))
            self.up.append(down.new_zeros(len(weight), rank))
        self.scale, self.optimizer = scale, trial.make_optimizer(self.parameters())

    def task_weights(self) -> Mapping[str, TaskWeights]:
        factors = zip(self.names, self.up, self.down, strict=True)
        return {name: LowRank(self.scale * up, down) for name, up, down in factors}


class _LowRankChanges(ReuseAll, stored_name="_LowRankChanges"):
    def __init__(self, rank: int, alpha: float | None, target_modules: TargetModules):
        if not (isinstance(rank, int) and 1 <= rank <= 4096):
            reason = f"{rank!r} is out of range"
            raise IsolationError.of("rank", reason, "give 1 to 4096")
        if not (alpha is None or (isinstance(alpha, int | float) and alpha > 0)):
            raise IsolationError.of("alpha", f"{alpha!r} is not positive", "give 16")
        self.rank, self.scale = rank, (alpha or rank) / rank
        self.target_modules = target_modules

    def gate(self, trial: Trial) -> Gate | None:
        names = trial.matrices(self.target_modules)
        return _Adapters(trial, names, self.rank, self.scale) if names else None


class LoRA(IsolatingStrategy):
    """Each task adds a low-rank product to every weight matrix but the embeddings.

    The network's weights never change, and the product starts at 0. A task stores its
    two factors for each layer, and its own head, norms and biases. In generation and
    tagging, norms and biases stay as they are, so that a task is an adapter of PEFT.

    :param rank: The inner size of the product.
    :param alpha: The product is multiplied by ``alpha / rank``, by default by 1.
    :param target_modules: The only layers to change: the ends of their paths, such as
        ``["q", "v"]``, or one regular expression for whole paths.
    """

    def __init__(
        self,
        *,
        rank: int = 8,
        alpha: float | None = None,
        target_modules: TargetModules = None,
        **options: Unpack[StrategyOptions],
    ):
        reuse = _LowRankChanges(rank, alpha, target_modules)
        plugin = IsolationPlugin(reuse=reuse, allocation=FrozenBase())
        super().__init__(isolation=plugin, **options)
        plugin.allocation = FrozenBase(norms=self.model.objective.per_token)
