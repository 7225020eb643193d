"""Starting the engine's tasks with a strategy's optimizer, criterion and options."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from avalanche.training.templates import SupervisedTemplate

from avalanche_isolation._errors import raise_any
from avalanche_isolation.engine import checks, rehearsal
from avalanche_isolation.engine.fitting import TaskFitter
from avalanche_isolation.engine.model import Engine
from avalanche_isolation.engine.ranks import Ranks
from avalanche_isolation.engine.trainer import Method, TaskTrainer
from avalanche_isolation.subnets.active.setup import Batch, TrainingSetup
from avalanche_isolation.subnets.modules import named_tensors
from avalanche_isolation.subnets.randomness import seeded
from avalanche_isolation.subnets.records import TaskRecord
from avalanche_isolation.training.loop import step_options


class StrategyLoop:
    """A strategy, as the engine's tasks need it.

    :ivar ranks: The processes that train with it.
    :ivar options: How one rank computes by itself a step that all ranks would share.
    :ivar retrains: Whether a task trains again after it is pruned.
    :ivar default_criterion: Trials use the objective's loss, because the user's needs
        targets from a plugin.
    """

    def __init__(self, strategy: SupervisedTemplate, engine: Engine, method: Method):
        self.strategy, self.engine, self.method = strategy, engine, method
        self.ranks: Ranks = getattr(strategy, "_ranks", Ranks())
        options = step_options(strategy)
        self.options = replace(
            options, accumulate=options.accumulate * self.ranks.count
        )
        self.device, self.batch_size = strategy.device, strategy.train_mb_size
        self.retrains = method.allocation.retraining > 0
        self.default_criterion = False

    def rehearse(self, batch: Batch, classes: list[int] | None) -> list[int]:
        """Try a batch, and return the head's outputs that its task needs."""
        engine, criterion = self.engine, self.strategy._criterion.criterion
        raise_any(checks.optimizer_problems(engine.module, self.strategy.optimizer))
        store = engine.store
        if not store.next_id:
            engine.roll_back()  # A loaded model without tasks becomes an untouched one.
            self.ranks.align(named_tensors(engine.module).values())
            store = replace(store, seed=self.ranks.agreed(store.seed))
        engine.commit(store)  # This also frees the cached copies of finished tasks.
        with seeded("preflight"):
            classes, usable = rehearsal.rehearse(
                engine, self.method.allocation.sharing, batch, classes, criterion
            )
        self.default_criterion = usable is not criterion
        return classes

    def begin(self, label: int, classes: list[int], **data: Any) -> TaskTrainer:
        """Start a task, and give the strategy's optimizer its head.

        :param data: The fields of the set-up that depend on the data.
        """
        strategy, objective = self.strategy, self.engine.finished.objective
        if strategy.optimized_param_id is None:  # Avalanche notes the old head's group.
            strategy.make_optimizer(reset_optimizer_state=True)
        task = self.engine.begin(label, classes)
        strategy.make_optimizer(reset_optimizer_state=True)
        names = {id(p): name for name, p in task.module.named_parameters()}
        groups, fitter = strategy.optimizer.param_groups, TaskFitter(self.options)
        criterion = strategy._criterion.criterion
        setup = TrainingSetup(
            epochs=strategy.train_epochs,
            objective=objective,
            criterion=objective.criterion() if self.default_criterion else criterion,
            optimizer=strategy.optimizer,
            groups=[
                [names[id(p)] for p in g["params"] if id(p) in names] for g in groups
            ],
            # A warm-up starts near 0, where a vote would learn nothing.
            learning_rates=[max(g["lr"], g.get("initial_lr", 0)) for g in groups],
            fitter=fitter,
            budget=self.method.budget,
            divide=self.method.allocation.divide,
            record=TaskRecord(task.index, task.label),
            **data,
        )
        trainer = TaskTrainer(
            self.engine, task, self.method, setup, fitter, self.ranks, self.retrains
        )
        trainer.start()
        return trainer

    def note_parameters(self) -> None:
        """Tell Avalanche that the optimizer holds the resized head already."""
        self.strategy.optimized_param_id = dict(self.strategy.model.named_parameters())
