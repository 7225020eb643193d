"""Graft's reuse: hide the few weights of a frozen base that stand in a task's way."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from avalanche_isolation._errors import check_number, raise_any, refusal
from avalanche_isolation.reuse.base import ReuseAll
from avalanche_isolation.reuse.closed_form import HeadFit, fit_head
from avalanche_isolation.subnets.active.gates import Gate, Step
from avalanche_isolation.subnets.active.layers import Layer, straight_through
from avalanche_isolation.subnets.active.pruning import kth_largest
from avalanche_isolation.subnets.active.trial import Trial
from avalanche_isolation.subnets.weights import Mask, TaskWeights

_FIT_SAMPLES = 16_384  # The closed form reads no more.
_SOLVED, _EASY = 0.03, 0.1  # Errors of the closed form.
_HARDEST = 800  # A task on which it gets so many samples wrong has the whole budget.
_SHARE_A_STEP = 1e-2  # Of the budget. Hiding weights faster wrecks the features.
_RAMP = 0.7  # The part of the run after which the mask has its full size.
_MARGIN = 0.03  # A mask must lower the validation loss by this share to be kept.
_RANKED = 100_000  # About so many scores are sampled to find the threshold.
_SOFTENINGS = (1.0, 0.8, 0.6, 0.45, 0.33)
_FITTED_HEAD_RATE, _NEW_HEAD_RATE = 0.01, 0.1  # Of the head's root mean square.
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


class _Evidence:
    """Normalises one layer's gradients by row and by column, as Adafactor does.

    Without that, a few very sensitive channels lose all their weights. Normalising each
    weight alone, as Adam does, spends the budget on weights too small to matter.
    """

    def __init__(self) -> None:
        self.rows: Tensor | None = None
        self.columns: Tensor | None = None

    def add(self, scores: Tensor, rate: float, weight: float) -> None:
        assert scores.grad is not None
        gradient = scores.grad.view(len(scores), -1)
        rows, columns = self._means(gradient)
        self.rows = rows if self.rows is None else self.rows.lerp_(rows, weight)
        self.columns = (
            columns if self.columns is None else self.columns.lerp_(columns, weight)
        )
        mean = self.rows.mean() + 1e-30
        gradient.mul_((self.rows + 0.01 * mean).rsqrt())
        by_column = (self.columns / mean + 0.01).rsqrt()
        scores.view_as(gradient).addcmul_(gradient, by_column, value=rate)

    @staticmethod
    def _means(gradient: Tensor) -> tuple[Tensor, Tensor]:
        squares = gradient.square()
        return squares.mean(1, keepdim=True), squares.mean(0, keepdim=True)


class _GraftGate(Gate):
    """Trains the scores and the head, and keeps the epoch that validates best.

    :ivar share: The share of the weights that the task may hide.
    :ivar patience: The epochs without a gain that end training. ``None`` keeps all.
    """

    threshold: Tensor

    def __init__(
        self, trial: Trial, fit: HeadFit | None, share: float, patience: int | None
    ):
        super().__init__()
        self.share, self.patience = share, patience
        self.pace = 1 / min(_RAMP * trial.steps * trial.epochs, 1 / _SHARE_A_STEP)
        weights = {
            name: layer.values
            for name, layer in trial.layers.items()
            if share and not issubclass(layer.kind, _EMBEDDINGS)
        }
        self.types = {name: weight.dtype for name, weight in weights.items()}
        self.scores = nn.ParameterList(
            torch.zeros(w.shape, device=w.device) for w in weights.values()
        )
        self.done = fit is not None and not weights
        self.evidence = [_Evidence() for _ in weights]
        self.head = trial.head_parameters
        self.register_buffer("threshold", self.head[0].new_zeros(()).float())
        size = self.head[0].detach().float().square().mean().sqrt()
        self.rate = float(size) * (_FITTED_HEAD_RATE if fit else _NEW_HEAD_RATE)
        self.optimizer = torch.optim.Adam(self.head, self.rate)
        self.softenings = _SOFTENINGS if trial.head is not None else (1.0,)
        self.steps = self.waited = 0
        self.best_loss = self.to_beat = math.inf
        self.best_bits: dict[str, Tensor] = {}
        self.best_head = [p.detach().clone() for p in self.head]

    def _bits(self, name: str, scores: Tensor) -> Tensor:
        out = torch.empty_like(scores, dtype=self.types[name])
        return torch.le(scores.detach(), self.threshold, out=out)

    def task_weights(self) -> Mapping[str, TaskWeights]:
        if not self.training and self.patience:  # It is settling.
            return {name: Mask(bits) for name, bits in self.best_bits.items()}
        return {
            name: Mask(straight_through(self._bits(name, scores), scores))
            for name, scores in zip(self.types, self.scores, strict=True)
        }

    def step(self, layers: Mapping[str, Layer], step: Step) -> None:
        assert self.optimizer is not None
        # An epoch's last batch may hold a few samples, whose gradient is mostly noise.
        rate = (1 - step.progress * self.steps / (self.steps + 1)) * step.fullness
        weight = max(0.1, 1 / (self.steps + 1)) * step.fullness
        self.optimizer.param_groups[0]["lr"] = self.rate * rate
        super().step(layers, step)  # It leaves the user's optimizer no gradient.
        graded = [
            pair
            for pair in zip(self.scores, self.evidence, strict=True)
            if pair[0].grad is not None
        ]
        for scores, evidence in graded:
            evidence.add(scores, rate, weight)
        self.zero_grad()
        self.steps += 1
        if graded:
            stride = 53 if sum(s.numel() for s in self.scores) > 10 * _RANKED else 1
            sample = torch.cat([scores.view(-1)[::stride] for scores in self.scores])
            hidden = len(sample) * self.share * min(self.steps * self.pace, 1)
            self.threshold.copy_(kth_largest(sample, int(hidden) + 1).clamp(min=0))

    def judge(self, loss: float, softening: float) -> None:
        """Keep the present state if ``loss`` is the lowest so far."""
        self.waited = 0 if loss < self.to_beat else self.waited + 1
        if self.steps or self.patience == 1:  # A hard task may get worse before better.
            self.to_beat = min(loss, self.to_beat)
        if loss < self.best_loss:
            self.best_loss = loss
            self.best_head = [softening * p.detach() for p in self.head]
            pairs = zip(self.types, self.scores, strict=True) if self.steps else ()
            seen = {name: scores.detach() <= self.threshold for name, scores in pairs}
            self.best_bits = {name: b for name, b in seen.items() if not b.all()}
        self.done |= self.waited == self.patience

    def end_epoch(self, layers: Mapping[str, Layer], trial: Trial) -> None:
        if self.patience:
            losses = trial.losses(self.softenings)
            self.judge(*min(zip(losses, self.softenings, strict=True)))

    def settle(self, layers: Mapping[str, Layer]) -> None:
        if self.patience and self.best_loss < math.inf:
            for parameter, best in zip(self.head, self.best_head, strict=True):
                parameter.copy_(best)


class Grafting(ReuseAll, stored_name="Grafting"):
    """Fits the head by ridge regression, and then learns which weights to hide.

    A weight's score adds up the evidence that the loss would fall without it, and the
    weights with the highest scores are hidden. The more samples the fitted head gets
    wrong, the more weights a task may hide. Held-out samples choose the best epoch, and
    if none improves on the fitted head, no weight is hidden.

    :param budget: The share of the weights that the hardest task may hide.
    """

    holds_out = True

    def __init__(self, budget: float = 0.015):
        raise_any(check_number("budget", budget, "[0, 0.5]"))
        self.budget = budget
        self._base: tuple[Tensor, Tensor] | None = None  # The base's features.

    def _fit(self, trial: Trial, features: Tensor, y: Tensor) -> HeadFit | None:
        assert trial.head is not None
        fit = fit_head(trial.head, features, y, trial.objective, trial.classes)
        if fit is not None:
            fit.write(trial.head)
        return fit

    def _share(self, trial: Trial, error: float) -> float:
        """The share of the weights that a task with this closed-form error may hide."""
        if error <= _SOLVED:
            return 0.0
        need = math.sqrt(error * trial.samples / _HARDEST)
        return self.budget * min(
            need, _SHARE_A_STEP * _RAMP * trial.steps * trial.epochs, 1
        )

    def _patience(self, error: float) -> int | None:
        """The epochs without a better validation loss after which training ends."""
        return 1 if error <= _EASY else 2

    def gate(self, trial: Trial) -> Gate | None:
        if not trial.head_parameters:
            reason = "its head is frozen, or tied to another layer"
            raise refusal("model", reason, "give it a trainable head of its own")
        fit, self._base = None, None
        if trial.streaming:  # Its first samples say too little to stop or validate by.
            if trial.head is not None:
                fit = self._fit(trial, *trial.head_inputs())
            error = max(fit.error if fit else 1.0, _EASY)
            return _GraftGate(trial, fit, self._share(trial, error), None)
        if trial.head is not None:
            rest, held = (trial.head_inputs(_FIT_SAMPLES, h) for h in (False, True))
            self._base = torch.cat([held[0], rest[0]]), torch.cat([held[1], rest[1]])
            fit = self._fit(trial, *rest)
        error = fit.error if fit else 1.0
        gate = _GraftGate(trial, fit, self._share(trial, error), self._patience(error))
        if fit and trial.head is not None:
            output = trial.head(held[0]).detach()
            losses = [trial.loss(output * s, held[1]) for s in gate.softenings]
            gate.judge(*min(zip(losses, gate.softenings, strict=True)))
            gate.best_loss -= _MARGIN * abs(gate.best_loss)
        return gate

    def finish(self, trial: Trial) -> None:
        """Fit the head again, now also on the samples that were held out."""
        base, self._base = self._base, None
        if trial.head is None:
            return
        if base and not any(layer.changes for layer in trial.layers.values()):
            self._fit(trial, *base)
        elif trial.has_usual_criterion:
            features, y = trial.head_inputs(_FIT_SAMPLES)
            fit = fit_head(trial.head, features, y, trial.objective, trial.classes)
            if fit is not None:
                fit.averaged(trial.head, features, trial.classes).write(trial.head)
