"""Trying on a few samples whatever could fail after training has begun."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.optim import Optimizer

from avalanche_isolation._errors import IsolationError, Problem, raise_any, refusal
from avalanche_isolation.engine.checks import width_problems
from avalanche_isolation.engine.model import Engine
from avalanche_isolation.engine.predictor import Predictor
from avalanche_isolation.engine.routes import fit_route, input_kind
from avalanche_isolation.routing.base import Network, working_device
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.active.setup import optimizer_like
from avalanche_isolation.subnets.active.task import ActiveTask
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.head_search import find_head, run_on
from avalanche_isolation.subnets.io import files
from avalanche_isolation.subnets.layout import analyse
from avalanche_isolation.subnets.modules import clone
from avalanche_isolation.subnets.objectives import Objective
from avalanche_isolation.subnets.precision import all_finite
from avalanche_isolation.subnets.store.sharing import Sharing
from avalanche_isolation.subnets.store.tasks import TaskStore

#: The size of the batch that a rehearsal takes.
SAMPLES = 4


def rehearse(
    engine: Engine,
    sharing: Sharing,
    batch: tuple[Inputs, Tensor],
    classes: list[int] | None,
    criterion: Any,
) -> tuple[list[int], Any]:
    """Run a batch through a copy of the network, the criterion and the router.

    A model that holds no task yet is then laid out afresh.

    :return: The head's outputs that the task needs, and the loss for its trials.
    :raises IsolationError: If any of them fails. The model has not changed.
    """
    # As many samples as classes would let a wrong shape of targets broadcast.
    rows = torch.arange(SAMPLES - (len(classes or ()) == SAMPLES)) % len(batch[1])
    x, y = batches.select(batch[0], rows), batch[1][rows]
    module, store, objective = engine.module, engine.store, engine.finished.objective
    raise_any(objective.batch_problems(module, x))
    if not store.next_id:  # The user may have loaded or frozen weights since wrapping.
        arguments, shared = store.layout.calling.arguments, sharing.shared_head
        head, calling = find_head(module, x, engine.head, arguments, objective.axis)
        head = replace(head, axes={}) if shared else head
        layout = analyse(module, head, calling, shared_head=shared)
        store = TaskStore.open(module, layout, sharing, store.seed)
    classes = list(range(store.layout.head.width)) if classes is None else classes
    raise_any(width_problems(store.layout.head, classes, sharing.shared_head))
    unwritten = store.ledger.values if store.sharing.independent else {}
    copy = ActiveTask(clone(module, unwritten), store, 0, classes)
    with torch.enable_grad():
        output = run_on(copy.module.train(), x, store.layout.calling.arguments)
        raise_any(_batch_problems(module, copy, x, batches.main_output(output)))
    output = batches.map_tensors(Tensor.detach, output)
    criterion = _trial_criterion(objective, criterion, output, y, copy.classes)
    if (rehearsed := engine.finished.with_store(store)).routes:
        _rehearse_route(rehearsed, x, y)
    engine.commit(store)
    return classes, criterion


def _leak_problems(module: nn.Module, output: Tensor) -> list[Problem]:
    """Find parameters of the original that a copy computes with."""
    trained = {n: p for n, p in module.named_parameters() if p.requires_grad}
    nodes, seen, reached = [output.grad_fn], set(), set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            reached.add(id(getattr(node, "variable", None)))
            nodes += [following for following, _ in node.next_functions]
    reason = "a copy of the model still uses the original's tensor, through a closure"
    remedy = "call the layer through self, not through a stored lambda or a global"
    return [Problem(n, reason, remedy) for n, p in trained.items() if id(p) in reached]


def _bypass_problems(task: ActiveTask, x: Inputs) -> list[Problem]:
    """Find computations that read a scratch parameter instead of its masked weight."""
    weights = {n: a.values.detach().requires_grad_() for n, a in task.layers.items()}
    spoiled: list[Tensor] = []

    def note_and_drop(weight: Any) -> None:  # All gradients would double the memory.
        spoiled.append(weight.grad.isnan().any())
        weight.grad = None

    for name, layer in task.layers.items():
        nan = layer.values.new_full((), math.nan)
        layer.parameter.data = nan.expand_as(layer.values)
        weights[name].register_post_accumulate_grad_hook(note_and_drop)
    output = batches.main_output(task(x, weights))
    try:  # Zeros still carry a NaN back, and cannot overflow in half precision.
        output.backward(torch.zeros_like(output))
        gradients = [p.grad for p in task.module.parameters() if p.grad is not None]
        clean = not any([*spoiled, *(t.isnan().any() for t in (output, *gradients))])
    except torch.utils.checkpoint.CheckpointError:
        clean = False
    if clean and all(a.parameter.grad is None for a in task.layers.values()):
        return []
    reason = (
        "it reads weights outside their layers' forward pass, as activation "
        "checkpointing does, and would get wrong gradients"
    )
    remedy = (
        "keep no list of weights, and switch activation checkpointing off or use a "
        "method on a frozen base, such as Graft or LoRA"
    )
    return [Problem("model", reason, remedy)]


def _batch_problems(
    module: nn.Module, copy: ActiveTask, x: Inputs, output: Tensor
) -> list[Problem]:
    """Check that ``module`` can learn inputs like ``x`` in isolation.

    :param copy: A task on a copy of ``module``, which this spoils.
    :param output: Its main output in training mode.
    """
    if not all_finite([output]):
        if not all_finite(batches.tensors_in(x)):
            return [Problem("inputs", "they hold NaN or infinity", "clean the data")]
        reason = "its output is NaN or infinite before any training"
        return [Problem("model", reason, "check its weights and the inputs' scale")]
    if not output.requires_grad:
        reason = "its output depends on no trainable parameter"
        return [Problem("model", reason, "unfreeze its head, at least")]
    return _leak_problems(module, output) or _bypass_problems(copy, x)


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


def _rehearse_route(predictor: Predictor, x: Inputs, y: Tensor) -> None:
    router: Any = predictor.router
    store = predictor.store
    try:
        kind = input_kind(router, store, x)
        if not router.accepts(kind, x):
            reason = f"a batch of {batches.describe(x)} is unlike earlier tasks"
            raise refusal("router", reason, "use one kind of input, or router=False")
        route, _ = fit_route(router, store, [(x, y)], predictor.objective, kind)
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


def copying_problems(optimizer: Optimizer) -> list[Problem]:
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
