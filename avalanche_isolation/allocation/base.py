"""The allocation policy, and those that follow a schedule."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from avalanche_isolation._errors import check_count, check_number, raise_any
from avalanche_isolation.allocation.private_layers import PrivateLayers, spread
from avalanche_isolation.subnets.active.gates import Gate
from avalanche_isolation.subnets.active.layers import Layer
from avalanche_isolation.subnets.active.policy import Policy
from avalanche_isolation.subnets.active.pruning import kept_counts
from avalanche_isolation.subnets.active.trial import Trial
from avalanche_isolation.subnets.store.sharing import OwnViews, SharedBase, Sharing

# Tiny layers are chosen before the rate is known, so for PackNet's usual share.
_USUAL_SHARE = 0.25


class AllocationPolicy(Policy, stored_name="AllocationPolicy"):
    """Decides how many of the free weights a task keeps.

    :cvar retraining: The share of the epochs that follows pruning by default. At 0
        the policy's gate acts until training ends.
    :cvar needs_free_weights: Refuse a task when the budget is spent.
    :cvar online: It needs no length of the task, so it can take an online stream.
    """

    online = False
    retraining = 1 / 3
    needs_free_weights = True
    sharing: Sharing = OwnViews()

    def retraining_for(self, steps: int) -> float:
        """The share of the epochs that follows pruning in a task of so many steps."""
        return self.retraining

    def choose(self, trial: Trial) -> float:
        """The share of the free weights to prune by magnitude, in [0, 1].

        ``trial`` holds the unpruned task, after any gates have settled. The rate is
        raised afterwards where the budget needs it.
        """
        return 0.0

    def prepare(self, trial: Trial, layers: Mapping[str, Layer]) -> None:
        """Change the task's own ``layers``, before it chooses what to reuse."""

    def divide(self, trial: Trial, rate: float) -> Mapping[str, int]:
        """How many free weights each layer keeps. By default all lose ``rate``."""
        return {n: round(k * (1 - rate)) for n, k in kept_counts(trial.layers).items()}


class SparingSmallLayers(AllocationPolicy):
    """Prunes once, and takes least from the layers that have least.

    Each task has a private copy of the tiny layers, which is part of its share. The
    rest of that share is divided as the roots of the other layers' free weights.
    """

    def prepare(self, trial: Trial, layers: Mapping[str, Layer]) -> None:
        PrivateLayers(trial, _USUAL_SHARE * trial.room).start(layers, always=True)

    def divide(self, trial: Trial, rate: float) -> Mapping[str, int]:
        copies = sum(a.keep.numel() for a in trial.layers.values() if a.private)
        share = (1 - rate) * (trial.available + copies)
        # The other layers get half of it at least. None gives up more than two tasks
        # would take at one rate, so none runs out long before the others.
        total = max(share - copies, share / 2)
        return spread(kept_counts(trial.layers), math.ceil(total), 1 - rate**2)


class FromZero(Gate):
    """Starts the free weights at 0, and so from the function of the earlier tasks.

    Frozen norms fit only that function: from initial values, the loss can overflow.
    """

    def start(self, layers: Mapping[str, Layer]) -> None:
        for layer in layers.values():
            layer.parameter.zero_()


class FrozenBase(AllocationPolicy, stored_name="FrozenBase"):
    """Freezes all of the network's weights before the first task.

    Every task, including the first, reuses them as a base that never changes. A task
    learns through its gate, and through its own head, norms and biases. Its random
    numbers depend on the seed that PyTorch had when the model was wrapped, and not on
    its place in the stream.

    :param norms: Norms and biases are part of the base too.
    """

    online = True
    retraining = 0.0
    needs_free_weights = False
    sharing = SharedBase()

    def __init__(self, *, norms: bool = False):
        self.sharing = SharedBase(norms=norms)


class FixedRate(SparingSmallLayers, stored_name="FixedRate"):
    """PackNet's allocation: prune the same share of the free weights for each task.

    :param rate: One share, or one for each task, of which the last repeats.
    """

    def __init__(self, rate: float | Sequence[float] = 0.75):
        many = isinstance(rate, (list, tuple)) and len(rate) > 0
        rates: Any = rate if many else [rate]
        raise_any(*(check_number("rate", value, "[0, 1)") for value in rates))
        self.rates: list[float] = list(rates)

    def choose(self, trial: Trial) -> float:
        return float(self.rates[min(trial.subnetwork, len(self.rates) - 1)])


class LinearDecay(SparingSmallLayers, stored_name="LinearDecay"):
    """Gives each of a known number of tasks an equal share of the weights.

    :param expected_tasks: The number of tasks. The last takes all that is left.
    """

    def __init__(self, expected_tasks: int):
        raise_any(check_count("expected_tasks", expected_tasks))
        self.expected_tasks = expected_tasks

    def choose(self, trial: Trial) -> float:
        return 1 - (1 - trial.min_rate) / max(self.expected_tasks - trial.subnetwork, 1)
