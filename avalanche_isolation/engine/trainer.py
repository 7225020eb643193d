"""One task, from its first step to its place in the store."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from avalanche_isolation._errors import check_number, raise_any, refusal
from avalanche_isolation.allocation import AllocationPolicy
from avalanche_isolation.engine import routes
from avalanche_isolation.engine.fitting import TaskFitter
from avalanche_isolation.engine.memory import release_freed_memory
from avalanche_isolation.engine.model import Engine
from avalanche_isolation.engine.ranks import Ranks
from avalanche_isolation.engine.scaling import LossScale
from avalanche_isolation.reuse import ReusePolicy
from avalanche_isolation.routing.base import Route
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.active import freezing
from avalanche_isolation.subnets.active.gates import Step
from avalanche_isolation.subnets.active.pruning import kept_counts
from avalanche_isolation.subnets.active.setup import Batches, TrainingSetup
from avalanche_isolation.subnets.active.task import ActiveTask
from avalanche_isolation.subnets.active.trial import Trial
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.modules import named_tensors
from avalanche_isolation.subnets.precision import all_finite
from avalanche_isolation.subnets.randomness import seeded
from avalanche_isolation.subnets.store.cache import ModuleCache
from avalanche_isolation.subnets.store.sharing import SharedBase
from avalanche_isolation.subnets.store.tasks import TaskStore

CALIBRATION_BATCHES = 16  # The norms' final statistics are a mean over so many.
_LOSS_CHECK_STEPS = 16  # Reading the loss makes a GPU wait.


class Method(NamedTuple):
    """An isolation method: its two policies, and the share that all tasks may own."""

    reuse: ReusePolicy
    allocation: AllocationPolicy
    budget: float


class TaskTrainer:
    """Takes a task through its phases: reuse, training, pruning, retraining, freezing.

    Its driver calls :meth:`start`; :meth:`with_penalties` and :meth:`step` for each
    batch; :meth:`prune` once the progress is 1; and :meth:`finish`. Until the last line
    of that the model does not change, so ``engine.roll_back()`` undoes it all.

    Among several ranks, each runs every trial in full and the first one's decisions
    hold, since a GPU need not round two runs alike.

    :param retrains: Whether the task trains again after it is pruned.
    """

    def __init__(
        self,
        engine: Engine,
        task: ActiveTask,
        method: Method,
        setup: TrainingSetup,
        fitter: TaskFitter,
        ranks: Ranks,
        retrains: bool,
    ):
        self.engine, self.task, self.setup, self.fitter = engine, task, setup, fitter
        self.reuse, self.allocation = method.reuse, method.allocation
        self.ranks, self.record = ranks, setup.record
        # A network that is frozen but for its head has nothing to share out, but
        # a method that trains only heads still has work to do.
        acts = task.layers or task.store.sharing == SharedBase(norms=True)
        self._policies = (self.allocation, self.reuse) if acts else ()
        self.retrains = retrains and bool(task.layers)
        self.pruned = False
        self.steps = 0
        self._peak_rates = list(setup.learning_rates)
        self._scale = LossScale(fitter.options.sums)

    @contextmanager
    def _trial(self, *purpose: int | str) -> Iterator[Trial]:
        with seeded(*self.task.store.next_seed, *purpose):
            yield Trial(self.task, self.setup)

    def start(self) -> None:
        """Let the policies choose what to reuse and set up their gates."""
        task, layers = self.task, self.task.layers
        if task.room(self.setup.budget) < len(task.store.sharing.trainable(layers)):
            warnings.warn(
                f"No weights are left for subnetwork {task.index}, so it learns "
                "by reuse alone. Forget a task or raise the budget to give it some.",
                stacklevel=2,
            )
        release_freed_memory()
        with self._trial("prepare") as trial, torch.no_grad():
            self.allocation.prepare(trial, layers)
        if task.store.ledger.owned:
            with self._trial("reuse") as trial:
                masks = self.ranks.agreed(self.reuse.select(trial))
            for name, mask in masks.items():
                if name not in layers or mask.dtype != torch.bool:
                    reason = f"its mask for {name!r} is not Boolean or names no layer"
                    remedy = "return Boolean tensors under names from trial.layers"
                    raise refusal(type(self.reuse).__name__, reason, remedy)
                layers[name].set_reuse(mask)
        for place, policy in enumerate(self._policies):
            with self._trial("gate", place) as trial:
                if (gate := policy.gate(trial)) is not None:
                    with torch.no_grad():
                        gate.start(layers)
                    freezing.packed_changes(gate, layers)  # Fail now, not at the end.
                    task.gates = nn.ModuleList([*task.gates, gate])
        self.ranks.align(task.gates.parameters())
        release_freed_memory()

    @property
    def done(self) -> bool:
        """Whether a gate has ended the training."""
        return any(self.ranks.agreed(gate.done) for gate in self.task.gates)

    def with_penalties(self, loss: Tensor) -> Tensor:
        """The loss with the gates' terms, ready for the backward pass."""
        for gate in self.task.gates:
            penalty = gate.penalty()
            loss = loss if penalty is None else loss + penalty
        if self.task.gates:
            self._scale.watch(loss)
        return loss

    def step(
        self,
        progress: float,
        rates: list[float],
        loss: Tensor,
        score: Callable[[], Tensor],
        fullness: float = 1.0,
    ) -> None:
        """Called for each step, once its gradients are ready.

        :param progress: The share of the time before pruning that it completes.
        :param score: Gives the objective's score on its batch.
        :param fullness: That batch's samples, as a share of the usual number.
        """
        self.setup.learning_rates = rates
        self._peak_rates = list(map(max, self._peak_rates, rates))
        self._check_active()
        if self.steps % _LOSS_CHECK_STEPS == 0:
            self._check_finite([self.ranks.mean(loss)])
        self.steps += 1
        if gates := self.task.gates:
            mean = self.ranks.mean
            step = Step(progress, rates[0], lambda: mean(1 - score()), fullness)
            with torch.no_grad():
                self.ranks.average_gradients(gates)
                for gate in gates if self._scale.unscale(gates) else ():
                    gate.step(self.task.layers, step)

    def _check_active(self) -> None:
        if self.engine.active is not self.task:
            reason = "it was converted or loaded while an experience was in training"
            remedy = "do that between calls of train, and train this experience again"
            raise refusal("model", reason, remedy)

    def _check_finite(self, tensors: Iterable[Tensor], what: str = "the loss") -> None:
        if not all_finite(tensors):
            rates = ", ".join(f"{float(rate):g}" for rate in self._peak_rates)
            alpha = " or alpha" if hasattr(self.allocation, "alpha") else ""
            raise refusal(
                f"subnetwork {self.task.index}",
                f"{what} became NaN or infinite; finished tasks are intact",
                f"lower the learning rate (lr={rates}){alpha}, check the inputs for "
                "NaN and huge values, and train this experience again",
            )

    def _check_state(self) -> None:
        # A buffer may be infinite by design, as an attention mask is.
        task, initial = self.task, self.task.store.initial
        changed = [
            buffer
            for name, buffer in task.module.named_buffers()
            if not torch.equal(buffer, initial.get(name, buffer))
        ]
        trained = [p for p in task.module.parameters() if p.requires_grad]
        tensors = [*trained, *task.gates.parameters(), *changed]
        self._check_finite(tensors, "a weight or a norm's statistic")

    def end_epoch(self, loss: Tensor) -> None:
        """Called after each epoch."""
        task = self.task
        self._check_active()
        self._check_finite([self.ranks.mean(loss)])
        self.ranks.align(task.module.buffers())
        self._check_state()
        for place, gate in enumerate(task.gates):
            with self._trial("epoch", place, self.steps) as trial:
                gate.end_epoch(task.layers, trial)
        if self.ranks.count > 1 and task.gates:
            for layer in task.layers.values():
                layer.set_reuse(self.ranks.agreed(layer.reuse))
        self.record.keep_ratios.append(task.keep_ratios())

    def prune(self, train: Batches, steps: int, plain: Batches) -> None:
        """Settle the gates, choose a rate and prune.

        :param train: All the task's samples, in ``steps`` steps, as none stay held out.
        :param plain: The same without augmentation.
        """
        task, setup = self.task, self.setup
        self._check_state()
        task.module.zero_grad()
        freezing.settle(task, self.retrains)
        release_freed_memory()
        if task.store.sharing.trainable(task.layers):
            with self._trial("allocation") as trial:
                least = trial.min_rate
                rate = self.ranks.agreed(self.allocation.choose(trial))
            place = f"{type(self.allocation).__name__}.choose"
            raise_any(check_number(place, rate, "[0, 1]"))
            task.prune(self.allocation.divide(Trial(task, setup), rate), setup.budget)
            free = task.store.ledger.size - task.store.ledger.owned
            kept = sum(kept_counts(task.layers).values())
            self.record.rate = max(rate, least) if rate else 1 - kept / max(free, 1)
        setup.train, setup.steps, setup.plain = train, steps, plain
        setup.held_out = None
        self.pruned = True

    def retrain(self, epochs: float) -> None:
        """Train the pruned task here, since its driver will take no more steps."""
        optimizer = self.setup.optimizer
        rates = [group["lr"] for group in optimizer.param_groups]
        try:
            with self._trial("retrain"):
                self.fitter.fit(
                    self.task,
                    self.setup,
                    optimizer,
                    epochs,
                    falling_from=self._peak_rates,
                )
        finally:
            optimizer.state.clear()
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate

    def finish(
        self,
        class_names: Mapping[int, str] | None = None,
        preprocessing: Mapping[str, Any] | None = None,
        route: Route | None = None,
    ) -> None:
        """Freeze the pruned task, if it passes every check.

        :param route: Its route, if that is fitted already.
        """
        task, router, plain = self.task, self.engine.finished.router, self.setup.plain
        self._check_active()
        with self._trial("calibration") as trial:
            inputs = (x for x, y in trial.batches() if len(y) > 1)
            task.calibrate(itertools.islice(inputs, CALIBRATION_BATCHES))
        for place, policy in enumerate(self._policies):
            with self._trial("finish", place) as trial:
                policy.finish(trial)
        if self.ranks.count > 1:
            self._agree()
        self._check_state()
        fitted_to = None
        if route is None and router is not None and self.engine.finished.routes:
            if task.store.subnetworks:
                with self._trial("first route"):
                    task.store = routes.choose_first_route(
                        router, task, self.setup, self.ranks
                    )
            with self._trial("route"):
                route, fitted_to = routes.fit_new_route(
                    router, task.store, plain, self.setup.objective, task.own_classes
                )
        store = task.finished(
            preprocessing, class_names=class_names, route=self.ranks.agreed(route)
        )
        with self._trial("check"):
            # There are none after a restore.
            checked = list(routes.enough(plain(), self.setup.objective.checked_samples))
            score = self._check(store, checked) if checked else None
            if score and router is not None:
                store = routes.with_trust(
                    router, store, lambda index: self.ranks.agreed(score(index))
                )
            if score and router is not None and fitted_to is not None:
                routes.warn_if_confused(router, store, fitted_to, score)
        self.engine.commit(store)

    @torch.no_grad()
    def _check(
        self, store: TaskStore, samples: list[tuple[Inputs, Tensor]]
    ) -> Callable[[int], float]:
        """Check the frozen task's answers, and return how any task scores on them."""
        task, objective, cache = self.task, self.setup.objective, ModuleCache(store)

        def answers(index: int) -> list[tuple[Tensor, Tensor]]:
            with seeded("dropout"):  # Some networks keep it on in evaluation.
                return [
                    (batches.main_output(cache.run(index, x)), y) for x, y in samples
                ]

        def score(index: int) -> float:
            meter = objective.meter()
            for output, y in answers(index):
                meter.update(output, y)
            return meter.compute()

        with seeded("dropout"):
            trained = task.evaluate(samples[0][0])
        own = answers(task.index)
        self._check_finite((output for output, _ in own), "its output")
        freezing.check_same(task.index, trained, own[0][0])
        if freezing.at_chance(objective, own):
            undo = "Start again or restore a checkpoint"
            if store.sharing.exact:
                undo = f"model.forget({task.index}) undoes it, until a task reuses it"
            warnings.warn(
                f"Subnetwork {task.index} is no better than chance on its own training "
                f"data. {undo}. Then try a lower learning rate, less pruning or more "
                "epochs.",
                stacklevel=2,
            )
        return score

    def _agree(self) -> None:
        """Take the first rank's norms, record and memory of the policies."""
        self.ranks.align(named_tensors(self.task.module).values())
        vars(self.record).update(self.ranks.agreed(vars(self.record)))
        for policy in self._policies:
            policy.load_state_dict(self.ranks.agreed(policy.state_dict()))
