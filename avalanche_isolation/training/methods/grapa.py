"""GRAPA, as its source describes it."""

from __future__ import annotations

from functools import partial

from avalanche_isolation._errors import Problem, problems_of, raise_any
from avalanche_isolation.allocation import A2CSearch, AllocationPolicy
from avalanche_isolation.allocation.environment import ALPHA, BETA, ETA
from avalanche_isolation.reuse import GradientVote, ReusePolicy
from avalanche_isolation.training.isolation.checks import option_problems
from avalanche_isolation.training.isolation.plugin import IsolationPlugin
from avalanche_isolation.training.isolation.strategy import IsolatingStrategy


class GRAPAPlugin(IsolationPlugin):
    """:class:`GRAPA` as a plugin, with the same options."""

    def __init__(
        self,
        *,
        reuse: ReusePolicy | None = None,
        allocation: AllocationPolicy | None = None,
        budget: float = 1.0,
        post_prune_epochs: int | None = None,
        min_retention: float | None = None,
        alpha: float = ALPHA,
        beta: float = BETA,
    ):
        floor = ETA if min_retention is None else min_retention
        search = partial(A2CSearch, min_retention=floor, alpha=alpha, beta=beta)
        problems = [*problems_of(search)]
        if allocation is not None and (floor, alpha, beta) != (ETA, ALPHA, BETA):
            reason = "it replaces the search, which has min_retention, alpha and beta"
            problems.append(Problem("allocation", reason, "give them to the policy"))
        raise_any(option_problems(budget, post_prune_epochs), problems)
        super().__init__(
            reuse=reuse or GradientVote(),
            allocation=allocation or search(),
            budget=budget,
            post_prune_epochs=post_prune_epochs,
        )


class GRAPA(IsolatingStrategy, plugin=GRAPAPlugin):
    r"""Each task reuses older weights by a gradient vote, and searches for its size.

    In each layer, a new task reuses an older task's weights if the two tasks' gradients
    mostly agree. After training, a reinforcement-learning agent (A2C) tries several
    pruning rates. A rate :math:`\rho` that keeps the share :math:`\delta` of the
    held-out score earns the reward :math:`\delta^\alpha \rho^\beta`, or -1 if
    :math:`\delta` is below 0.6.

    :param reuse: A policy in place of the vote.
    :param allocation: A policy in place of the search.
    :param budget: The share of the shared weights that all tasks together may own.
    :param post_prune_epochs: How many of ``train_epochs`` follow pruning. The default
        is a third.
    :param min_retention: The least :math:`\delta` that the search accepts.
    """
