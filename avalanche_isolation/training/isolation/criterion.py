"""The user's criterion, applied to each subnetwork's part of a batch."""

from __future__ import annotations

import math
from typing import Any

import torch
from avalanche.core import BasePlugin
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor

from avalanche_isolation.engine.model import Answer, Dispatcher
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.devices import constant
from avalanche_isolation.subnets.heads import ABSENT, width_of
from avalanche_isolation.subnets.objectives import Classification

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


class TaskCriterion:
    """Stands in for a strategy's criterion, so that it sees one task's outputs.

    In training it leaves out replayed rows of finished tasks, which can give no
    gradient.

    :ivar own_targets: Targets known to be among the classes of the task in training.
    """

    def __init__(self, strategy: SupervisedTemplate):
        self.strategy = strategy
        self.criterion = strategy._criterion
        self.own_targets: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "criterion":
            raise AttributeError(name)
        return getattr(self.criterion, name)

    def _answers(
        self, dispatcher: Dispatcher, output: Tensor, y: Tensor
    ) -> list[Answer]:
        """The parts of the batch, with ``output``, which a plugin may have edited."""
        context = dispatcher.context
        ours = context.answers and y is self.strategy.mb_y
        if not (ours and len(output) == batches.count(context.x)):
            if isinstance(dispatcher.objective, Classification):
                return _answers_from_logits(output)
            return [Answer(None, output, None, True)]
        answers = []
        for answer in context.answers:
            main, whole = output, answer.output
            if len(context.answers) > 1:
                own = batches.main_output(whole)
                main = output[answer.rows].reshape(len(own), -1, *own.shape[2:])
                main = main[:, : width_of(own)].reshape(own.shape)
            whole = batches.with_main_output(whole, main)
            answers.append(
                answer._replace(output=batches.floats_as(whole, output.dtype))
            )
        return answers

    def _answerable(self, y: Tensor, classes: tuple[int, ...]) -> Tensor | None:
        """The rows whose class is among ``classes``, or ``None`` if all are."""
        objective = self.strategy.model.objective
        if y is self.own_targets or y.dim() > 1 or objective.classes(y) is None:
            return None
        rows = (y[:, None] == constant(classes, y.device)).any(1)
        rows |= (y < 0) | (y == getattr(self.criterion, "ignore_index", -1))
        return None if rows.all() else rows

    def __call__(self, output: Tensor, y: Tensor) -> Tensor:
        dispatcher, training = self.strategy.model.dispatcher, self.strategy.is_training
        by_id = isinstance(self.criterion, BasePlugin)  # It masks by class id itself.
        losses: list[tuple[Tensor, int]] = []
        for rows, whole, classes, learns, _ in self._answers(dispatcher, output, y):
            if training and not learns:
                continue
            classes = classes or tuple(range(width_of(batches.main_output(whole))))
            targets = y if rows is None else y[rows]
            if (keep := self._answerable(targets, classes)) is not None:
                whole = batches.select_outputs(whole, keep)
                targets = targets[keep]
            if len(targets) and by_id:
                main = batches.main_output(whole)
                losses.append((self.criterion(main, targets), len(targets)))
            elif len(targets):
                loss = dispatcher.objective.loss(
                    self.criterion, whole, targets, classes
                )
                losses.append((loss, len(targets)))
        counted = sum(count for _, count in losses)
        missed = 0 if training else len(y) - counted
        if len(losses) == 1 and not missed:
            return losses[0][0]
        total = torch.full((), MISSED * missed, device=y.device, requires_grad=training)
        if getattr(self.criterion, "reduction", "mean") == "sum":
            return sum((loss for loss, _ in losses), total)
        return sum((loss * n for loss, n in losses), total) / max(counted + missed, 1)
