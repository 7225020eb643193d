"""The one plugin behind every isolation method: Avalanche's epochs drive a trainer."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from avalanche.benchmarks.scenarios.online import OnlineCLExperience
from avalanche.core import SupervisedPlugin
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor

from avalanche_isolation._errors import Problem, raise_any, refusal
from avalanche_isolation.allocation import AllocationPolicy
from avalanche_isolation.engine.model import Context, Dispatcher
from avalanche_isolation.models import IsolatedModel
from avalanche_isolation.reuse import ReusePolicy
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.randomness import (
    random_state,
    reseed,
    set_random_state,
)
from avalanche_isolation.subnets.records import TaskRecord
from avalanche_isolation.training.isolation import checks, other_plugins, stock_metrics
from avalanche_isolation.training.isolation.criterion import TaskCriterion
from avalanche_isolation.training.isolation.data import position, prepared_targets
from avalanche_isolation.training.isolation.epochs import EpochDriver
from avalanche_isolation.training.isolation.online import OnlineDriver


class IsolationPlugin(SupervisedPlugin):
    """Trains, prunes, retrains and freezes a subnetwork for each experience.

    The strategy's model must be an :class:`~avalanche_isolation.IsolatedModel`. Put
    this plugin after your own.

    :param reuse: Decides which frozen weights a task sees.
    :param allocation: Decides how many free weights it keeps.
    :param budget: The share of the shared weights that all tasks together may own.
    :param post_prune_epochs: How many of ``train_epochs`` follow pruning. The default
        is the allocation policy's share, usually a third.
    :ivar records: What was decided for each finished experience.
    """

    def __init__(
        self,
        *,
        reuse: ReusePolicy,
        allocation: AllocationPolicy,
        budget: float = 1.0,
        post_prune_epochs: int | None = None,
    ):
        super().__init__()
        wrong = [
            Problem(name, f"{given!r} is no policy", f"give a {kind.__name__} object")
            for name, given, kind in (
                ("reuse", reuse, ReusePolicy),
                ("allocation", allocation, AllocationPolicy),
            )
            if not isinstance(given, kind)
        ]
        raise_any(wrong, checks.option_problems(budget, post_prune_epochs))
        self.reuse, self.allocation = reuse, allocation
        self.budget, self.post_prune_epochs = budget, post_prune_epochs
        self.records: list[TaskRecord] = []
        self._driver: EpochDriver | OnlineDriver | None = None
        self._online: OnlineDriver | None = None  # It outlives its experiences.
        self._undo: dict[str, Any] | None = None
        self._random: dict[str, Any] | None = None
        self._frozen_count = 0  # What the clock will say once it has been told.
        self._position: int | None = None
        self._groups: list[dict[str, Any]] = []  # As training last left them.
        self._own: list[tuple[Tensor, int]] = []

    def _attach(self, strategy: SupervisedTemplate) -> Dispatcher:
        """Take over the strategy's criterion, and Avalanche's unpacking of batches."""
        if not isinstance(strategy.model, IsolatedModel):
            reason = f"{type(self).__name__} cannot isolate a plain network"
            raise refusal("model", reason, "give the strategy IsolatedModel(network)")
        if not isinstance(strategy._criterion, TaskCriterion):
            strategy._criterion = TaskCriterion(strategy)
        if type(strategy)._unpack_minibatch is SupervisedTemplate._unpack_minibatch:
            strategy._unpack_minibatch = partial(self._to_device, strategy)
        return strategy.model.dispatcher

    def _state(self, strategy: SupervisedTemplate) -> dict[str, Any]:
        """What an experience changes outside the model."""
        return {
            "reuse": self.reuse.state_dict(),
            "allocation": self.allocation.state_dict(),
            "schedule": other_plugins.schedule_state(strategy),
            "clock": dict(vars(strategy.clock)),
            "random": random_state(),
        }

    def _set_state(self, strategy: SupervisedTemplate, state: dict[str, Any]) -> None:
        other_plugins.set_schedule_state(strategy, state["schedule"])
        self.reuse.load_state_dict(state["reuse"])
        self.allocation.load_state_dict(state["allocation"])
        vars(strategy.clock).update(state["clock"])

    def _close(self, strategy: SupervisedTemplate) -> None:
        """Leave the experience: keep it if it is in the store, and else undo it."""
        if self._online is not None and self._driver is self._online:
            self._driver = None
            strategy.model.started()
            strategy.model.dispatcher.pause()
        if self._online is not None and self._online.open is not None:
            return
        dispatcher, trainer = (
            self._attach(strategy),
            self._driver and self._driver.trainer,
        )
        if trainer and trainer.task.index in dispatcher.store.subnetworks:
            earlier = [r for r in self.records if r is not trainer.record]
            self.records[:] = [*earlier, trainer.record]
            self._frozen_count = strategy.clock.train_exp_counter + 1
        elif self._undo is not None:
            self._set_state(strategy, self._undo)
        if self._undo is not None and self.allocation.sharing.base:
            set_random_state(self._undo["random"])
        self._driver = self._undo = None
        strategy.model.started()
        dispatcher.rest()

    def _online_driver(self, strategy: SupervisedTemplate) -> OnlineDriver:
        if self._online is None:
            self._attach(strategy)
            policies = self.reuse, self.allocation
            self._online = OnlineDriver(strategy, policies, self.budget, self.records)
        return self._online

    @property
    def boundaries(self) -> list[int]:
        """How many samples of an online stream were seen when each change was found."""
        return [] if self._online is None else list(self._online.boundaries)

    @property
    def online_samples(self) -> int:
        """How many samples of online streams have been seen."""
        return 0 if self._online is None else self._online.seen

    def finish(self) -> None:
        """Freeze the task that an online stream has left open, if there is one."""
        if (online := self._online) is not None:
            try:
                online.finish()
            except BaseException:
                online.recover()
                raise

    def _recover(self, strategy: SupervisedTemplate) -> None:
        """Clean up after a failure, which may have come after the task was frozen."""
        if self._online is not None:
            self._online.recover()
        self._close(strategy)
        clock = strategy.clock
        clock.train_exp_counter = max(clock.train_exp_counter, self._frozen_count)
        self._frozen_count = 0

    def before_training(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if self._undo is not None or self._frozen_count:
            with other_plugins.keeping_edits(strategy, self._groups):
                self._recover(strategy)
        self._attach(strategy)
        stock_metrics.prepare(strategy)

    def _note_groups(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._groups = [dict(group) for group in strategy.optimizer.param_groups]

    after_training_iteration = _note_groups

    def after_training(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._frozen_count = 0

    def before_train_dataset_adaptation(
        self, strategy: SupervisedTemplate, **kwargs: Any
    ) -> None:
        self._attach(strategy)
        raise_any(
            checks.setup_problems(strategy, IsolationPlugin, self.post_prune_epochs),
            checks.argument_problems(strategy, kwargs),
        )
        stock_metrics.before_experience(strategy)
        if isinstance(strategy.experience, OnlineCLExperience):
            self._driver = self._online_driver(strategy)
            self._driver.take(kwargs)
            return
        self.finish()
        policies = self.reuse, self.allocation
        self._driver = EpochDriver(
            strategy, policies, self.budget, self.post_prune_epochs, kwargs
        )
        self._undo = self._state(strategy)
        if self.allocation.sharing.base:  # Shuffling must not depend on earlier tasks.
            reseed(*self._driver.dispatcher.store.next_seed, "training")
        self._note_groups(strategy)

    def after_train_dataset_adaptation(
        self, strategy: SupervisedTemplate, **kwargs: Any
    ) -> None:
        assert self._driver is not None
        self._driver.hold_out()

    def before_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        assert self._driver is not None
        strategy.model.started()
        strategy._stop_training = False  # A stop in the last epoch leaves it set.
        self._driver.start()

    def before_training_epoch(
        self, strategy: SupervisedTemplate, **kwargs: Any
    ) -> None:
        if self._driver is not None:
            self._driver.start_epoch()

    def _to_device(self, strategy: SupervisedTemplate) -> None:
        """Move a batch. Its labels are read first, since that makes no GPU wait yet."""
        (x, y, *labels), task = strategy.mbatch, strategy.model.dispatcher.active
        objective = strategy.model.objective
        y = prepared_targets(y, objective)
        strategy.mbatch = [
            batches.move(part, strategy.device) for part in (x, y, *labels)
        ]
        self._own = []
        if strategy.is_training and task is not None:
            classes = objective.classes(y)
            given = set(
                torch.as_tensor(labels[-1]).tolist() if labels else [task.label]
            )
            own = classes is None or set(classes.tolist()) <= set(task.classes)
            if own and given == {task.label}:
                tensors = [t for t in strategy.mbatch[1:] if isinstance(t, Tensor)]
                self._own = [(tensor, tensor._version) for tensor in tensors]

    def _is_own(self, tensor: Tensor | None) -> bool:
        """Whether these are the task's own targets or labels, unchanged by plugins."""
        return any(tensor is old and old._version == age for old, age in self._own)

    def before_forward(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        batch, dispatcher = strategy.mbatch, strategy.model.dispatcher
        labels = strategy.mb_task_id if len(batch) > 2 else None
        if dispatcher.active is not None and self._is_own(labels):
            labels = dispatcher.active.label
        own = self._is_own(strategy.mb_y)
        strategy._criterion.own_targets = strategy.mb_y if own else None
        dispatcher.context = replace(
            dispatcher.context, x=strategy.mb_x, labels=labels, answers=[]
        )

    before_eval_forward = before_forward

    def before_backward(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if self._driver is not None and self._driver.trainer is not None:
            strategy.loss = self._driver.trainer.with_penalties(strategy.loss)

    def before_update(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._note_groups(strategy)
        if self._driver is not None:
            self._driver.step()

    def after_training_epoch(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._note_groups(strategy)
        if self._driver is not None:
            self._driver.end_epoch()

    def after_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if self._driver is not None:
            self._driver.end_experience()
        self._close(strategy)

    def before_eval(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        dispatcher = self._attach(strategy)
        stock_metrics.before_eval(strategy)
        dispatcher.context = Context(evaluating=True)
        self._random = random_state()
        trained = strategy.experience if isinstance(self._driver, EpochDriver) else None
        self._position = None if trained is None else position(trained)

    def before_eval_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        # The task in training has no route yet, so it takes its own experience.
        here = self._position
        pinned = here is not None and here == position(strategy.experience)
        strategy.model.dispatcher.context = Context(evaluating=True, pinned=pinned)

    def after_eval(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        strategy.model.dispatcher.context = Context()
        if self._random is not None:
            set_random_state(self._random)
        self._random = None
