"""What every objective does."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_isolation._errors import IsolationError, Problem, refusal
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.heads import pad_outputs, width_of

Criterion = Callable[[Any, Tensor], Tensor]


class Objective:
    """What tasks are trained for. A new one needs :meth:`criterion` and :meth:`score`.

    An ``output`` is the network's main output, with a row for each sample and the
    head's outputs along :attr:`axis`.

    The head keeps its width unless you override :meth:`outputs`. Override
    :meth:`targets` to check or convert targets, and :meth:`meter` if the score is not a
    mean over samples.

    :cvar metric: The name of the score, for tables.
    :cvar padding: What fills a mixed batch where a task has fewer outputs.
    :cvar axis: Where the head's outputs lie in an output, such as -1 for tokens.
    :cvar exclusive_classes: An output row holds the logits of one choice among classes.
    :cvar per_pixel: There is a target for each pixel.
    :cvar per_token: There is a target for each token.
    :cvar generates: Its tasks answer by writing a text, token after token.
    :cvar targets_are_class_ids: And not a number for each output.
    :cvar outputs_are_values: They are estimates of the targets, and no logits.
    :cvar reading_batch: The smallest batch of a pass that only reads.
    :cvar checked_samples: A finished task is tried on so many, to tell it from chance.
    """

    metric = "score"
    padding = math.nan
    axis = 1
    exclusive_classes = per_pixel = targets_are_class_ids = outputs_are_values = False
    per_token = generates = False
    reading_batch, checked_samples = 64, 128

    @property
    def has_classes(self) -> bool:
        """Whether each sample has one class, which :meth:`classes` gives."""
        return type(self).classes is not Objective.classes

    def criterion(self) -> Criterion:
        """The loss to use where the strategy is given no ``criterion``."""
        raise NotImplementedError

    def criterion_problems(self, criterion: Any) -> list[Problem]:
        """Why a user's criterion would disagree with the score, if it would."""
        return []

    def network_problems(self, network: nn.Module) -> list[Problem]:
        """Why the user's network cannot be trained for this, if it cannot."""
        return []

    def batch_problems(self, network: nn.Module, x: batches.Inputs) -> list[Problem]:
        """Why such inputs cannot train it, if they cannot."""
        return []

    def score(self, output: Tensor, y: Tensor) -> Tensor:
        """How good a batch's answers are, from 0 to 1. Policies and studies read it."""
        raise NotImplementedError

    def meter(self) -> Meter:
        """Return a new accumulator of the score over many batches.

        The default takes the mean over samples.
        """

        def tally(output: Tensor, y: Tensor) -> Tensor:
            score = torch.as_tensor(self.score(output, y)).float()
            return len(y) * torch.stack([score, torch.ones_like(score)])

        return Meter(tally, lambda total: total[0] / total[1], self.padding)

    def chance(self, outputs: int) -> float:
        """The score of guessing, in a task with so many outputs."""
        return 0.0

    def targets(self, y: Tensor) -> Tensor:
        """A batch's targets in the type and shape that the loss takes.

        :raises IsolationError: If they do not suit this objective.
        """
        return y

    def outputs(self, targets: Iterable[Tensor]) -> Sequence[int] | None:
        """Which of the head's outputs a task needs, from all its batches of targets.

        ``None`` keeps the head as wide as it was built.
        """
        return None

    def classes(self, y: Tensor) -> Tensor | None:
        """One class id for each sample, or ``None`` if samples have no single class."""
        return None

    def narrow(
        self, criterion: Any, output: Any, y: Tensor, outputs: tuple[int, ...]
    ) -> tuple[Any, Any, Tensor]:
        """Restrict a criterion, an output and its targets to one task's classes."""
        return criterion, output, y

    def loss(
        self, criterion: Any, output: Any, y: Tensor, outputs: tuple[int, ...]
    ) -> Tensor:
        """Apply ``criterion`` to the network's output, in a task with ``outputs``.

        PyTorch's own losses get the main output. Any other criterion gets what the
        network returned, with its auxiliary outputs, unless it can only take a tensor.
        Where the router has joined an answer, there is only a main output, and the
        usual loss stands in for a criterion that needs more.
        """
        criterion, output, y = self.narrow(criterion, output, y, outputs)
        if isinstance(output, Tensor) or type(criterion).__module__ == _TORCH_LOSSES:
            return criterion(batches.main_output(output), y)
        try:
            return criterion(output, y)
        except (TypeError, AttributeError, KeyError):
            return criterion(batches.main_output(output), y)

    def main_loss(
        self, criterion: Any, output: Tensor, y: Tensor, outputs: tuple[int, ...]
    ) -> Tensor:
        """:meth:`loss` of a main output. If ``criterion`` needs more, the usual one.

        :meta private:
        """
        try:
            return self.loss(criterion, output, y, outputs)
        except (TypeError, AttributeError, LookupError, ValueError):
            return self.loss(self.criterion(), output, y, outputs)

    def join(self, parts: Sequence[Tensor], rows: Sequence[Tensor]) -> Tensor:
        """Put the outputs of several tasks into one batch, each at its ``rows``."""
        width = max(width_of(part, self.axis) for part in parts)
        padded = torch.cat(
            [pad_outputs(part, width, self.padding, self.axis) for part in parts]
        )
        return padded[torch.cat(list(rows)).argsort()]


