"""Trying on a few samples whatever could fail after training has begun."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from avalanche_isolation._errors import IsolationError, Problem, raise_any, refusal
from avalanche_isolation.engine.model import Dispatcher
from avalanche_isolation.engine.routes import fit_route, input_kind
from avalanche_isolation.routing.base import Network, working_device
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.active import preflight
from avalanche_isolation.subnets.active.fitting import optimizer_like
from avalanche_isolation.subnets.active.task import ActiveTask
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.head_search import find_head
from avalanche_isolation.subnets.io import files
from avalanche_isolation.subnets.layout import analyse
from avalanche_isolation.subnets.modules import clone
from avalanche_isolation.subnets.objectives import Objective
from avalanche_isolation.subnets.store.tasks import Sharing, TaskStore

#: The size of the batch that a rehearsal takes.
SAMPLES = 4


class Rehearsed(NamedTuple):
    """What a rehearsal found.

    :param store: The model's store, laid out afresh if it holds no task yet.
    :param classes: The head's outputs that the task needs.
    :param criterion: The loss for training outside the strategy's loop.
    """

    store: TaskStore
    classes: list[int]
    criterion: Any


def rehearse(
    dispatcher: Dispatcher,
    sharing: Sharing,
    batch: tuple[Inputs, Tensor],
    classes: list[int] | None,
    criterion: Any,
) -> Rehearsed:
    """Run a batch through a copy of the network, the criterion and the router.

    :raises IsolationError: If any of them fails. The model has not changed.
    """
    # As many samples as classes would let a wrong shape of targets broadcast.
    rows = torch.arange(SAMPLES - (len(classes or ()) == SAMPLES)) % len(batch[1])
    x, y = batches.select(batch[0], rows), batch[1][rows]
    module, store = dispatcher.module, dispatcher.store
    if not store.next_id:  # The user may have loaded or frozen weights since wrapping.
        arguments = store.layout.calling.arguments
        head, calling = find_head(module, x, dispatcher.head, arguments)
        head = replace(head, axes={}) if sharing.head else head
        layout = analyse(module, head, calling, shared_head=sharing.head)
        store = TaskStore.open(module, layout, sharing, store.seed)
    classes = list(range(store.layout.head.width)) if classes is None else classes
    raise_any(preflight.width_problems(store.layout.head, classes))
    copy = ActiveTask(clone(module), store, 0, classes)
    output = preflight.first_output(copy, x)
    raise_any(preflight.batch_problems(module, copy, x, batches.main_output(output)))
    output = batches.map_tensors(Tensor.detach, output)
    criterion = _trial_criterion(
        dispatcher.objective, criterion, output, y, copy.classes
    )
    if dispatcher.router is not None and not sharing.head:
        _rehearse_route(dispatcher, store, x, y)
    return Rehearsed(store, classes, criterion)


def _trial_criterion(
    objective: Objective,
    criterion: Any,
    output: Any,
    y: Tensor,
    classes: tuple[int, ...],
) -> Any:
    """The user's criterion, or the objective's if it needs targets from a plugin.

    Trials run no plugin, so a loss for MixUp's soft targets would get hard ones there.
    """
    own = type(criterion).__module__ != nn.MSELoss.__module__
    for candidate in [criterion, *[objective.criterion] * own]:
        try:
            candidate = candidate if candidate is criterion else candidate()
            objective.loss(candidate, output, y, classes)
            objective.score(batches.main_output(output), y)
        except Exception as error:
            failure = error
        else:
            return candidate
    raise refusal(
        "objective",
        f"{type(objective).__name__} with {type(criterion).__name__} fails on an "
        f"output of {batches.describe(batches.main_output(output))} and targets of "
        f"{batches.describe(y)} ({type(failure).__name__}: {failure})",
        "give the objective= and criterion= that suit the network and the targets",
    ) from failure


def _rehearse_route(
    dispatcher: Dispatcher, store: TaskStore, x: Inputs, y: Tensor
) -> None:
    router: Any = dispatcher.router
    try:
        kind = input_kind(router, store, x)
        if not router.accepts(kind, x):
            reason = f"a batch of {batches.describe(x)} is unlike earlier tasks"
            raise refusal("router", reason, "use one kind of input, or router=False")
        route, _ = fit_route(router, store, [(x, y)], dispatcher.objective)
        files.flatten(route)
        reader = router.reader([route], Network(store))
        reader.to(working_device(y.device, reader.features)).read(x)
    except IsolationError:
        raise
    except Exception as error:
        reason = f"it fails on a batch of {batches.describe(x)} ({error!r})"
        raise refusal(
            "router", reason, "give router=False, or a Router for these inputs"
        ) from error


def optimizer_problems(optimizer: Optimizer) -> list[Problem]:
    """Check that a trial can build an optimizer like the user's, and step it."""
    groups = [group["params"][:1] for group in optimizer.param_groups]
    copies = [
        [nn.Parameter(torch.atleast_1d(p.detach())[:2].clone()) for p in group]
        for group in groups
    ]
    try:
        copy = optimizer_like(optimizer, copies)
        for parameter in (p for group in copies for p in group):
            parameter.grad = torch.zeros_like(parameter)
        copy.step()
    except Exception as error:
        reason = f"the search needs another one like it, and that fails ({error!r})"
        return [Problem("optimizer", reason, "use one of torch.optim's, or GRAPAPlus")]
    return []
