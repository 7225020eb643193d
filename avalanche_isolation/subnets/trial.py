"""The scratch copy of a task on which policies try things out."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from avalanche_isolation._errors import refusal
from avalanche_isolation.subnets.draft import Draft
from avalanche_isolation.subnets.layers import Layer
from avalanche_isolation.subnets.modules import in_mode
from avalanche_isolation.subnets.pruning import kept_counts
from avalanche_isolation.subnets.records import TaskRecord
from avalanche_isolation.subnets.stepping import Stepping
from avalanche_isolation.subnets.views import shared_weights

Batches = Callable[[], Iterable[tuple[Tensor, Tensor]]]


@dataclass
class Lesson:
    """What a trial takes from the user's set-up.

    :param train: One shuffled epoch, with the training transforms.
    :param held_out: Training samples that the task does not train on at present.
    :param samples: The number of samples in the experience.
    :param steps: The number of optimizer steps in an epoch.
    :param groups: The names of the parameters in each of the optimizer's groups.
    :param rates: The groups' learning rates in the latest step.
    """

    train: Batches
    held_out: Batches | None
    samples: int
    steps: int
    epochs: int
    loss: Callable[[Tensor, Tensor], Tensor]
    optimizer: Optimizer
    groups: list[list[str]]
    rates: list[float]
    stepping: Stepping
    budget: float
    record: TaskRecord

    def optimizer_like(self, groups: list[dict[str, Any]]) -> Optimizer:
        """A new optimizer of the user's class."""
        kind, defaults = type(self.optimizer), self.optimizer.defaults
        known = inspect.signature(kind.__init__).parameters
        return kind(groups, **{k: v for k, v in defaults.items() if k in known})


def fit(
    draft: Draft,
    lesson: Lesson,
    epochs: float,
    *,
    rates: list[float] | None = None,
    watch: Callable[[dict[str, Tensor]], None] | None = None,
) -> None:
    """Train ``draft`` with a fresh optimizer like the user's.

    :param rates: Learning rates of the groups, which then fall linearly to zero.
        Without them the user's present rates hold throughout.
    :param watch: Called after each epoch with its mean gradients.
    """
    parameters = dict(draft.module.named_parameters())
    settings = zip(lesson.optimizer.param_groups, lesson.groups, strict=True)
    optimizer = lesson.optimizer_like(
        [_options(g) | {"params": [parameters[n] for n in ns]} for g, ns in settings]
    )
    steps = max(1, round(epochs * lesson.steps))
    passes = (lesson.stepping.grouped(lesson.train()) for _ in range(steps))
    sums: dict[str, Tensor] = {}
    draft.module.train()
    groups = itertools.islice(itertools.chain.from_iterable(passes), steps)
    for step, batches in enumerate(groups):
        for group, rate in zip(
            optimizer.param_groups, rates or lesson.rates, strict=True
        ):
            group["lr"] = rate * (1 - step / steps) if rates else rate
        optimizer.zero_grad()
        for (x, y), share in batches:
            _backward(draft, lesson, x, y, sums if watch else None, share)
        optimizer.step()
        if watch and (step + 1) % lesson.steps == 0:
            optimizer.zero_grad()
            watch({name: total.div_(lesson.steps) for name, total in sums.items()})
            sums = {}
    draft.gates.zero_grad()


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in group.items() if k not in ("params", "param_names")}


@torch.enable_grad()
def _backward(
    draft: Draft,
    lesson: Lesson,
    x: Tensor,
    y: Tensor,
    sums: dict[str, Tensor] | None,
    share: float = 1.0,
) -> None:
    """Backpropagate one batch, adding the shared weights' gradients to ``sums``."""
    weights, x = draft.weights(), lesson.stepping.laid_out(x)
    with ExitStack() as hooks:
        for name, weight in weights.items() if sums is not None else ():
            assert sums is not None
            if name not in sums:
                sums[name] = torch.zeros_like(weight)
            if weight.requires_grad:
                hooks.enter_context(weight.register_hook(partial(_add, sums[name])))
        logits = lesson.stepping.logits(x.device, lambda: draft(x, weights))
        (lesson.loss(logits, y) * share).backward()
    lesson.record.extra_steps += 1


def _add(total: Tensor, gradient: Tensor) -> None:
    total += gradient


