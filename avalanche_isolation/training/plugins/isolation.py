"""The one plugin behind every isolation method."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from avalanche.core import SupervisedPlugin
from torch import Tensor

from avalanche_isolation._errors import (
    Problem,
    check_count,
    check_number,
    raise_any,
    refusal,
)
from avalanche_isolation.allocation import AllocationPolicy
from avalanche_isolation.models import IsolatedModel
from avalanche_isolation.reuse import ReusePolicy
from avalanche_isolation.subnets import preflight
from avalanche_isolation.subnets.bank import Bank, Sharing
from avalanche_isolation.subnets.core import Core
from avalanche_isolation.subnets.layout import analyse
from avalanche_isolation.subnets.modules import named_tensors
from avalanche_isolation.subnets.randomness import (
    random_state,
    seeded,
    set_random_state,
)
from avalanche_isolation.subnets.records import TaskRecord
from avalanche_isolation.training.plugins import checks, neighbours
from avalanche_isolation.training.plugins.data import Samples, Split, classes_of
from avalanche_isolation.training.plugins.run import Run, position, ranks_of


def option_problems(budget: object, post_prune_epochs: object) -> list[Problem]:
    """Check the options that all train-prune-retrain methods have."""
    epochs = 0 if post_prune_epochs is None else post_prune_epochs
    return [
        *check_number("budget", budget, "(0, 1]"),
        *check_count("post_prune_epochs", epochs, 0),
    ]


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

    _sharing = Sharing()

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
        raise_any(wrong, option_problems(budget, post_prune_epochs))
        self.reuse, self.allocation = reuse, allocation
        self.budget, self.post_prune_epochs = budget, post_prune_epochs
        self.records: list[TaskRecord] = []
        self._split: Split | None = None
        self._run: Run | None = None
        self._undo: dict[str, Any] | None = None
        self._random: dict[str, Any] | None = None
        self._frozen_count = 0  # What the clock will say once it has been told.
        self._position: int | None = None
        self._groups: list[dict[str, Any]] = []  # As training last left them.
        self._vouched: list[tuple[Tensor, int]] = []

    def _core(self, strategy: Any) -> Core:
        if not isinstance(strategy.model, IsolatedModel):
            reason = f"{type(self).__name__} cannot isolate a plain network"
            raise refusal("model", reason, "give the strategy IsolatedModel(network)")
        if not isinstance(strategy._criterion, neighbours.TaskCriterion):
            strategy._criterion = neighbours.TaskCriterion(strategy)
        return strategy.model._core

    def _state(self, strategy: Any) -> dict[str, Any]:
        """What an experience changes outside the model."""
        return {
            "reuse": self.reuse.state_dict(),
            "allocation": self.allocation.state_dict(),
            "schedule": neighbours.schedule_state(strategy),
            "clock": dict(vars(strategy.clock)),
            "random": random_state(),
        }

    def _set_state(self, strategy: Any, state: dict[str, Any]) -> None:
        neighbours.set_schedule_state(strategy, state["schedule"])
        self.reuse.load_state_dict(state["reuse"])
        self.allocation.load_state_dict(state["allocation"])
        vars(strategy.clock).update(state["clock"])

    def _close(self, strategy: Any) -> None:
        """Leave the experience: keep it if it is in the bank, and else undo it."""
        core, run, undo = self._core(strategy), self._run, self._undo
        if run is not None and run.draft.index in core.bank.subnetworks:
            self.records = [
                *(r for r in self.records if r is not run.record),
                run.record,
            ]
            self._frozen_count = strategy.clock.train_exp_counter + 1
        elif undo is not None:
            self._set_state(strategy, undo)
        self._run = self._split = self._undo = None
        strategy.model._lacks_plugin = core.evaluating = False
        core.rest()

    def _recover(self, strategy: Any) -> None:
        """Clean up after a failure, which may have come after the task was frozen."""
        self._close(strategy)
        clock = strategy.clock
        clock.train_exp_counter = max(clock.train_exp_counter, self._frozen_count)
        self._frozen_count = 0

    def before_training(self, strategy: Any, **kwargs: Any) -> None:
        if self._undo is not None or self._frozen_count:
            with neighbours.keeping_edits(strategy, self._groups):
                self._recover(strategy)

    def _note_groups(self, strategy: Any, **kwargs: Any) -> None:
        self._groups = [dict(group) for group in strategy.optimizer.param_groups]

    after_training_iteration = _note_groups

    def after_training(self, strategy: Any, **kwargs: Any) -> None:
        self._frozen_count = 0

    def before_train_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        core, experience = self._core(strategy), strategy.experience
        needs_room = self.allocation.needs_free_weights and not core.untouched
        ranks = ranks_of(strategy)
        raise_any(
            ranks.problems(
                samples=len(experience.dataset),
                classes=classes_of(experience),
                subnetworks=strategy.model.subnetworks,
                train_mb_size=strategy.train_mb_size,
                train_epochs=strategy.train_epochs,
            ),
            checks.setup_problems(strategy, IsolationPlugin, self.post_prune_epochs),
            checks.optimizer_problems(core.module, strategy.optimizer),
            checks.experience_problems(experience, core, self._sharing),
            checks.budget_problems(core, self.budget) if needs_room else [],
        )
        if not core.bank.next_id:
            core.rest()  # A loaded model without tasks becomes an untouched one.
            ranks.align(named_tensors(core.module).values())
            core.bank = replace(core.bank, seed=ranks.agreed(core.bank.seed))
        with seeded("preflight"):
            samples = Samples(experience.dataset.eval(), 4, strategy.device)
            self._preflight(core, next(samples())[0], classes_of(experience))
        self._undo = self._state(strategy)
        self._note_groups(strategy)

    def _preflight(self, core: Core, x: Tensor, classes: list[int]) -> None:
        bank = core.bank
        if not bank.next_id:
            # The user may have loaded or frozen weights since wrapping.
            arguments = bank.layout.arguments
            head = core.head or preflight.last_layer(core.module, x, arguments)
            layout = analyse(
                core.module, head, shared_head=self._sharing.head, arguments=arguments
            )
            bank = Bank.open(core.module, layout, self._sharing, bank.seed)
        raise_any(
            preflight.batch_problems(core.module, bank, x, classes),
            checks.routing_problems(core, x),
        )
        core.bank = bank

    def after_train_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        bank = self._core(strategy).bank
        holds_out = self.reuse.holds_out or self.allocation.holds_out
        with seeded(bank.seed, bank.next_id, "held out"):
            self._split = Split(
                strategy.adapted_dataset, strategy.experience, holds_out
            )
        strategy.adapted_dataset = self._split.rest

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        assert self._split is not None
        strategy.model._lacks_plugin = False
        strategy._stop_training = False  # A stop in the last epoch leaves it set.
        policies = self.reuse, self.allocation
        self._run = Run(
            strategy, policies, self._split, self.budget, self.post_prune_epochs
        )
        self._run.start()

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        run = self._run
        due = run is not None and strategy.clock.train_exp_epochs == run.base_epochs
        if run is not None and due and not strategy._stop_training:
            run.prune()
            run.retrain(kwargs)

    def _vouch_for(self, batch: Any, dataset: Any) -> None:
        """Note a batch of the task's rows: reading its labels would make a GPU wait."""
        split = self._split
        if split and split.plain and (dataset is split.rest or dataset is split.whole):
            self._vouched = [(labels, labels._version) for labels in batch[1:]]

    def _is_own(self, strategy: Any) -> bool:
        """Whether the batch was vouched for, and no plugin has changed its labels."""
        labels = strategy.mbatch[1:]
        return (
            self._run is not None
            and len(labels) == len(self._vouched)
            and all(
                now is then and then._version == age
                for now, (then, age) in zip(labels, self._vouched, strict=True)
            )
        )

    def before_forward(self, strategy: Any, **kwargs: Any) -> None:
        batch, core = strategy.mbatch, strategy.model._core
        core.batch = (batch[0], batch[-1]) if len(batch) > 2 else None
        if self._is_own(strategy):
            core.batch = batch[0], core.draft.label

    def before_backward(self, strategy: Any, **kwargs: Any) -> None:
        for penalty in self._run.penalties() if self._run else ():
            strategy.loss = strategy.loss + penalty

    def before_update(self, strategy: Any, **kwargs: Any) -> None:
        self._note_groups(strategy)
        if self._run is not None:
            self._run.step()

    def after_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self._note_groups(strategy)
        if self._run is not None:
            self._run.end_epoch()

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        if self._run is not None:
            self._run.finish()
        self._close(strategy)

    def before_eval(self, strategy: Any, **kwargs: Any) -> None:
        self._core(strategy).evaluating = True
        self._random = random_state()
        trained = strategy.experience if self._run is not None else None
        self._position = None if trained is None else position(trained)

    def before_eval_exp(self, strategy: Any, **kwargs: Any) -> None:
        # The task in training has no route yet, so it takes its own experience.
        here = self._position
        pinned = here is not None and here == position(strategy.experience)
        strategy.model._core.pinned = pinned

    before_eval_forward = before_forward

    def after_eval(self, strategy: Any, **kwargs: Any) -> None:
        core = strategy.model._core
        core.evaluating, core.pinned, core.batch = False, False, None
        if self._random is not None:
            set_random_state(self._random)
        self._random = None
