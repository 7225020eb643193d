"""RoutedAdaptCL: this package's successor to AdaptCL."""

from __future__ import annotations

from typing import Literal

from avalanche_isolation.allocation.scheduled_thresholds import ScheduledThresholds
from avalanche_isolation.reuse import LearnedReuse
from avalanche_isolation.training.isolation.plugin import IsolationPlugin
from avalanche_isolation.training.isolation.strategy import IsolatingStrategy


class RoutedAdaptCLPlugin(IsolationPlugin):
    """:class:`RoutedAdaptCL` as a plugin, with the same options."""

    def __init__(self, *, alpha: float | Literal["auto"] = "auto"):
        super().__init__(reuse=LearnedReuse(), allocation=ScheduledThresholds(alpha))


class RoutedAdaptCL(IsolatingStrategy, plugin=RoutedAdaptCLPlugin):
    """AdaptCL's learned pruning, with a separate subnetwork for each domain.

    Each domain also has its own norms, biases and head. The model's router chooses the
    subnetwork, so no task label is needed, and a finished subnetwork never changes.

    :param alpha: The weight of the sparsity loss. ``"auto"`` pushes just so that domain
        ``i`` keeps about ``1 / (i + 3)`` of the free weights.
    """
