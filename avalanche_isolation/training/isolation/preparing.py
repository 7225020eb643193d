"""What a task needs from the strategy before its first step, whatever drives it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from avalanche.training.templates import SupervisedTemplate
from torch import Tensor

from avalanche_isolation.engine import rehearsal
from avalanche_isolation.engine.ranks import Ranks
from avalanche_isolation.subnets.active.fitting import TrainingSetup
from avalanche_isolation.subnets.active.stepping import Stepping
from avalanche_isolation.subnets.active.task import ActiveTask
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.modules import named_tensors
from avalanche_isolation.subnets.records import TaskRecord
from avalanche_isolation.subnets.store.tasks import Sharing
from avalanche_isolation.training.loop import stepping_of


def ranks_of(strategy: SupervisedTemplate) -> Ranks:
    """The processes that train with this strategy."""
    return getattr(strategy, "_ranks", Ranks())


def trial_stepping(strategy: SupervisedTemplate) -> Stepping:
    """How one rank computes by itself a step that all ranks would share."""
    stepping = stepping_of(strategy)
    return replace(stepping, accumulate=stepping.accumulate * ranks_of(strategy).count)


def rehearse(
    strategy: SupervisedTemplate,
    sharing: Sharing,
    batch: tuple[Inputs, Tensor],
    classes: list[int] | None,
) -> tuple[list[int], Any]:
    """Lay the model out and try a batch. Return the task's outputs and criterion."""
    dispatcher, ranks = strategy.model.dispatcher, ranks_of(strategy)
    dispatcher.free_memory()
    if not dispatcher.store.next_id:
        dispatcher.rest()  # A loaded model without tasks becomes an untouched one.
        ranks.align(named_tensors(dispatcher.module).values())
        seed = ranks.agreed(dispatcher.store.seed)
        dispatcher.store = replace(dispatcher.store, seed=seed)
    dispatcher.store, classes, criterion = rehearsal.rehearse(
        dispatcher, sharing, batch, classes, strategy._criterion.criterion
    )
    return classes, criterion


def begin(
    strategy: SupervisedTemplate, label: int, classes: list[int], **fields: Any
) -> tuple[ActiveTask, TrainingSetup]:
    """Start a task, and give the strategy's optimizer its head.

    :param fields: Those of the set-up that depend on the data.
    """
    if strategy.optimized_param_id is None:  # Avalanche notes the old head's group.
        strategy.make_optimizer(reset_optimizer_state=True)
    task = strategy.model.dispatcher.begin(label, classes)
    strategy.make_optimizer(reset_optimizer_state=True)
    names = {id(p): name for name, p in task.module.named_parameters()}
    groups = strategy.optimizer.param_groups
    return task, TrainingSetup(
        epochs=strategy.train_epochs,
        objective=strategy.model.objective,
        optimizer=strategy.optimizer,
        groups=[[names[id(p)] for p in g["params"] if id(p) in names] for g in groups],
        # A warm-up starts near 0, where a vote would learn nothing.
        rates=[max(g["lr"], g.get("initial_lr", 0)) for g in groups],
        stepping=trial_stepping(strategy),
        record=TaskRecord(task.index, task.label),
        **fields,
    )
