"""A strategy's forward pass and criterion, for a batch that may mix tasks."""

from __future__ import annotations

import math
from typing import Any

import torch
from avalanche.core import BasePlugin
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn

from avalanche_isolation.engine.model import Engine
from avalanche_isolation.engine.predictor import Answer
from avalanche_isolation.models import IsolatedModel
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.devices import constant
from avalanche_isolation.subnets.heads import ABSENT, width_of
from avalanche_isolation.training.stock.experiences import (
    is_unlabelled,
    prepared_targets,
)

#: The evaluation loss of a sample whose subnetwork lacks its class: the cross-entropy
#: at a probability of 1 in 10,000.
MISSED = math.log(1e4)


def _answers_from_logits(logits: Tensor) -> list[Answer]:
    """Group the rows of logits of unknown origin by the classes that they have."""
    present = ~(logits < ABSENT / 2).cpu()
    patterns, groups = present.unique(dim=0, return_inverse=True)
    rows = [
        (groups == i).nonzero()[:, 0].to(logits.device) for i in range(len(patterns))
    ]
    return [
        Answer(own, logits[own], tuple(pattern.nonzero()[:, 0].tolist()), True)
        for own, pattern in zip(rows, patterns, strict=True)
    ]


class TaskForward:
    """Stands in for a strategy's forward pass, and keeps each subnetwork's answer.

    Avalanche wants one tensor from it, but the criterion needs the parts. It also reads
    the task labels from the batch, since Avalanche drops those of validation streams.

    :ivar prefer_active: The experience in evaluation is the one in training.
    """

    def __init__(self, strategy: SupervisedTemplate):
        self.strategy, self.prefer_active = strategy, False
        self.clear()

    def clear(self) -> None:
        """Let go of the last batch."""
        self._own: list[tuple[Tensor, int]] = []
        self._answered: tuple[Any, list[Answer]] = None, []

    @property
    def answers(self) -> list[Answer]:
        """The answers to the strategy's present batch, if it has been run."""
        x, answers = self._answered
        return answers if answers and x is self.strategy.mb_x else []

    @property
    def engine(self) -> Engine:
        """That of the strategy's model."""
        return self.strategy.model.engine

    def to_device(self) -> None:
        """Move a batch. Its labels are read first, since that makes no GPU wait yet."""
        strategy, task = self.strategy, self.engine.active
        (x, y, *labels), objective = strategy.mbatch, strategy.model.objective
        y = prepared_targets(y, objective)
        strategy.mbatch = [batches.move(p, strategy.device) for p in (x, y, *labels)]
        self.clear()
        if strategy.is_training and task is not None:
            classes = objective.classes(y)
            given = torch.as_tensor(labels[-1]).tolist() if labels else [task.label]
            own = classes is None or set(classes.tolist()) <= set(task.classes)
            if own and set(given) == {task.label}:
                tensors = [t for t in strategy.mbatch[1:] if isinstance(t, Tensor)]
                self._own = [(tensor, tensor._version) for tensor in tensors]

    def is_own(self, tensor: Tensor | None) -> bool:
        """Whether these are the task's own targets or labels, unchanged by plugins."""
        return any(tensor is old and old._version == age for old, age in self._own)

    def __call__(self) -> Tensor:
        strategy, engine = self.strategy, self.engine
        model, x = strategy.model, strategy.mb_x
        labels = strategy.mb_task_id if len(strategy.mbatch) > 2 else None
        if engine.active is not None and self.is_own(labels):
            labels = engine.active.label
        elif engine.active is None and is_unlabelled(strategy.experience):
            labels = None if engine.predictor.store.labels.keys() == {0} else labels
        hooked = model._forward_hooks or model._forward_pre_hooks
        if hooked or type(model).forward is not IsolatedModel.forward:
            return model(x) if labels is None else model(x, labels)
        answers = engine.answers(
            x,
            labels,
            training=model.training,
            prefer_active=self.prefer_active,
            unseen_expected=not strategy.is_training,
        )
        self._answered = x, answers
        return engine.finished.joined(answers)


