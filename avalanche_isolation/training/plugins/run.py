"""One experience, from its first step to its place in the bank."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from avalanche_isolation._errors import check_number, raise_any, refusal
from avalanche_isolation.allocation import AllocationPolicy
from avalanche_isolation.reuse import ReusePolicy
from avalanche_isolation.subnets.core import Core
from avalanche_isolation.subnets.layers import Step
from avalanche_isolation.subnets.modules import named_tensors
from avalanche_isolation.subnets.pruning import kept_counts
from avalanche_isolation.subnets.randomness import seeded
from avalanche_isolation.subnets.records import TaskRecord
from avalanche_isolation.subnets.stepping import Stepping
from avalanche_isolation.subnets.trial import Lesson, Trial, fit
from avalanche_isolation.training.plugins import neighbours
from avalanche_isolation.training.plugins.data import (
    Samples,
    Split,
    classes_of,
    labels_of,
)
from avalanche_isolation.training.plugins.routes import with_route
from avalanche_isolation.training.ranks import Ranks

_CALIBRATION_BATCHES = 16
_LOSS_CHECK_STEPS = 16  # Reading the loss makes a GPU wait.


class Run:
    """Takes a task through its phases: reuse, base, pruning, retraining, freezing.

    Among several ranks, each runs every trial in full and the first one's decisions
    hold, since a GPU need not round two runs alike.

    :param epochs_after: The epochs after pruning, or ``None`` for the policy's share.
    """

    def __init__(
        self,
        strategy: Any,
        policies: tuple[ReusePolicy, AllocationPolicy],
        split: Split,
        budget: float,
        epochs_after: int | None,
    ):
        self.strategy, self.split = strategy, split
        self.reuse, self.allocation = policies
        self.core: Core = strategy.model._core
        self.ranks = ranks_of(strategy)
        self.stepping = getattr(strategy, "_stepping", Stepping())
        experience, epochs = strategy.experience, strategy.train_epochs
        share = self.allocation.retraining
        self.retrains = share > 0 if epochs_after is None else epochs_after > 0
        if epochs_after is None:
            epochs_after = min(max(int(epochs * share + 1e-9), share > 0), epochs - 1)
        self.epochs_after, self.base_epochs = epochs_after, epochs - epochs_after
        self.pruned = False
        self.steps = 0

        label = labels_of(experience)[0]
        self.draft = self.core.begin(label, classes_of(experience))
        strategy.make_optimizer(reset_optimizer_state=True)  # It takes the new head.
        self.record = TaskRecord(self.draft.index, label)
        self.lesson = self._lesson(budget)
        self.peak_rates = list(self.lesson.rates)

    def _samples(self, dataset: Any, least: int = 1) -> Samples:
        size = max(self.strategy.train_mb_size, least)
        return Samples(dataset, size, self.strategy.device)

    def _lesson(self, budget: float) -> Lesson:
        strategy, split = self.strategy, self.split
        names = {id(p): name for name, p in self.core.module.named_parameters()}
        groups = strategy.optimizer.param_groups
        train = self._samples(split.own_rest)
        together = self.stepping.accumulate * self.ranks.count
        stepping = replace(self.stepping, accumulate=together)
        return Lesson(
            train=train,
            held_out=None
            if split.held_out is None
            else self._samples(split.held_out, 64),
            samples=len(split.own),
            steps=stepping.steps(train.steps),
            epochs=strategy.train_epochs,
            loss=strategy._criterion.on_task,
            optimizer=strategy.optimizer,
            groups=[
                [names[id(p)] for p in g["params"] if id(p) in names] for g in groups
            ],
            # A warm-up starts near 0, where a vote would learn nothing.
            rates=[max(g["lr"], g.get("initial_lr", 0)) for g in groups],
            stepping=stepping,
            budget=budget,
            record=self.record,
        )

    @contextmanager
    def _trial(self, *purpose: int | str) -> Iterator[Trial]:
        with seeded(self.draft.bank.seed, self.draft.index, *purpose):
            yield Trial(self.draft, self.lesson)

    def start(self) -> None:
        """Let the policies choose what to reuse and set up their gates."""
        layers = self.draft.layers
        if self.draft.room(self.lesson.budget) < len(layers):
            warnings.warn(
                f"No weights are left for subnetwork {self.draft.index}, so it learns "
                "by reuse alone. Forget a task or raise the budget to give it some.",
                stacklevel=2,
            )
        if self.draft.bank.ledger.owned:
            with self._trial("reuse") as trial:
                masks = self.ranks.agreed(self.reuse.select(trial))
            for name, mask in masks.items():
                if name not in layers or mask.dtype != torch.bool:
                    reason = f"its mask for {name!r} is not Boolean or names no layer"
                    remedy = "return Boolean tensors under names from trial.layers"
                    raise refusal(type(self.reuse).__name__, reason, remedy)
                layers[name].set_reuse(mask)
        for place, policy in enumerate((self.allocation, self.reuse)):
            with self._trial("gate", place) as trial:
                self.draft.add_gate(policy.gate(trial))
        self.ranks.align(self.draft.gates.parameters())
        neighbours.restart_early_stopping(self.strategy, self.draft.label)

    def penalties(self) -> list[Tensor]:
        """What the gates add to the loss."""
        terms = [gate.penalty() for gate in self.draft.active_gates]
        return [term for term in terms if term is not None]

    def step(self) -> None:
        """Follow one batch, whose gradients are ready."""
        strategy = self.strategy
        self.lesson.rates = [group["lr"] for group in strategy.optimizer.param_groups]
        self.peak_rates = list(map(max, self.peak_rates, self.lesson.rates))
        self._check_draft()
        if self.steps % _LOSS_CHECK_STEPS == 0:
            self.check_finite(self.ranks.mean(strategy.loss))
        self.steps += 1
        if self.draft.gates:
            total = self.base_epochs * self.stepping.steps(len(strategy.dataloader))
            step = Step(min(self.steps / total, 1), self.lesson.rates[0], self._error)
            with torch.no_grad():
                self.ranks.average_gradients(self.draft.gates)
                for gate in self.draft.active_gates:
                    gate.step(self.draft.layers, step)

    def _check_draft(self) -> None:
        if self.core.draft is not self.draft:
            reason = "it was converted or loaded while an experience was in training"
            remedy = "do that between calls of train, and train this experience again"
            raise refusal("model", reason, remedy)

    def _error(self) -> Tensor:
        y = self.strategy.mb_y
        y = y.argmax(1) if y.is_floating_point() else y
        return self.ranks.mean((self.strategy.mb_output.argmax(1) != y).float().mean())

    def check_finite(self, *tensors: Tensor) -> None:
        """Stop if training has diverged."""
        if not all(math.isfinite(tensor.detach().float().sum()) for tensor in tensors):
            rates = ", ".join(f"{float(rate):g}" for rate in self.peak_rates)
            alpha = " or alpha" if hasattr(self.allocation, "alpha") else ""
            raise refusal(
                f"subnetwork {self.draft.index}",
                "the loss became NaN or infinite; finished tasks are intact",
                f"lower the learning rate (lr={rates}){alpha}, check the inputs for "
                "NaN, and train this experience again",
            )

    def end_epoch(self) -> None:
        """Follow one epoch."""
        self.check_finite(self.ranks.mean(self.strategy.loss))
        self.ranks.align(self.draft.module.buffers())
        for place, gate in enumerate(self.draft.active_gates):
            with self._trial("epoch", place, self.steps) as trial:
                gate.end_epoch(self.draft.layers, trial)
        if self.ranks.count > 1 and self.draft.gates:
            for layer in self.draft.layers.values():
                layer.set_reuse(self.ranks.agreed(layer.reuse), layer.factors)
        self.record.keep_ratios.append(self.draft.keep_ratios())

    def prune(self) -> None:
        """End the base phase: settle the gates, choose a rate and prune."""
        draft, lesson = self.draft, self.lesson
        self.check_finite(*draft.module.parameters())
        draft.module.zero_grad()
        draft.settle()
        with self._trial("allocation") as trial:
            least, rate = (
                trial.min_rate,
                self.ranks.agreed(self.allocation.choose(trial)),
            )
        raise_any(
            check_number(f"{type(self.allocation).__name__}.choose", rate, "[0, 1]")
        )
        draft.prune(rate, lesson.budget)
        free = draft.bank.ledger.size - draft.bank.ledger.owned
        kept = sum(kept_counts(draft.layers).values())
        self.record.rate = max(rate, least) if rate else 1 - kept / max(free, 1)
        train = self._samples(self.split.own)
        lesson.train, lesson.held_out = train, None
        lesson.steps = lesson.stepping.steps(train.steps)
        self.pruned = True

    def retrain(self, arguments: dict[str, Any]) -> None:
        """Hand the remaining epochs all the data, and a fresh early stopping."""
        if self.split.rest is not self.split.whole:
            neighbours.train_on(self.strategy, self.split.whole, arguments)
        neighbours.restart_early_stopping(self.strategy, self.draft.label)

    def finish(self) -> None:
        """Freeze the task. Until the last line, the model does not change."""
        draft, experience = self.draft, self.strategy.experience
        self._check_draft()
        # No later step needs these three dense copies, and the peak is still to come.
        self.strategy.optimizer.state.clear()
        draft.module.zero_grad()
        if not self.pruned:  # Training stopped early, or has no epochs after pruning.
            self.prune()
            if self.retrains:
                with self._trial("retrain"):
                    epochs = self.epochs_after or self.lesson.epochs / 3
                    fit(draft, self.lesson, epochs, rates=self.peak_rates)
        self.check_finite(*draft.module.parameters())
        with self._trial("calibration") as trial:
            batches = (x for x, _ in trial.batches() if len(x) > 1)
            draft.calibrate(itertools.islice(batches, _CALIBRATION_BATCHES))
        for place, policy in enumerate((self.allocation, self.reuse)):
            with self._trial("finish", place) as trial:
                policy.finish(trial)
        if self.ranks.count > 1:
            self._agree()
        info = getattr(getattr(experience, "benchmark", None), "info", None)
        names = getattr(info, "class_names", None)
        bank = draft.finished(class_names=names and names[position(experience)])
        if names:
            bank = replace(bank, preprocessing=info.preprocessing)  # type: ignore[union-attr]
        if self.core.router and not bank.sharing.head:
            with self._trial("route"):
                plain = self._samples(experience.dataset.eval(), 64)
                bank = with_route(bank, draft.index, plain, self.ranks)
        self.core.bank = bank

    def _agree(self) -> None:
        """Take the first rank's norms, record and memory of the policies."""
        self.ranks.align(named_tensors(self.draft.module).values())
        vars(self.record).update(self.ranks.agreed(vars(self.record)))
        for policy in self.allocation, self.reuse:
            policy.load_state_dict(self.ranks.agreed(policy.state_dict()))


def ranks_of(strategy: Any) -> Ranks:
    """The processes that a strategy trains in."""
    return getattr(strategy, "_ranks", Ranks())


def position(experience: Any) -> int:
    """An experience's place in its stream."""
    return experience.logging().current_experience
