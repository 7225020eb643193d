"""GRAPAPlus: this package's successor to GRAPA."""

from __future__ import annotations

from avalanche_isolation._errors import problems_of, raise_any
from avalanche_isolation.allocation import GradualPruning
from avalanche_isolation.reuse import LearnedReuse
from avalanche_isolation.training.isolation.checks import option_problems
from avalanche_isolation.training.isolation.plugin import IsolationPlugin
from avalanche_isolation.training.isolation.strategy import IsolatingStrategy


class GRAPAPlusPlugin(IsolationPlugin):
    """:class:`GRAPAPlus` as a plugin, with the same options."""

    def __init__(
        self,
        *,
        budget: float = 1.0,
        expected_tasks: int | None = None,
        post_prune_epochs: int | None = None,
    ):
        problems = problems_of(lambda: GradualPruning(expected_tasks))
        raise_any(option_problems(budget, post_prune_epochs), problems)
        super().__init__(
            reuse=LearnedReuse(warm_start=False),
            allocation=GradualPruning(expected_tasks),
            budget=budget,
            post_prune_epochs=post_prune_epochs,
        )


class GRAPAPlus(IsolatingStrategy, plugin=GRAPAPlusPlugin):
    """Each task learns which frozen weights to reuse, and is pruned while it trains.

    Both decisions are made during ordinary training, so they cost no extra gradient
    steps. When no weight is free, a task learns by reuse alone, with a warning.

    :param budget: The share of the shared weights that all tasks together may own.
        Private copies of tiny layers count against it.
    :param expected_tasks: The length of the stream, if it is known.
    :param post_prune_epochs: How many of ``train_epochs`` follow the fixing of the
        masks. The default is a ninth and at least one, or none under 30 steps.
    """
