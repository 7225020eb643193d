"""GRAPAPlus and RoutedAdaptCL: this package's successors to the papers' methods."""

from __future__ import annotations

from typing import Literal

from avalanche_isolation._errors import check_count, raise_any
from avalanche_isolation.allocation import GradualPruning
from avalanche_isolation.allocation.steered import SteeredThresholds
from avalanche_isolation.reuse import LearnedReuse
from avalanche_isolation.training.plugins.isolation import (
    IsolationPlugin,
    option_problems,
)


class GRAPAPlusPlugin(IsolationPlugin):
    """Learned reuse, and gradual pruning to a size that fits each task.

    It takes no gradient step outside the strategy's own. When nothing is free, a task
    learns by reuse alone, with a warning.

    :param budget: The share of the shared weights that all tasks together may own.
        Private copies of tiny layers count against it.
    :param expected_tasks: The length of the stream, if it is known.
    :param post_prune_epochs: How many of ``train_epochs`` follow the fixing of the
        masks. The default is a ninth, and at least one.
    """

    def __init__(
        self,
        *,
        budget: float = 1.0,
        expected_tasks: int | None = None,
        post_prune_epochs: int | None = None,
    ):
        tasks = 1 if expected_tasks is None else expected_tasks
        raise_any(
            option_problems(budget, post_prune_epochs),
            check_count("expected_tasks", tasks),
        )
        super().__init__(
            reuse=LearnedReuse(),
            allocation=GradualPruning(expected_tasks),
            budget=budget,
            post_prune_epochs=post_prune_epochs,
        )


class RoutedAdaptCLPlugin(IsolationPlugin):
    """AdaptCL's learned sparsity, with a view, norms, biases and a head per domain.

    The model's router chooses the view, so no task label is needed and no view changes.

    :param alpha: The weight of the sparsity loss. ``"auto"`` pushes just so that domain
        ``i`` keeps about ``1 / (i + 3)`` of the free weights.
    """

    def __init__(self, *, alpha: float | Literal["auto"] = "auto"):
        super().__init__(reuse=LearnedReuse(), allocation=SteeredThresholds(alpha))