_TORCH_LOSSES = nn.MSELoss.__module__


class Meter:
    """Adds up a score over batches, without waiting for the device until the end.

    :param tally: Gives numbers for a batch that can be added over batches. Their
        second dimension may differ in length.
    :param summarise: Turns their sum into the score.
    :param padding: What fills a mixed batch where a task has fewer outputs.
    :ivar samples: How many were counted.
    """

    def __init__(
        self,
        tally: Callable[[Tensor, Tensor], Tensor],
        summarise: Callable[[Tensor], Tensor],
        padding: float = math.nan,
    ):
        self._tally, self._summarise, self._padding = tally, summarise, padding
        self._total: Tensor | None = None
        self._finite: Tensor | bool = True
        self.samples = 0

    def update(self, output: Tensor, y: Tensor) -> None:
        """Count a batch."""
        new = self._tally(output.detach().float(), y)
        if self._total is not None:
            width = max(width_of(new), width_of(self._total))
            new = pad_outputs(new, width, 0) + pad_outputs(self._total, width, 0)
        self._total = new
        self.samples += len(y)
        rows = output.detach().unsqueeze(1).flatten(1)
        if math.isnan(self._padding):
            answered = rows.isfinite().any(1)
        else:
            answered = rows.amax(1).isfinite()
        self._finite = answered.all() & self._finite

    @property
    def finite(self) -> bool:
        """Whether every answer was a number. Minus infinity may mask other classes."""
        return bool(self._finite)

    def compute(self, *, precise: bool = False) -> float:
        """The score of all the batches so far. It is NaN if there were none.

        :param precise: Divide in double precision, for a score that is reported.
        """
        if (total := self._total) is None:
            return math.nan
        return float(self._summarise(total.cpu().double() if precise else total))


class Tallied(Objective):
    """An objective whose score over many batches is not the mean of their scores."""

    def _tally(self, output: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError

    def _summarise(self, total: Tensor) -> Tensor:
        raise NotImplementedError

    def score(self, output: Tensor, y: Tensor) -> Tensor:
        return self._summarise(self._tally(output.detach().float(), y))

    def meter(self) -> Meter:
        if type(self).score is not Tallied.score:
            return super().meter()
        return Meter(self._tally, self._summarise, self.padding)


def is_whole(y: Tensor) -> bool:
    """Whether ``y`` holds only whole numbers."""
    return not y.is_floating_point() or bool((y == y.round()).all())


def unsuitable(y: Tensor, objective: str, other_remedy: str = "") -> IsolationError:
    """The refusal of targets, with the objective that would suit them."""
    if not y.isfinite().all():
        return refusal(
            "targets", "they hold NaN or infinity", "leave those samples out"
        )
    if not is_whole(y):
        better = "regression"
    elif y.dim() > 2:
        better = "segmentation"
    elif width_of(y) == 1:
        better = "classification"
    elif ((y == 0) | (y == 1)).all():
        better = "multilabel"
    elif y.is_floating_point() or objective == "regression":
        better = "regression"
    else:
        better = "generation"
        other_remedy = "'tagging' for tags of tokens, or floats for regression"
    reason = f"{batches.describe(y)} does not suit objective={objective!r}"
    remedies = [f"give objective={better!r}"] * (better != objective) + [other_remedy]
    return refusal("targets", reason, ", or ".join(filter(None, remedies)))
