"""The baselines on frozen features, given the features that Graft's router reads."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_isolation.routing.features.frozen_base import BaseFeatures, find_taps
from avalanche_isolation.subnets.batches import Calling, Inputs
from avalanche_isolation.subnets.head_search import guess_head
from avalanche_isolation.subnets.modules import clone
from avalanche_isolation.training import baselines


class Tapped(nn.Module):
    """A linear head on four layers of a network, where it had one on the last."""

    def __init__(self, network: nn.Module):
        super().__init__()
        text = any(isinstance(layer, nn.Embedding) for layer in network.modules())
        ones = torch.ones(2, 8, dtype=torch.long)
        tokens = {"input_ids": ones, "attention_mask": ones}
        x = tokens if text else torch.zeros(2, 3, 64, 64)
        head, calling = (
            guess_head(network, None).paths[0],
            Calling.of(network, x, x, ()),
        )
        base: Any = SimpleNamespace(
            head=head, base=lambda: (clone(network).eval(), calling)
        )
        self.features = BaseFeatures(base, find_taps(base, x))
        classes = network.get_submodule(head).out_features
        self.head = nn.Linear(self.features(x).shape[1], classes)

    def forward(self, x: Inputs) -> Tensor:
        return self.head(self.features(x))


def tapped(*, baseline: str, model: nn.Module, optimizer: Any, **options: Any) -> Any:
    """The named class of ``training.baselines``, on a :class:`Tapped` model."""
    model = Tapped(model)
    optimizer.param_groups[0]["params"] = list(model.parameters())
    build = getattr(baselines, baseline)
    return build(model=model, optimizer=optimizer, head="head", **options)
