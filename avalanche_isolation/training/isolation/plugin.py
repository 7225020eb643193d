"""The one plugin behind every isolation method: Avalanche's epochs drive a trainer."""

from __future__ import annotations

from typing import Any

from avalanche.benchmarks.scenarios.online import OnlineCLExperience
from avalanche.core import SupervisedPlugin
from avalanche.training.templates import SupervisedTemplate

from avalanche_isolation._errors import Problem, raise_any, refusal
from avalanche_isolation.allocation import AllocationPolicy
from avalanche_isolation.engine.model import Engine
from avalanche_isolation.engine.trainer import Method
from avalanche_isolation.models import IsolatedModel
from avalanche_isolation.reuse import ReusePolicy
from avalanche_isolation.subnets.randomness import (
    random_state,
    reseed,
    set_random_state,
)
from avalanche_isolation.subnets.records import TaskRecord
from avalanche_isolation.training.isolation import checks, stock_metrics
from avalanche_isolation.training.isolation.epochs import EpochDriver
from avalanche_isolation.training.isolation.forward import TaskCriterion, TaskForward
from avalanche_isolation.training.isolation.online import OnlineDriver
from avalanche_isolation.training.isolation.starting import StrategyLoop
from avalanche_isolation.training.stock import plugins
from avalanche_isolation.training.stock.experiences import position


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

    _epoch_driver = EpochDriver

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

    def _attach(self, strategy: SupervisedTemplate) -> Engine:
        """Take over the strategy's criterion, forward pass and unpacking of batches."""
        if not isinstance(strategy.model, IsolatedModel):
            reason = f"{type(self).__name__} cannot isolate a plain network"
            raise refusal("model", reason, "give the strategy IsolatedModel(network)")
        if not isinstance(strategy._criterion, TaskCriterion):
            strategy._criterion = TaskCriterion(TaskForward(strategy))
        forward, kind = strategy._criterion.task_forward, type(strategy)
        if kind._unpack_minibatch is SupervisedTemplate._unpack_minibatch:
            strategy._unpack_minibatch = forward.to_device
        if kind.forward is SupervisedTemplate.forward:
            strategy.forward = forward
        return strategy.model.engine

    def _loop(self, strategy: SupervisedTemplate) -> StrategyLoop:
        method = Method(self.reuse, self.allocation, self.budget)
        return StrategyLoop(strategy, self._attach(strategy), method)

    def _state(self, strategy: SupervisedTemplate) -> dict[str, Any]:
        """What an experience changes outside the model."""
        return {
            "reuse": self.reuse.state_dict(),
            "allocation": self.allocation.state_dict(),
            "schedule": plugins.schedule_state(strategy),
            "clock": dict(vars(strategy.clock)),
            "random": random_state(),
        }

    def _set_state(self, strategy: SupervisedTemplate, state: dict[str, Any]) -> None:
        plugins.set_schedule_state(strategy, state["schedule"])
        self.reuse.load_state_dict(state["reuse"])
        self.allocation.load_state_dict(state["allocation"])
        vars(strategy.clock).update(state["clock"])

    def _close(self, strategy: SupervisedTemplate) -> None:
        """Leave the experience: keep it if it is in the store, and else undo it."""
        engine = self._attach(strategy)
        strategy._criterion.task_forward.clear()
        strategy.model.started()
        if self._online is not None and self._driver is self._online:
            self._driver = None
            engine.pause()
        if self._online is not None and self._online.tasks.open is not None:
            return
        trainer = self._driver and self._driver.trainer
        if trainer and trainer.task.index in engine.store.subnetworks:
            earlier = [r for r in self.records if r is not trainer.record]
            self.records[:] = [*earlier, trainer.record]
            self._frozen_count = strategy.clock.train_exp_counter + 1
        elif self._undo is not None:
            self._set_state(strategy, self._undo)
        if self._undo is not None and self.allocation.sharing.independent:
            set_random_state(self._undo["random"])
        self._driver = self._undo = None
        engine.roll_back()

    def _online_driver(self, strategy: SupervisedTemplate) -> OnlineDriver:
        if self._epoch_driver is not EpochDriver:
            remedy = "leave it out, or give the samples as ordinary experiences"
            raise refusal("grow", "it does not go with an online stream", remedy)
        if self._online is None:
            self._online = OnlineDriver(self._loop(strategy), self.records)
        return self._online

    @property
    def boundaries(self) -> list[int]:
        """How many samples of an online stream were seen when each change was found."""
        return [] if self._online is None else list(self._online.tasks.boundaries)

    @property
    def online_samples(self) -> int:
        """How many samples of online streams have been seen."""
        return 0 if self._online is None else self._online.tasks.seen

    def finish(self) -> None:
        """Freeze the task that an online stream has left open, if there is one."""
        if (online := self._online) is not None:
            try:
                online.tasks.finish()
            except BaseException:
                online.tasks.recover()
                raise

    def _recover(self, strategy: SupervisedTemplate) -> None:
        """Clean up after a failure, which may have come after the task was frozen."""
        if self._online is not None:
            self._online.tasks.recover()
        self._close(strategy)
        clock = strategy.clock
        clock.train_exp_counter = max(clock.train_exp_counter, self._frozen_count)
        self._frozen_count = 0

    def before_training(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if self._undo is not None or self._frozen_count:
            with plugins.keeping_edits(strategy, self._groups):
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
        loop = self._loop(strategy)
        self._driver = self._epoch_driver(loop, self.post_prune_epochs, kwargs)
        self._undo = self._state(strategy)
        if self.allocation.sharing.independent:  # Shuffling too.
            reseed(*self._driver.loop.engine.store.next_seed, "training")
        self._note_groups(strategy)

    def after_train_dataset_adaptation(
        self, strategy: SupervisedTemplate, **kwargs: Any
    ) -> None:
        if isinstance(self._driver, EpochDriver):
            self._driver.hold_out()

    def before_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        assert self._driver is not None
        strategy.model.started()
        strategy._stop_training = False  # A stop in the last epoch leaves it set.
        self._driver.start()

    def before_training_epoch(
        self, strategy: SupervisedTemplate, **kwargs: Any
    ) -> None:
        if isinstance(self._driver, EpochDriver):
            self._driver.start_epoch()

    def before_backward(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if self._driver is not None and self._driver.trainer is not None:
            strategy.loss = self._driver.trainer.with_penalties(strategy.loss)

    def before_update(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._note_groups(strategy)
        if self._driver is not None:
            self._driver.step()

    def after_training_epoch(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._note_groups(strategy)
        if isinstance(self._driver, EpochDriver):
            self._driver.end_epoch()

    def after_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if self._driver is not None:
            self._driver.end_experience()
        self._close(strategy)

    def before_eval(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._attach(strategy)
        stock_metrics.prepare(strategy, evaluating=True)
        self._random = random_state()
        trained = strategy.experience if isinstance(self._driver, EpochDriver) else None
        self._position = None if trained is None else position(trained)

    def before_eval_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        # The task in training has no route yet, so it takes its own experience.
        here = self._position
        same = here is not None and here == position(strategy.experience)
        strategy._criterion.task_forward.prefer_active = same

    def after_eval(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        strategy._criterion.task_forward.prefer_active = False
        strategy._criterion.task_forward.clear()
        if self._random is not None:
            set_random_state(self._random)
        self._random = None
