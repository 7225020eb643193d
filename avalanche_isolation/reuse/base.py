"""The reuse policy, and those that need no evidence."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from avalanche_isolation._errors import check_number, raise_any
from avalanche_isolation.subnets.active.layers import Layer
from avalanche_isolation.subnets.active.policy import Policy
from avalanche_isolation.subnets.active.trial import Trial


def all_frozen(trial: Trial) -> dict[str, Tensor]:
    """Masks that show every frozen weight."""
    return {name: ~layer.free for name, layer in trial.layers.items()}


def sum_by_owner(layer: Layer, values: Tensor, owners: int) -> Tensor:
    """Add up ``values`` over the entries of each of the ids below ``owners``."""
    wide = torch.float64 if values.device.type == "cpu" else torch.float32
    sums = values.new_zeros(owners + 1, dtype=wide)
    bins = (layer.owner.flatten().int() + 1).clamp_(min=0)
    return sums.index_add_(0, bins, values.flatten().to(wide))[1:]


def spread_by_owner(layer: Layer, values: Tensor) -> Tensor:
    """Give each entry the value of its owner, and free entries zero."""
    padded = torch.cat([values.new_zeros(1), values]).to(layer.owner.device)
    return padded[(layer.owner.int() + 1).clamp_(min=0)]


class ReusePolicy(Policy):
    """Decides which frozen weights of older tasks a new task sees."""

    def select(self, trial: Trial) -> Mapping[str, Tensor]:
        """Boolean masks by layer name; a layer that is left out reuses nothing.

        It is called before the task trains, unless nothing is frozen yet. ``trial``
        sees no frozen weight until its ``reuse`` is called.
        """
        raise NotImplementedError


class ReuseAll(ReusePolicy):
    """PackNet's reuse: every frozen weight."""

    def select(self, trial: Trial) -> Mapping[str, Tensor]:
        return all_frozen(trial)


class ReuseNone(ReusePolicy):
    """No frozen weight: tasks only divide the network."""

    def select(self, trial: Trial) -> Mapping[str, Tensor]:
        return {}


class RandomReuse(ReusePolicy):
    """A control for the vote: a coin decides for each pair of older task and layer.

    :param probability: The chance that a pair is reused.
    """

    def __init__(self, probability: float = 0.5):
        raise_any(check_number("probability", probability, "[0, 1]"))
        self.probability = probability

    def select(self, trial: Trial) -> Mapping[str, Tensor]:
        return {
            name: spread_by_owner(
                layer, torch.rand(trial.subnetwork) < self.probability
            )
            for name, layer in trial.layers.items()
        }
