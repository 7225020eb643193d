"""RoutedAdaptCL: this package's successor to AdaptCL."""

from __future__ import annotations

from typing import Literal

from avalanche_isolation.allocation import scheduled_thresholds as scheduled
from avalanche_isolation.allocation.private_layers import PrivateLayers, spread
from avalanche_isolation.allocation.thresholds import RowThresholds, ThresholdPolicy
from avalanche_isolation.reuse import LearnedReuse
from avalanche_isolation.subnets import Gate, Trial
from avalanche_isolation.training.isolation.plugin import IsolationPlugin
from avalanche_isolation.training.isolation.strategy import IsolatingStrategy

_MOST_SHARES = 2  # No layer gives up more than so many times the domain's share.


class _OwnThresholds(ThresholdPolicy, stored_name="ScheduledThresholds"):
    """Tiny layers stay whole, and small ones stay denser than large ones."""

    online = True
    retraining = 1 / 9
    needs_free_weights = False

    def gate(self, trial: Trial) -> Gate:
        share = scheduled.domain_share(trial)
        tiny = PrivateLayers(trial, share * trial.room)
        free = scheduled.free_counts(tiny.others(trial.layers))
        targets = spread(free, share * sum(free.values()), _MOST_SHARES * share)
        gate = (
            scheduled.ScheduledThresholds(trial, targets)
            if self.alpha == "auto"
            else RowThresholds(trial, self.alpha)
        )
        gate.pruned, gate.starting = list(free), tiny.start
        return gate


class RoutedAdaptCLPlugin(IsolationPlugin):
    """:class:`RoutedAdaptCL` as a plugin, with the same options."""

    def __init__(self, *, alpha: float | Literal["auto"] = "auto"):
        super().__init__(reuse=LearnedReuse(), allocation=_OwnThresholds(alpha))


class RoutedAdaptCL(IsolatingStrategy, plugin=RoutedAdaptCLPlugin):
    """AdaptCL's learned pruning, with a separate subnetwork for each domain.

    Each domain also has its own norms, biases and head. The model's router chooses the
    subnetwork, so no task label is needed, and a finished subnetwork never changes.

    :param alpha: The weight of the sparsity loss. ``"auto"`` pushes just so that domain
        ``i`` keeps about ``1 / (i + 3)`` of the free weights.
    """
