"""What is refused about a strategy and its plugins, before the first step."""

from __future__ import annotations

from typing import Any

from avalanche.benchmarks import CLExperience
from avalanche.training.plugins import (
    AGEMPlugin,
    EWCPlugin,
    GEMPlugin,
    MASPlugin,
    RWalkPlugin,
    SynapticIntelligencePlugin,
)
from avalanche.training.templates import SupervisedTemplate

from avalanche_isolation._errors import Problem, check_count, check_number
from avalanche_isolation.engine.checks import task_problems
from avalanche_isolation.training import loaders
from avalanche_isolation.training.isolation.starting import StrategyLoop
from avalanche_isolation.training.loop import BaseLoop
from avalanche_isolation.training.stock.experiences import described, labels_of

_REGULARISERS = (
    AGEMPlugin,
    GEMPlugin,
    EWCPlugin,
    MASPlugin,
    RWalkPlugin,
    SynapticIntelligencePlugin,
)


def option_problems(budget: object, post_prune_epochs: object) -> list[Problem]:
    """Check the options that all train-prune-retrain methods have."""
    epochs = 0 if post_prune_epochs is None else post_prune_epochs
    return [
        *check_number("budget", budget, "(0, 1]"),
        *check_count("post_prune_epochs", epochs, 0),
    ]


def argument_problems(
    strategy: SupervisedTemplate, given: dict[str, Any]
) -> list[Problem]:
    """Check that the strategy will use the keywords that ``train`` was given."""
    if isinstance(strategy, BaseLoop):
        return []
    reason = f"{type(strategy).__name__} ignores it"
    remedy = "use the method's strategy, such as GRAPAPlus, in place of its plugin"
    stock = (
        type(strategy).make_train_dataloader is SupervisedTemplate.make_train_dataloader
    )
    ignored = loaders.loader_options(given).keys() & loaders.IGNORED_BY_AVALANCHE
    return [Problem(name, reason, remedy) for name in sorted(ignored) if stock]


def setup_problems(
    strategy: SupervisedTemplate, kind: type, epochs_after: int | None
) -> list[Problem]:
    """Check the strategy around an isolation plugin of class ``kind``."""
    found = [
        Problem(
            type(plugin).__name__,
            "it anchors parameters that are only scratch space here",
            "remove it: finished tasks cannot change anyway",
        )
        for plugin in strategy.plugins
        if isinstance(plugin, _REGULARISERS)
    ]
    if sum(isinstance(plugin, kind) for plugin in strategy.plugins) > 1:
        found.append(Problem("plugins", "two of them isolate tasks", "keep one"))
    if epochs_after and epochs_after >= strategy.train_epochs:
        reason = (
            f"{epochs_after} leaves none of the {strategy.train_epochs} train_epochs"
        )
        remedy = "give fewer; they are a part of train_epochs"
        found.append(Problem("post_prune_epochs", f"{reason} before pruning", remedy))
    return found + strategy.model.objective.criterion_problems(strategy._criterion)


def experience_problems(
    experience: CLExperience, loop: StrategyLoop, grows: bool = False
) -> list[Problem]:
    """Check an experience, and that the model can take another task like it."""
    if not len(experience.dataset):
        return [Problem("experience", "it has no samples", "leave it out")]
    labels, (names, _) = labels_of(experience), described(experience)
    return task_problems(
        loop.engine, labels, names, loop.method.allocation.sharing, grows
    )
