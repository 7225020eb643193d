"""GRAPAPlus and RoutedAdaptCL as strategies."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal

from avalanche_isolation.training.plugins import GRAPAPlusPlugin, RoutedAdaptCLPlugin
from avalanche_isolation.training.supervised.base import IsolatingStrategy


class GRAPAPlus(IsolatingStrategy):
    """Learned reuse and gradual pruning: the most accurate method here.

    See :class:`GRAPAPlusPlugin` for these options and :class:`IsolatingStrategy` for
    ``model``, ``optimizer`` and the rest.
    """

    def __init__(
        self,
        *,
        budget: float = 1.0,
        expected_tasks: int | None = None,
        post_prune_epochs: int | None = None,
        **kwargs: Any,
    ):
        plugin = partial(
            GRAPAPlusPlugin,
            budget=budget,
            expected_tasks=expected_tasks,
            post_prune_epochs=post_prune_epochs,
        )
        super().__init__(_plugin=plugin, **kwargs)


class RoutedAdaptCL(IsolatingStrategy):
    """AdaptCL with a view for each domain and a router: no labels, no forgetting.

    See :class:`RoutedAdaptCLPlugin` for ``alpha`` and :class:`IsolatingStrategy` for
    ``model``, ``optimizer`` and the rest.
    """

    def __init__(self, *, alpha: float | Literal["auto"] = "auto", **kwargs: Any):
        super().__init__(_plugin=partial(RoutedAdaptCLPlugin, alpha=alpha), **kwargs)
