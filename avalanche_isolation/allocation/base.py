"""The allocation policy, and those that follow a schedule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from avalanche_isolation._errors import check_count, check_number, raise_any
from avalanche_isolation.subnets.active.gates import Gate
from avalanche_isolation.subnets.active.layers import Layer
from avalanche_isolation.subnets.active.policy import Policy
from avalanche_isolation.subnets.active.trial import Trial
from avalanche_isolation.subnets.store.sharing import OwnViews, SharedBase, Sharing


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

    def choose(self, trial: Trial) -> float:
        """The share of each layer's free weights to prune by magnitude, in [0, 1].

        ``trial`` holds the unpruned task, after any gates have settled. The rate is
        raised afterwards where the budget needs it.
        """
        return 0.0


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


class FixedRate(AllocationPolicy, stored_name="FixedRate"):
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


class LinearDecay(AllocationPolicy, stored_name="LinearDecay"):
    """Gives each of a known number of tasks an equal share of the weights.

    :param expected_tasks: The number of tasks. The last takes all that is left.
    """

    def __init__(self, expected_tasks: int):
        raise_any(check_count("expected_tasks", expected_tasks))
        self.expected_tasks = expected_tasks

    def choose(self, trial: Trial) -> float:
        return 1 - (1 - trial.min_rate) / max(self.expected_tasks - trial.subnetwork, 1)
