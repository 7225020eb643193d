"""The reuse policy, and those that decide without data."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from avalanche_isolation._errors import check_number, raise_any
from avalanche_isolation.subnets.active.layers import Layer
from avalanche_isolation.subnets.active.policy import Policy
from avalanche_isolation.subnets.active.trial import Trial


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
        """Return a Boolean mask of the weights to reuse, for each layer name.

        A layer that is left out reuses nothing. This is called before the task trains,
        unless nothing is frozen yet. ``trial`` uses no frozen weight until you call its
        ``reuse``.
        """
        raise NotImplementedError


class ReuseAll(ReusePolicy, stored_name="ReuseAll"):
    """Reuses every frozen weight, as PackNet does."""

    def select(self, trial: Trial) -> Mapping[str, Tensor]:
        return {name: ~layer.free for name, layer in trial.layers.items()}


class ReuseNone(ReusePolicy, stored_name="ReuseNone"):
    """Reuses no frozen weight, so the tasks only divide the network among them."""

    def select(self, trial: Trial) -> Mapping[str, Tensor]:
        return {}


class RandomReuse(ReusePolicy, stored_name="RandomReuse"):
    """Reuses each older task's weights in each layer at random.

    It is a control for :class:`GradientVote`.

    :param probability: The chance that a pair is reused.
    """

    def __init__(self, probability: float = 0.5):
        raise_any(check_number("probability", probability, "[0, 1]"))
        self.probability = probability

    def select(self, trial: Trial) -> Mapping[str, Tensor]:
        owners, chance = trial.subnetwork, self.probability
        return {
            name: spread_by_owner(layer, torch.rand(owners) < chance)
            for name, layer in trial.layers.items()
        }
