"""LoRA (Hu et al., ICLR 2022) for each task: low-rank changes to frozen weights."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import ClassVar

from torch import nn
from typing_extensions import Unpack

from avalanche_isolation import IsolationError
from avalanche_isolation.allocation import FrozenBase
from avalanche_isolation.reuse import ReuseAll
from avalanche_isolation.subnets import Gate, LowRank, TaskWeights, Trial
from avalanche_isolation.training.isolation.plugin import IsolationPlugin
from avalanche_isolation.training.isolation.strategy import IsolatingStrategy
from avalanche_isolation.training.signatures import StrategyOptions


class _Adapters(Gate):
    lr_factor = 1.0
    stored_attributes: ClassVar = {}

    def __init__(self, trial: Trial, names: list[str], rank: int):
        super().__init__()
        self.names, self.up, self.down = names, nn.ParameterList(), nn.ParameterList()
        for weight in (trial.layers[name].values for name in names):
            down = weight.new_empty(rank, weight[0].numel())
            self.down.append(nn.init.kaiming_uniform_(down, a=math.sqrt(5)))
            self.up.append(weight.new_zeros(len(weight), rank))
        self.optimizer = trial.make_optimizer(self.parameters())

    def task_weights(self) -> Mapping[str, TaskWeights]:
        return dict(zip(self.names, map(LowRank, self.up, self.down), strict=True))


class _LowRankChanges(ReuseAll, stored_name="_LowRankChanges"):
    def __init__(self, rank: int):
        if not (isinstance(rank, int) and 1 <= rank <= 4096):
            reason = f"{rank!r} is out of range"
            raise IsolationError.of("rank", reason, "give 1 to 4096")
        self.rank = rank

    def gate(self, trial: Trial) -> Gate | None:
        layers = trial.layers.items()
        names = [name for name, a in layers if not issubclass(a.kind, nn.Embedding)]
        return _Adapters(trial, names, self.rank) if names else None


class LoRA(IsolatingStrategy):
    """Each task adds a low-rank product to every weight matrix but the embeddings.

    The network's weights never change. The product starts at 0 and is not scaled. A
    task stores its two factors for each layer, and its own head, norms and biases.

    :param rank: The inner size of the product.
    """

    def __init__(self, *, rank: int = 8, **options: Unpack[StrategyOptions]):
        plugin = IsolationPlugin(reuse=_LowRankChanges(rank), allocation=FrozenBase())
        super().__init__(isolation=plugin, **options)
