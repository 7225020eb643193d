"""Everything that is refused before an experience's first step."""

from __future__ import annotations

from typing import Any

import torch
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
from avalanche_isolation.allocation import AllocationPolicy
from avalanche_isolation.engine.model import Dispatcher
from avalanche_isolation.routing import ClassStatistics
from avalanche_isolation.subnets.modules import named_tensors
from avalanche_isolation.subnets.objectives import Segmentation
from avalanche_isolation.subnets.store.ledger import MAX_SUBNETWORKS
from avalanche_isolation.subnets.store.tasks import Sharing
from avalanche_isolation.training import loaders
from avalanche_isolation.training.isolation.data import described, labels_of
from avalanche_isolation.training.isolation.preparing import ranks_of
from avalanche_isolation.training.loop import WholeBatches

_ANCHORING = (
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
    if isinstance(strategy, WholeBatches):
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
        if isinstance(plugin, _ANCHORING)
    ]
    if sum(isinstance(plugin, kind) for plugin in strategy.plugins) > 1:
        found.append(Problem("plugins", "two of them isolate tasks", "keep one"))
    if epochs_after and epochs_after >= strategy.train_epochs:
        reason = (
            f"{epochs_after} leaves none of the {strategy.train_epochs} train_epochs"
        )
        remedy = "give fewer; they are a part of train_epochs"
        found.append(Problem("post_prune_epochs", f"{reason} before pruning", remedy))
    objective = strategy.model.objective
    ignored = getattr(strategy._criterion, "ignore_index", None)
    if (
        isinstance(objective, Segmentation)
        and ignored not in (None, objective.ignore_index)
        and ignored >= 0
    ):
        reason = f"it ignores {ignored}, and the objective {objective.ignore_index}"
        remedy = f"give objective=Segmentation(ignore_index={ignored})"
        found.append(Problem("criterion", reason, remedy))
    return found


def online_problems(
    strategy: SupervisedTemplate, allocation: AllocationPolicy, told: bool
) -> list[Problem]:
    """Check that a method can train on an online stream.

    :param told: Whether the stream tells its boundaries.
    """
    found, router = [], strategy.model.dispatcher.router
    if not allocation.online:
        reason = f"it is online, and {type(allocation).__name__} needs whole tasks"
        remedy = "use GRAPAPlus, RoutedAdaptCL or Graft, or train on whole experiences"
        found.append(Problem("experience", reason, remedy))
    elif not told and not isinstance(router, ClassStatistics):
        reason = (
            "the stream hides its boundaries, and only the built-in router finds them"
        )
        remedy = "give router=True, or split it with access_task_boundaries=True"
        found.append(Problem("router", reason, remedy))
    if ranks_of(strategy).count > 1:
        reason = "an online stream is trained by one process"
        found.append(Problem("distributed", reason, "leave it out"))
    return found


def optimizer_problems(module: torch.nn.Module, optimizer: Any) -> list[Problem]:
    """Check that the optimizer was built for this network."""
    groups = getattr(optimizer, "param_groups", [])
    held = {id(parameter) for group in groups for parameter in group["params"]}
    if any(id(parameter) in held for parameter in module.parameters()):
        return []
    reason = "it holds none of the model's parameters"
    return [Problem("optimizer", reason, "build it from model.parameters()")]


def experience_problems(
    experience: CLExperience, dispatcher: Dispatcher, sharing: Sharing
) -> list[Problem]:
    """Check an experience, and that the model can take another task like it."""
    if not len(experience.dataset):
        return [Problem("experience", "it has no samples", "leave it out")]
    found, store, labels = [], dispatcher.store, labels_of(experience)
    if len(labels) > 1:
        reason = f"it mixes the task labels {labels}"
        found.append(Problem("experience", reason, "give each task its own experience"))
    elif labels[0] in dispatcher.finished.labels and not (
        dispatcher.router or sharing.head
    ):
        reason = f"its task label {labels[0]} is taken, and the model has no router"
        remedy = "give each experience its own label, or use router=True"
        found.append(Problem("experience", reason, remedy))
    else:
        found += _name_problems(experience, dispatcher, labels[0])
    if store.next_id and store.sharing != sharing:
        reason = "its tasks were trained by a method that shares other things"
        found.append(Problem("model", reason, "keep that method, or start a new model"))
    if store.next_id >= MAX_SUBNETWORKS:
        reason = f"it has had the most tasks possible, {MAX_SUBNETWORKS:,}"
        found.append(Problem("model", reason, "start a new model"))
    return found + ([] if dispatcher.untouched else _change_problems(dispatcher))


def _name_problems(
    experience: CLExperience, dispatcher: Dispatcher, label: int
) -> list[Problem]:
    """Check that no class id gets a second meaning under one task label."""
    names, store = described(experience)[0] or {}, dispatcher.store
    clashes = (
        f"class {class_id} of task label {label} is {old!r} already, and not {new!r}"
        for index in dispatcher.finished.labels.get(label, ())
        for class_id, old in (store.subnetworks[index].class_names or {}).items()
        if (new := names.get(class_id, old)) != old
    )
    following = max(dispatcher.finished.labels, default=0) + 1
    remedy = (
        f"append it as a new task, with first_label={following} in "
        "heterogeneous_benchmark, or list the earlier sources before it"
    )
    return [Problem("experience", reason, remedy) for reason in list(clashes)[:1]]


def _change_problems(dispatcher: Dispatcher) -> list[Problem]:
    layout, tensors = dispatcher.store.layout, named_tensors(dispatcher.module)
    changed = tensors.keys() ^ {*layout.shared, *layout.private, *layout.frozen}
    remedy = "keep the network as it was for the first task, or start a new model"
    found = [
        Problem(name, "it was added or removed", remedy) for name in sorted(changed)
    ]
    for name, parameter in dispatcher.module.named_parameters():
        if name not in changed and parameter.requires_grad == (name in layout.frozen):
            now = "unfrozen" if parameter.requires_grad else "frozen"
            found.append(Problem(name, f"it was {now} after the first task", remedy))
    return found


def budget_problems(
    dispatcher: Dispatcher, budget: float, allocation: AllocationPolicy
) -> list[Problem]:
    """Check that there is at least a weight a layer left."""
    store = dispatcher.store
    needs_room = allocation.needs_free_weights and not dispatcher.untouched
    if not needs_room or budget * store.ledger.size - store.used >= len(
        store.layout.shared
    ):
        return []
    reason = (
        f"it is spent: tasks own {store.used / store.ledger.size:.1%} of the weights"
    )
    more = "raise it, " if budget < 1 else ""
    remedy = (
        f"{more}forget a task, prune harder, or use GRAPAPlus, which can only reuse"
    )
    if store.sharing.one_view:
        remedy = (
            "start again with a higher alpha or expected_tasks, or use RoutedAdaptCL"
        )
        return [Problem("capacity", reason, remedy)]
    return [Problem(f"budget={budget:g}", reason, remedy)]
