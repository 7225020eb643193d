"""Driving a task's trainer by the epochs of one Avalanche experience."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from avalanche_isolation._errors import raise_any
from avalanche_isolation.allocation import AllocationPolicy
from avalanche_isolation.engine import rehearsal
from avalanche_isolation.engine.checks import budget_problems, optimizer_problems
from avalanche_isolation.engine.trainer import TaskTrainer
from avalanche_isolation.subnets.randomness import seeded
from avalanche_isolation.training import loaders
from avalanche_isolation.training.isolation import checks
from avalanche_isolation.training.isolation.starting import StrategyLoop
from avalanche_isolation.training.loop import step_options
from avalanche_isolation.training.stock import plugins
from avalanche_isolation.training.stock.experiences import (
    Samples,
    Split,
    collating,
    described,
    labels_of,
    outputs_of,
)


class EpochDriver:
    """Turns a strategy's data, epochs and steps into the calls of a ``TaskTrainer``.

    Building one checks the experience, and rehearses it on a few samples.

    :param epochs_after: The epochs after pruning, or ``None`` for the policy's share.
    :param arguments: The keywords that ``train`` was given.
    :raises IsolationError: If the experience cannot be learned. No task has changed.
    """

    grows = False  # Whether a label's later experiences join its subnetwork.

    def __init__(
        self, loop: StrategyLoop, epochs_after: int | None, arguments: dict[str, Any]
    ):
        self.loop, self.strategy, self.arguments = loop, loop.strategy, arguments
        self.objective, method = loop.engine.finished.objective, loop.method
        self.holds_out = method.reuse.holds_out or method.allocation.holds_out
        self.trainer: TaskTrainer | None = None
        epochs, size = self.strategy.train_epochs, self.strategy.train_mb_size
        steps = loop.options.steps(-(-len(self.strategy.experience.dataset) // size))
        share = method.allocation.retraining_for(epochs * steps)
        loop.retrains = share > 0 if epochs_after is None else epochs_after > 0
        if epochs_after is None:
            epochs_after = min(max(int(epochs * share + 1e-9), share > 0), epochs - 1)
        self.epochs_after, self.epochs_before = epochs_after, epochs - epochs_after
        with seeded("preflight"):
            self._check()

    def _check(self) -> None:
        strategy, loop, engine = self.strategy, self.loop, self.loop.engine
        experience, data = strategy.experience, strategy.experience.dataset
        raise_any(
            loop.ranks.problems(
                samples=len(data),
                subnetworks=strategy.model.subnetworks,
                train_mb_size=strategy.train_mb_size,
                train_epochs=strategy.train_epochs,
            ),
            optimizer_problems(engine.module, strategy.optimizer),
            checks.experience_problems(experience, loop, self.grows),
            budget_problems(engine, loop.method.budget, loop.method.allocation),
            rehearsal.copying_problems(strategy.optimizer) if self.holds_out else [],
        )
        batch = next(self._samples(data.eval(), rehearsal.SAMPLES)())
        next(self._samples(data.train(), rehearsal.SAMPLES)())
        classes = outputs_of(
            experience, self.objective, batch[1], collating(self.arguments)
        )
        raise_any(loop.ranks.problems(classes=classes))
        self.class_names, self.preprocessing = described(experience)
        self.classes = loop.rehearse(batch, classes)

    def _samples(self, dataset: Any, size: int, **options: Any) -> Samples:
        options = collating(self.arguments) | options
        return Samples(dataset, size, self.objective, self.strategy.device, options)

    def _training_samples(self, rows: list[int]) -> tuple[Samples, int]:
        """The batches of a trial on ``rows``, and their number of steps."""
        given = loaders.loader_options(self.arguments)
        sampling = {name: given[name] for name in given.keys() & loaders.SAMPLING}
        sampling = loaders.within(sampling, rows, len(self.split.whole))
        size = self.strategy.train_mb_size
        samples = self._samples(self.split.subset(rows), size, **sampling)
        return samples, self.loop.options.steps(len(samples))

    def _plain_samples(self, dataset: Any) -> Samples:
        size = max(self.strategy.train_mb_size, self.objective.reading_batch)
        return self._samples(dataset.eval(), size)

    def hold_out(self) -> None:
        """Take a tenth of the strategy's data away, if a policy asks for that."""
        strategy, store = self.strategy, self.loop.engine.store
        classes = self.classes if self.objective.has_classes else None
        with seeded(*store.next_seed, "held out"):
            self.split = Split(
                strategy.adapted_dataset, strategy.experience, classes, self.holds_out
            )
        strategy.adapted_dataset = self.split.subset(self.split.rest)

    def start(self) -> None:
        """Begin the task."""
        strategy, split = self.strategy, self.split
        train, steps = self._training_samples(split.own_rest)
        held_out = split.held_out and self._plain_samples(split.subset(split.held_out))
        self.trainer = self.loop.begin(
            labels_of(strategy.experience)[0],
            self.classes,
            train=train,
            plain=self._plain_samples(split.subset(split.own_rest)),
            held_out=held_out if split.held_out else None,
            samples=len(split.own),
            steps=steps,
        )
        plugins.restart_early_stopping(strategy, self.trainer.task.label)

    def _prune(self, trainer: TaskTrainer) -> None:
        plain = self._plain_samples(self.strategy.experience.dataset)
        trainer.prune(*self._training_samples(self.split.own), plain)

    def start_epoch(self) -> None:
        """Prune when that is due, and give the remaining epochs all the data."""
        strategy, split, trainer = self.strategy, self.split, self.trainer
        due = strategy.clock.train_exp_epochs == self.epochs_before
        if trainer is not None and trainer.done:
            strategy.stop_training()
        if trainer is not None and due and not strategy._stop_training:
            self._prune(trainer)
            if len(split.rest) < len(split.whole):
                split.training = list(range(len(split.whole)))
                plugins.train_on(strategy, split.whole, self.arguments)
            plugins.restart_early_stopping(strategy, trainer.task.label)

    def step(self) -> None:
        """Called before each step of the strategy's optimizer."""
        strategy, trainer = self.strategy, self.trainer
        assert trainer is not None
        steps = self.epochs_before * step_options(strategy).steps(
            len(strategy.dataloader)
        )
        rates = [group["lr"] for group in strategy.optimizer.param_groups]
        progress = min((trainer.steps + 1) / steps, 1)
        fullness = min(len(strategy.mb_y) / strategy.train_mb_size, 1)
        trainer.step(progress, rates, strategy.loss, self._score, fullness)

    def _score(self) -> Tensor:
        return self.objective.score(self.strategy.mb_output, self.strategy.mb_y)

    def end_epoch(self) -> None:
        """Called after each epoch."""
        assert self.trainer is not None
        self.trainer.end_epoch(self.strategy.loss)

    def end_experience(self) -> None:
        """Freeze the task."""
        strategy, trainer = self.strategy, self.trainer
        assert trainer is not None
        # No later step needs these three dense copies, and the peak is still to come.
        strategy.optimizer.state.clear()
        trainer.task.module.zero_grad()
        if not trainer.pruned:  # It stopped early, or has no epochs after pruning.
            self._prune(trainer)
            if trainer.retrains:
                usual = strategy.train_epochs * AllocationPolicy.retraining
                trainer.retrain(self.epochs_after or usual)
        trainer.finish(self.class_names, self.preprocessing)
