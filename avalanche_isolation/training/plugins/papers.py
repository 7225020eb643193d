"""GRAPA and AdaptCL, as their sources describe them."""

from __future__ import annotations

from typing import Literal

from avalanche_isolation._errors import Problem, raise_any
from avalanche_isolation.allocation import A2CSearch, AllocationPolicy
from avalanche_isolation.allocation.environment import ETA
from avalanche_isolation.allocation.searches import search_problems
from avalanche_isolation.allocation.thresholds import Thresholds
from avalanche_isolation.reuse import GradientVote, ReuseAll, ReusePolicy
from avalanche_isolation.subnets.bank import Sharing
from avalanche_isolation.training.plugins.isolation import (
    IsolationPlugin,
    option_problems,
)


class GRAPAPlugin(IsolationPlugin):
    r"""Reuse by a gradient-consistency vote, and allocation by an A2C search.

    A probe at rate :math:`\rho` that keeps the share :math:`\delta` of the base's
    held-out accuracy earns :math:`\delta^\alpha \rho^\beta`, or -1 below 0.6.

    :param reuse: A policy in place of the vote.
    :param allocation: A policy in place of the search.
    :param budget: The share of the shared weights that all tasks together may own.
    :param post_prune_epochs: How many of ``train_epochs`` follow pruning. The default
        is a third.
    :param min_retention: The least :math:`\delta` that the search accepts.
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
    ):
        floor = ETA if min_retention is None else min_retention
        problems = search_problems(floor, alpha, beta)
        if allocation is not None and (floor, alpha, beta) != (ETA, 5.0, 1.5):
            reason = (
                "min_retention, alpha and beta belong to the search that it replaces"
            )
            problems.append(Problem("allocation", reason, "give them to the policy"))
        raise_any(option_problems(budget, post_prune_epochs), problems)
        super().__init__(
            reuse=reuse or GradientVote(),
            allocation=allocation
            or A2CSearch(min_retention=floor, alpha=alpha, beta=beta),
            budget=budget,
            post_prune_epochs=post_prune_epochs,
        )


class AdaptCLPlugin(IsolationPlugin):
    r"""Trainable pruning thresholds, with one view of all weights for every domain.

    It needs no task label, and it forgets: frozen weights stay exact, but later ones
    add to every output. :class:`RoutedAdaptCLPlugin` does not.

    :param alpha: The weight of the sparsity loss :math:`\sum e^{-t}`. ``"auto"`` is
        10 divided by the experience's samples times its epochs under SGD, and six
        times that under any other optimizer.
    :param batch_statistics: Normalise each batch by its own statistics in evaluation
        too, as the authors' code does. A prediction then depends on its batch.
    :param shared_head: One head, pruned and frozen like any layer, as in the paper.
        ``False`` gives each task its own, for streams with task labels.
    """

    def __init__(
        self,
        *,
        alpha: float | Literal["auto"] = "auto",
        batch_statistics: bool = False,
        shared_head: bool = True,
    ):
        super().__init__(reuse=ReuseAll(), allocation=Thresholds(alpha))
        self._sharing = Sharing(True, bool(shared_head), bool(batch_statistics))