class Trial:
    """A task as it stands, for a policy to fit, score and take gradients of.

    Nothing done to a trial reaches the task: the first method that changes something
    makes a copy. It uses the user's optimizer, criterion and transforms, and never
    sees test data.

    :ivar record: The task's record, to which a policy may add votes and probes.
    """

    def __init__(self, draft: Draft, lesson: Lesson):
        self._draft = draft
        self._lesson = lesson
        self._owns_draft = False
        self.record = lesson.record

    @property
    def layers(self) -> Mapping[str, Layer]:
        """The shared tensors by name. Read them only."""
        return self._draft.layers

    @property
    def subnetwork(self) -> int:
        """The id that the task will have; it counts experiences from 0."""
        return self._draft.index

    @property
    def classes(self) -> tuple[int, ...]:
        """The task's class ids."""
        return self._draft.own_classes

    @property
    def samples(self) -> int:
        """The number of samples in the experience."""
        return self._lesson.samples

    @property
    def epochs(self) -> int:
        """The strategy's ``train_epochs``."""
        return self._lesson.epochs

    @property
    def steps(self) -> int:
        """The number of optimizer steps in an epoch."""
        return self._lesson.steps

    @property
    def room(self) -> int:
        """How many weights the budget lets the task own."""
        return self._draft.room(self._lesson.budget)

    @property
    def min_rate(self) -> float:
        """The lowest pruning rate that the budget allows."""
        return max(0.0, 1 - self.room / max(sum(kept_counts(self.layers).values()), 1))

    def previous_weights(self) -> dict[str, Tensor]:
        """The shared tensors as the newest finished subnetwork sees them, if any."""
        bank = self._draft.bank
        return shared_weights(bank, max(bank.subnetworks)) if bank.subnetworks else {}

    def _own(self) -> Draft:
        if not self._owns_draft:
            self._draft, self._owns_draft = self._draft.copy(), True
        return self._draft

    def copy(self) -> Trial:
        """Another trial that starts where this one stands."""
        self._owns_draft = False
        return Trial(self._draft, self._lesson)

    def reuse(self, masks: Mapping[str, Tensor]) -> None:
        """Show the frozen weights under ``masks``, by layer name."""
        for name, mask in masks.items():
            self._own().layers[name].set_reuse(mask)

    def prune(self, rate: float) -> None:
        """Prune each layer's free weights by magnitude, within the budget."""
        self._own().prune(rate, self._lesson.budget)

    def fit(
        self, epochs: float, watch: Callable[[dict[str, Tensor]], None] | None = None
    ) -> None:
        """Train for ``epochs``, which may be a fraction.

        :param watch: Called after each whole epoch with its mean gradient on every
            shared weight, frozen or free.
        """
        fit(self._own(), self._lesson, epochs, watch=watch)

    def batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """One shuffled epoch of inputs and targets."""
        return iter(self._lesson.train())

    def gradients(
        self,
        batches: Iterable[tuple[Tensor, Tensor]] | None = None,
        *,
        training: bool = True,
    ) -> dict[str, Tensor]:
        """The mean gradient on every shared weight over an epoch, or ``batches``.

        :param training: Whether dropout and norms are in training mode.
        """
        draft, count = self._own(), 0
        sums: dict[str, Tensor] = {}
        draft.module.train(training)
        for x, y in self.batches() if batches is None else batches:
            draft.module.zero_grad()
            _backward(draft, self._lesson, x, y, sums)
            count += 1
        draft.gates.zero_grad()
        return {name: total.div_(count) for name, total in sums.items()}

    @torch.no_grad()
    def _outputs(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        if self._lesson.held_out is None:
            reason = "no samples are held out at this point"
            remedy = "set holds_out = True on the policy, and score before pruning"
            raise refusal("trial", reason, remedy)
        weights = self._draft.weights()
        for x, y in self._lesson.held_out():
            with in_mode(list(self._draft.module.modules()), False):
                logits = self._draft(x, weights)
            yield x, logits, y

    def score(self) -> float:
        """Accuracy on the held-out samples, from 0 to 1."""
        hits = [logits.argmax(1) == y for _, logits, y in self._outputs()]
        return float(torch.cat(hits).float().mean())

    def features(self, limit: float = math.inf) -> tuple[Tensor, Tensor, Tensor]:
        """Held-out inputs, what the head receives for them, and targets.

        Inputs and features have one row a sample, for about ``limit`` samples.
        """
        seen: list[Tensor] = []
        head: nn.Module = self._own().head
        hook = head.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
        inputs, features, targets = [], [], []
        for x, _, y in self._outputs():
            inputs.append(x.reshape(len(x), -1).float())
            features.append(seen[-1].reshape(len(x), -1).float())
            targets.append(y)
            if sum(map(len, targets)) >= limit:
                break
        hook.remove()
        # Batches of sequences may differ in length.
        inputs = [x[:, : min(part.shape[1] for part in inputs)] for x in inputs]
        return torch.cat(inputs), torch.cat(features), torch.cat(targets)

    def make_optimizer(self, parameters: Iterable[Tensor]) -> Optimizer:
        """An optimizer like the user's first group, without weight decay."""
        options = _options(self._lesson.optimizer.param_groups[0])
        if "weight_decay" in options:
            options["weight_decay"] = 0.0
        return self._lesson.optimizer_like([options | {"params": list(parameters)}])