class WithAuxiliaryOutputs(nn.Module):
    """Shows DistributedDataParallel every output, so that it awaits all gradients."""

    def __init__(self, model: IsolatedModel, forward: TaskForward):
        super().__init__()
        self.model, self.task_forward = model, forward

    def forward(self) -> tuple[Tensor, list[Tensor]]:
        main, answers = self.task_forward(), self.task_forward.answers
        return main, batches.tensors_in([answer.output for answer in answers])


class TaskCriterion:
    """Stands in for a strategy's criterion, so that it sees one task's outputs.

    In training it leaves out replayed rows of finished tasks, which can give no
    gradient.
    """

    def __init__(self, forward: TaskForward):
        self.task_forward, self.strategy = forward, forward.strategy
        self.criterion = forward.strategy._criterion

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "criterion":
            raise AttributeError(name)
        return getattr(self.criterion, name)

    def _answers(self, output: Tensor, y: Tensor) -> list[Answer]:
        """The parts of the batch, with ``output``, which a plugin may have edited."""
        strategy, parts = self.strategy, self.task_forward.answers
        objective, ours = strategy.model.objective, parts and y is strategy.mb_y
        if not (ours and len(output) == batches.count(strategy.mb_x)):
            if objective.exclusive_classes:
                return _answers_from_logits(output)
            return [Answer(None, output, None, True)]
        answers = []
        for answer in parts:
            main, whole = output, answer.output
            if len(parts) > 1:  # Take off the padding.
                own, axis = batches.main_output(whole), objective.axis
                main = output[answer.rows]
                if main.dim() > 1:
                    main = main.narrow(axis, 0, width_of(own, axis)).reshape(own.shape)
            whole = batches.with_main_output(whole, main)
            answers.append(
                answer._replace(output=batches.floats_as(whole, output.dtype))
            )
        return answers

    def _answerable(self, y: Tensor, classes: tuple[int, ...]) -> Tensor | None:
        """The rows whose class is among ``classes``, or ``None`` if all are."""
        objective = self.strategy.model.objective
        if self.task_forward.is_own(y) or y.dim() > 1 or objective.classes(y) is None:
            return None
        rows = (y[:, None] == constant(classes, y.device)).any(1)
        rows |= (y < 0) | (y == getattr(self.criterion, "ignore_index", -1))
        return None if rows.all() else rows

    def __call__(self, output: Tensor, y: Tensor) -> Tensor:
        objective, training = self.strategy.model.objective, self.strategy.is_training
        by_id = isinstance(self.criterion, BasePlugin)  # It masks by class id itself.
        structured = self.task_forward.engine.store.layout.calling.output is not None
        losses: list[tuple[Tensor, int]] = []
        for rows, whole, classes, learns, index in self._answers(output, y):
            if training and not learns:
                continue
            blended = index is None and classes is not None and not learns
            classes = classes or tuple(
                range(width_of(batches.main_output(whole), objective.axis))
            )
            targets = y if rows is None else y[rows]
            if (keep := self._answerable(targets, classes)) is not None:
                whole = batches.select_outputs(whole, keep)
                targets = targets[keep]
            if (
                blended and targets.dim() == 1
            ):  # A wrong route costs no more in a blend.
                own = targets[:, None] == torch.arange(whole.shape[1], device=y.device)
                whole = torch.where(own, whole.clamp(min=-MISSED), whole)
            if len(targets) and by_id:
                main = batches.main_output(whole)
                losses.append((self.criterion(main, targets), len(targets)))
            elif len(targets):
                # A blend, or a head alone, lacks the rest of what the network returns.
                bare = structured and isinstance(whole, Tensor)
                measure = objective.main_loss if bare else objective.loss
                loss = measure(self.criterion, whole, targets, classes)
                losses.append((loss, len(targets)))
        counted = sum(count for _, count in losses)
        missed = 0 if training else len(y) - counted
        if len(losses) == 1 and not missed:
            return losses[0][0]
        total = torch.full((), MISSED * missed, device=y.device, requires_grad=training)
        if getattr(self.criterion, "reduction", "mean") == "sum":
            return sum((loss for loss, _ in losses), total)
        return sum((loss * n for loss, n in losses), total) / max(counted + missed, 1)
