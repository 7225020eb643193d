"""Everything that is refused before an experience's first step."""

from __future__ import annotations

from typing import Any

import torch
from avalanche.training.plugins import (
    AGEMPlugin,
    EWCPlugin,
    GEMPlugin,
    MASPlugin,
    RWalkPlugin,
    SynapticIntelligencePlugin,
)
from torch import Tensor

from avalanche_isolation._errors import Problem
from avalanche_isolation.subnets.bank import Sharing
from avalanche_isolation.subnets.core import Core
from avalanche_isolation.subnets.features import InputKind
from avalanche_isolation.subnets.ledger import MAX_SUBNETWORKS
from avalanche_isolation.subnets.modules import named_tensors
from avalanche_isolation.training.plugins.data import classes_of, labels_of

_ANCHORING = (
    AGEMPlugin,
    GEMPlugin,
    EWCPlugin,
    MASPlugin,
    RWalkPlugin,
    SynapticIntelligencePlugin,
)


def setup_problems(
    strategy: Any, kind: type, epochs_after: int | None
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
    return found


def optimizer_problems(module: torch.nn.Module, optimizer: Any) -> list[Problem]:
    """Check that the optimizer was built for this network."""
    groups = getattr(optimizer, "param_groups", [])
    held = {id(parameter) for group in groups for parameter in group["params"]}
    if any(id(parameter) in held for parameter in module.parameters()):
        return []
    reason = "it holds none of the model's parameters"
    return [Problem("optimizer", reason, "build it from model.parameters()")]


def experience_problems(experience: Any, core: Core, sharing: Sharing) -> list[Problem]:
    """Check an experience, and that the model can take another task like it."""
    if not len(experience.dataset):
        return [Problem("experience", "it has no samples", "leave it out")]
    found, bank, labels = [], core.bank, labels_of(experience)
    if len(labels) > 1:
        reason = f"it mixes the task labels {labels}"
        found.append(Problem("experience", reason, "give each task its own experience"))
    elif labels[0] in core.views.labels and not (core.router or sharing.head):
        reason = f"its task label {labels[0]} is taken, and the model has no router"
        remedy = "give each experience its own label, or use router=True"
        found.append(Problem("experience", reason, remedy))
    if classes_of(experience)[0] < 0:
        found.append(Problem("experience", "a class id is negative", "count from 0"))
    if bank.next_id and bank.sharing != sharing:
        reason = "its tasks were trained by a method that shares other things"
        found.append(Problem("model", reason, "keep that method, or start a new model"))
    if bank.next_id >= MAX_SUBNETWORKS:
        reason = f"it has had the most tasks possible, {MAX_SUBNETWORKS:,}"
        found.append(Problem("model", reason, "start a new model"))
    return found + ([] if core.untouched else _change_problems(core))


def _change_problems(core: Core) -> list[Problem]:
    layout, tensors = core.bank.layout, named_tensors(core.module)
    changed = tensors.keys() ^ {*layout.shared, *layout.private, *layout.frozen}
    remedy = "keep the network as it was for the first task, or start a new model"
    found = [
        Problem(name, "it was added or removed", remedy) for name in sorted(changed)
    ]
    for name, parameter in core.module.named_parameters():
        if name not in changed and parameter.requires_grad == (name in layout.frozen):
            now = "unfrozen" if parameter.requires_grad else "frozen"
            found.append(Problem(name, f"it was {now} after the first task", remedy))
    return found


def budget_problems(core: Core, budget: float) -> list[Problem]:
    """Check that there is at least a weight a layer left."""
    bank = core.bank
    if budget * bank.ledger.size - bank.used >= len(bank.layout.shared):
        return []
    reason = f"it is spent: tasks own {bank.used / bank.ledger.size:.1%} of the weights"
    more = "raise it, " if budget < 1 else ""
    remedy = (
        f"{more}forget a task, prune harder, or use GRAPAPlus, which can only reuse"
    )
    if bank.sharing.one_view:
        remedy = (
            "start again with a higher alpha or expected_tasks, or use RoutedAdaptCL"
        )
        return [Problem("capacity", reason, remedy)]
    return [Problem(f"budget={budget:g}", reason, remedy)]


def routing_problems(core: Core, x: Tensor) -> list[Problem]:
    """Check that the router can compare these inputs with the earlier ones."""
    routes = [s.route for s in core.bank.subnetworks.values() if s.route is not None]
    if not routes or routes[0].kind == InputKind.of(x):
        return []
    reason = f"a batch of shape {tuple(x.shape)} is unlike those of the earlier tasks"
    return [Problem("router", reason, "use one kind of input, or router=False")]
