"""GRAPA and AdaptCL as strategies."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal

from avalanche_isolation.allocation import AllocationPolicy
from avalanche_isolation.reuse import ReusePolicy
from avalanche_isolation.training.plugins import AdaptCLPlugin, GRAPAPlugin
from avalanche_isolation.training.supervised.base import IsolatingStrategy


class GRAPA(IsolatingStrategy):
    """Gradient-consistent reuse and a searched pruning rate for each task.

    See :class:`GRAPAPlugin` for these options and :class:`IsolatingStrategy` for
    ``model``, ``optimizer`` and the rest.
    """

    def __init__(
        self,
        *,
        reuse: ReusePolicy | None = None,
        allocation: AllocationPolicy | None = None,
        budget: float = 1.0,
        post_prune_epochs: int | None = None,
        min_retention: float | None = None,
        alpha: float = 5.0,
        beta: float = 1.5,
        **kwargs: Any,
    ):
        plugin = partial(
            GRAPAPlugin,
            reuse=reuse,
            allocation=allocation,
            budget=budget,
            post_prune_epochs=post_prune_epochs,
            min_retention=min_retention,
            alpha=alpha,
            beta=beta,
        )
        super().__init__(_plugin=plugin, **kwargs)


class AdaptCL(IsolatingStrategy):
    """Learned pruning thresholds and one view for all domains, as in the paper.

    See :class:`AdaptCLPlugin` for these options and :class:`IsolatingStrategy` for
    ``model``, ``optimizer`` and the rest. :class:`RoutedAdaptCL` is more accurate.
    """

    def __init__(
        self,
        *,
        alpha: float | Literal["auto"] = "auto",
        batch_statistics: bool = False,
        shared_head: bool = True,
        **kwargs: Any,
    ):
        plugin = partial(
            AdaptCLPlugin,
            alpha=alpha,
            batch_statistics=batch_statistics,
            shared_head=shared_head,
        )
        super().__init__(_plugin=plugin, **kwargs)
