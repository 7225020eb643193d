"""What a model must be like to take one more task."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from avalanche_isolation._errors import Problem
from avalanche_isolation.allocation import AllocationPolicy
from avalanche_isolation.engine.model import Engine
from avalanche_isolation.subnets.heads import Head
from avalanche_isolation.subnets.modules import named_tensors
from avalanche_isolation.subnets.store.ledger import MAX_SUBNETWORKS
from avalanche_isolation.subnets.store.sharing import Sharing
from avalanche_isolation.subnets.store.tasks import TaskStore

#: A head grows to the highest class id, so ids past this must be in use.
_MOST_UNUSED_OUTPUTS = 100_000


def task_problems(
    engine: Engine,
    labels: list[int],
    names: Mapping[int, str] | None,
    sharing: Sharing,
    grows: bool = False,
) -> list[Problem]:
    """Check that the model can take a task with these task labels and class names.

    :param grows: It is added to its label's subnetwork, if that is one that grows.
    """
    found, store, label = [], engine.store, labels[0]
    own = [store.get(index) for index in store.labels.get(label, [])]
    taken = own and not (grows and any(subnetwork.growth for subnetwork in own))
    if len(labels) > 1:
        reason = f"it mixes the task labels {labels}"
        found.append(Problem("experience", reason, "give each task its own experience"))
    elif taken and not (engine.finished.router or sharing.shared_head):
        reason = f"its task label {label} is taken, and the model has no router"
        remedy = "give each experience its own label, or use router=True"
        found.append(Problem("experience", reason, remedy))
    else:
        found += _name_problems(store, label, names or {})
    if store.next_id and store.sharing != sharing:
        reason = "its tasks were trained by a method that shares other things"
        found.append(Problem("model", reason, "keep that method, or start a new model"))
    if store.next_id >= MAX_SUBNETWORKS:
        reason = f"it has had the most tasks possible, {MAX_SUBNETWORKS:,}"
        found.append(Problem("model", reason, "start a new model"))
    return found + ([] if engine.untouched else _change_problems(engine))


def _name_problems(
    store: TaskStore, label: int, names: Mapping[int, str]
) -> list[Problem]:
    """Check that no class id gets a second meaning under one task label."""
    clashes = (
        f"class {class_id} of task label {label} is {old!r} already, and not {new!r}"
        for index in store.labels.get(label, ())
        for class_id, old in (store.subnetworks[index].class_names or {}).items()
        if (new := names.get(class_id, old)) != old
    )
    following = max(store.labels, default=0) + 1
    remedy = (
        f"append it as a new task, with first_label={following} in "
        "heterogeneous_benchmark, or list the earlier sources before it"
    )
    return [Problem("experience", reason, remedy) for reason in list(clashes)[:1]]


def _change_problems(engine: Engine) -> list[Problem]:
    layout, tensors = engine.store.layout, named_tensors(engine.module)
    changed = tensors.keys() ^ {*layout.shared, *layout.private, *layout.frozen}
    remedy = "keep the network as it was for the first task, or start a new model"
    found = [
        Problem(name, "it was added or removed", remedy) for name in sorted(changed)
    ]
    for name, parameter in engine.module.named_parameters():
        if name not in changed and parameter.requires_grad == (name in layout.frozen):
            now = "unfrozen" if parameter.requires_grad else "frozen"
            found.append(Problem(name, f"it was {now} after the first task", remedy))
    return found


def budget_problems(
    engine: Engine, budget: float, allocation: AllocationPolicy
) -> list[Problem]:
    """Check that there is at least a weight a layer left."""
    store = engine.store
    needs_room = allocation.needs_free_weights and not engine.untouched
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
    if not store.sharing.exact:
        remedy = (
            "start again with a higher alpha or expected_tasks, or use RoutedAdaptCL"
        )
        return [Problem("capacity", reason, remedy)]
    return [Problem(f"budget={budget:g}", reason, remedy)]


def optimizer_problems(module: nn.Module, optimizer: Any) -> list[Problem]:
    """Check that the optimizer was built for this network."""
    groups = getattr(optimizer, "param_groups", [])
    held = {id(parameter) for group in groups for parameter in group["params"]}
    if any(id(parameter) in held for parameter in module.parameters()):
        return []
    reason = "it holds none of the model's parameters"
    return [Problem("optimizer", reason, "build it from model.parameters()")]


def width_problems(
    head: Head, classes: list[int], shared: bool = False
) -> list[Problem]:
    """Check that the head, ``shared`` by all tasks or not, can have ``classes``."""
    if not classes:
        return []
    if not head.axes and head.width <= classes[-1]:
        reason = (
            f"the experience has class {classes[-1]}, but this head has {head.width} "
            "outputs and cannot grow, being shared, tied, frozen or of a fixed shape"
        )
        place = ", ".join(head.paths) or "model"
        other = "shared_head=False" if shared else "head= all of it or none"
        remedy = f"build it with an output for every class, or give {other}"
        return [Problem(place, reason, remedy)]
    if classes[-1] >= max(len(classes) + _MOST_UNUSED_OUTPUTS, head.width):
        reason = f"the class id {classes[-1]:,} would need a head of as many outputs"
        return [Problem("targets", reason, "number the classes from 0")]
    return []
