"""Graft's reuse: hide the few weights of a frozen base that stand in a task's way."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from avalanche_isolation._errors import check_number, raise_any, refusal
from avalanche_isolation.reuse.base import ReuseAll
from avalanche_isolation.reuse.closed_form import HeadFit, fit_class_head, fit_head
from avalanche_isolation.subnets.active.gates import Gate, Step
from avalanche_isolation.subnets.active.layers import Layer, straight_through
from avalanche_isolation.subnets.active.pruning import kth_largest
from avalanche_isolation.subnets.active.trial import FEW_STEPS, TargetModules, Trial
from avalanche_isolation.subnets.weights import Mask, TaskWeights

_FIT_SAMPLES = 16_384  # The closed form reads no more, which bounds its memory.
_SOLVED = 0.03  # At this error of the closed form, a task hides no weight.
_EASY = 0.1  # At this one, a single epoch without a gain ends training.
_HARDEST = 800  # A task on which it gets so many samples wrong has the whole budget.
# A task without a head of its own needs the base's head to go on understanding the
# features. Its budget is a share of no more weights than this, however large the base.
_MOST_WITHOUT_HEAD = 16_000_000
_MOST_GROWTH = 1e-2  # Of the mask in a step. Hiding weights faster wrecks the features.
_FULL_MASK_AT = 0.7  # The part of the run after which the mask has its full size.
_MARGIN = 0.03  # A mask must lower the validation loss by this share to be kept.
# Ranking every score in every step is slow, so past a million the threshold comes from
# every 53rd. Being prime, the stride does not fall on the same columns in every row.
_RANKS_ALL_UP_TO, _RANKING_STRIDE = 1_000_000, 53
# Validation also tries these multiples of the outputs, for a head that is too sure.
_OUTPUT_SCALES = (1.0, 0.8, 0.6, 0.45, 0.33)
_FITTED_HEAD_LR, _NEW_HEAD_LR = 0.01, 0.1  # Of the head's root mean square.
_LEAST_BATCH_WEIGHT = 0.1  # Of the newest batch, in the means of squared gradients.
_DAMPING = 0.01  # Of the layer's mean, so that an idle row or column is not magnified.


def _bits(scores: Tensor, threshold: Tensor, like: Tensor) -> Tensor:
    """1 where a weight stays visible, and 0 where it is hidden."""
    return torch.le(scores.detach(), threshold, out=torch.empty_like(like))


class _MaskedLinear(torch.autograd.Function):
    """A linear layer that masks its weights in each pass, and keeps no copy between."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Any, scores: Tensor, threshold: Tensor, base: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x, scores, threshold, base)
        return F.linear(x, _bits(scores, threshold, base).mul_(base), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, scores, threshold, base = ctx.saved_tensors
        of_x = of_bias = None
        if ctx.needs_input_grad[0]:
            of_x = gradient @ _bits(scores, threshold, base).mul_(base).to(gradient)
        if ctx.needs_input_grad[1]:
            of_bias = gradient.sum(0)
        of_scores = (gradient.T @ x.to(gradient)).to(scores).mul_(base)
        return of_x, of_bias, of_scores, None, None


@dataclass(frozen=True)
class _ScoredMask(TaskWeights):
    """The mask in training, whose gradient passes straight through to the scores."""

    scores: Tensor
    threshold: Tensor

    def compose(self, shared: Tensor) -> Tensor:
        bits = _bits(self.scores, self.threshold, shared)
        return shared * straight_through(bits, self.scores)

    def linear(
        self, x: Tensor, shared: Tensor, bias: Tensor | None, transposed: bool
    ) -> Tensor:
        scores, base = (
            (self.scores.T, shared.T) if transposed else (self.scores, shared)
        )
        rows = x.reshape(-1, x.shape[-1])
        output = _MaskedLinear.apply(rows, bias, scores, self.threshold, base)
        return output.view(*x.shape[:-1], len(base))


class _RowColumnScaler:
    """Normalises one layer's gradients by row and by column, as Adafactor does.

    Without that, a few very sensitive channels lose all their weights. Normalising each
    weight alone, as Adam does, spends the budget on weights too small to matter.
    """

    def __init__(self) -> None:
        self.rows: Tensor | None = None
        self.columns: Tensor | None = None

    def ascend(self, scores: Tensor, lr: float, batch_weight: float) -> None:
        """Add the normalised gradient of ``scores`` to them."""
        assert scores.grad is not None
        gradient = scores.grad.view(len(scores), -1)
        rows, columns = self._mean_squares(gradient)
        if self.rows is not None and self.columns is not None:
            rows = self.rows.lerp_(rows, batch_weight)
            columns = self.columns.lerp_(columns, batch_weight)
        self.rows, self.columns, mean = rows, columns, rows.mean() + 1e-30
        gradient.mul_((rows + _DAMPING * mean).rsqrt())
        by_column = (columns / mean + _DAMPING).rsqrt()
        scores.view_as(gradient).addcmul_(gradient, by_column, value=lr)

    @staticmethod
    def _mean_squares(gradient: Tensor) -> tuple[Tensor, Tensor]:
        squares = gradient.square()
        return squares.mean(1, keepdim=True), squares.mean(0, keepdim=True)


class _GraftGate(Gate):
    """Trains the scores and the head, and keeps the epoch that validates best.

    :ivar share: The share of the weights that the task may hide.
    :ivar growth: The part of that share by which the mask grows in a step.
    :ivar patience: The epochs without a gain that end training. ``None`` keeps all.
    """

    threshold: Tensor
    # An online task has no validation, so it has no best epoch to store.
    stored_attributes: ClassVar = {
        "share": "share",
        "pace": "growth",
        "rate": "head_lr",
        "steps": "steps",
    }

    def __init__(
        self,
        trial: Trial,
        fit: HeadFit | None,
        share: float,
        patience: int | None,
        target_modules: TargetModules = None,
    ):
        super().__init__()
        self.share, self.patience = share, patience
        ramp = _FULL_MASK_AT * trial.steps * trial.epochs
        self.growth = 1 / min(ramp, 1 / _MOST_GROWTH)
        chosen = trial.matrices(target_modules)
        self.names = chosen if share else []
        weights = [trial.layers[name].values for name in self.names]
        self.scores = nn.ParameterList(
            torch.zeros(w.shape, device=w.device) for w in weights
        )
        self.done = fit is not None and not weights
        self.scalers = [_RowColumnScaler() for _ in weights]
        self.head, self.head_lr = trial.head_parameters, 0.0
        self.register_buffer(
            "threshold", [*self.head, *weights][0].new_zeros(()).float()
        )
        if self.head:
            size = self.head[0].detach().float().square().mean().sqrt()
            self.head_lr = float(size) * (_FITTED_HEAD_LR if fit else _NEW_HEAD_LR)
            self.optimizer = torch.optim.Adam(self.head, self.head_lr)
        self.scales = _OUTPUT_SCALES if trial.linear_head is not None else (1.0,)
        self.steps = self.waited = 0
        self.best_loss = self.to_beat = math.inf
        self.best_bits: dict[str, Tensor] = {}
        self.best_head = [p.detach().clone() for p in self.head]

    def task_weights(self) -> Mapping[str, TaskWeights]:
        if not self.training and self.patience:  # It is settling.
            return {name: Mask(bits) for name, bits in self.best_bits.items()}
        pairs = zip(self.names, self.scores, strict=True)
        if torch.is_grad_enabled():
            return {name: _ScoredMask(scores, self.threshold) for name, scores in pairs}
        return {name: Mask(scores <= self.threshold) for name, scores in pairs}

    def step(self, layers: Mapping[str, Layer], step: Step) -> None:
        # An epoch's last batch may hold a few samples, whose gradient is mostly noise.
        lr = (1 - step.progress * self.steps / (self.steps + 1)) * step.fullness
        batch_weight = max(_LEAST_BATCH_WEIGHT, 1 / (self.steps + 1)) * step.fullness
        if self.optimizer is not None:
            self.optimizer.param_groups[0]["lr"] = self.head_lr * lr
        super().step(layers, step)  # It leaves the user's optimizer no gradient.
        self.steps += 1
        if any(scores.grad is not None for scores in self.scores):
            for scores, scaler in zip(self.scores, self.scalers, strict=True):
                if scores.grad is not None:
                    scaler.ascend(scores, lr, batch_weight)
            self.zero_grad()
            self._move_threshold()

    def _move_threshold(self) -> None:
        many = sum(scores.numel() for scores in self.scores) > _RANKS_ALL_UP_TO
        stride = _RANKING_STRIDE if many else 1
        sample = torch.cat([scores.view(-1)[::stride] for scores in self.scores])
        hidden = len(sample) * self.share * min(self.steps * self.growth, 1)
        self.threshold.copy_(kth_largest(sample, int(hidden) + 1).clamp(min=0))

    def keep_if_best(self, losses: Sequence[float]) -> None:
        """Keep the present state if a loss at one of ``scales`` is the lowest yet."""
        loss, scale = min(zip(losses, self.scales, strict=True))
        self.waited = 0 if loss < self.to_beat else self.waited + 1
        if self.steps or self.patience == 1:  # A hard task may get worse before better.
            self.to_beat = min(loss, self.to_beat)
        if loss < self.best_loss:
            self.best_loss = loss
            self.best_head = [scale * p.detach() for p in self.head]
            pairs = zip(self.names, self.scores, strict=True) if self.steps else ()
            seen = {name: scores.detach() <= self.threshold for name, scores in pairs}
            self.best_bits = {name: b for name, b in seen.items() if not b.all()}
        self.done |= self.waited == self.patience

    def end_epoch(self, layers: Mapping[str, Layer], trial: Trial) -> None:
        if self.patience:
            self.keep_if_best(trial.losses(self.scales))

    def settle(self, layers: Mapping[str, Layer]) -> None:
        if self.patience and self.best_loss < math.inf:
            for parameter, best in zip(self.head, self.best_head, strict=True):
                parameter.copy_(best)
        for scores in self.scores:
            scores.data = scores.new_empty(0)  # The last step's graph still holds them.


class Grafting(ReuseAll, stored_name="Grafting"):
    """Fits the head to the base's features, and then learns which weights to hide.

    That head is from ridge regression or class statistics, whichever validates better.
    A weight's score adds up how much the loss would fall without it, and the
    weights with the highest scores are hidden. The more samples the fitted head gets
    wrong, the more weights a task may hide. Held-out samples choose the best epoch, and
    if none improves on the fitted head, no weight is hidden.

    :param budget: The share of the weights that the hardest task may hide.
    :param target_modules: The only layers in which it may hide any.
    """

    holds_out = True

    def __init__(self, budget: float = 0.015, target_modules: TargetModules = None):
        raise_any(check_number("budget", budget, "[0, 0.5]"))
        self.budget, self.target_modules = budget, target_modules
        # What the head gets from the unmasked base, and the targets.
        self._unmasked: tuple[Tensor, Tensor] | None = None
        # Whether the head from class statistics beats ridge. ``None`` asks validation.
        self._by_statistics: bool | None = False

    def _fit(
        self, trial: Trial, features: Tensor, y: Tensor, held: Any = None
    ) -> HeadFit | None:
        assert trial.head is not None
        fit = fit_head(trial.head, features, y, trial.objective, trial.classes)
        if fit is not None and self._by_statistics is not False:
            other = fit_class_head(
                fit,
                features,
                cast(Tensor, trial.objective.classes(y)),
                trial.head.bias is not None,
            )
            if self._by_statistics is None:  # The last fit reads the held-out ones too.
                x, truth = held
                outputs = [
                    F.linear(x, h.weight.to(x), h.bias.to(x)) for h in (other, fit)
                ]
                first, second = (trial.loss(output, truth) for output in outputs)
                self._by_statistics = first < second
            fit = other if self._by_statistics else fit
        if fit is not None:
            fit.write(trial.head)
        return fit

    def _share(self, trial: Trial, error: float) -> float:
        """The share of the weights that a task with this closed-form error may hide."""
        if error <= _SOLVED:
            return 0.0
        need = math.sqrt(error * trial.samples / _HARDEST)
        reachable = _MOST_GROWTH * _FULL_MASK_AT * trial.steps * trial.epochs
        names = trial.matrices(self.target_modules)
        count = sum(trial.layers[name].values.numel() for name in names)
        most = 1 if trial.classes else _MOST_WITHOUT_HEAD / max(count, 1)
        return self.budget * min(need, reachable, most, 1)

    def _patience(self, trial: Trial, error: float) -> int | None:
        """The epochs without a better validation loss after which training ends.

        A deep network's loss rises for the mask's first steps, so one short epoch
        proves nothing.
        """
        return 1 if error <= _EASY and trial.steps >= FEW_STEPS else 2

    def gate(self, trial: Trial) -> Gate | None:
        if not trial.classes and not self.budget:
            reason = (
                "a task of a language model has no head, and so would learn nothing"
            )
            raise refusal("budget", reason, "give more than 0")
        if trial.classes and not trial.head_parameters:
            reason = "its head is frozen, or tied to another layer"
            raise refusal("model", reason, "give it a trainable head of its own")
        fit, self._unmasked, self._by_statistics = None, None, False
        if trial.streaming:  # Its first samples say too little to stop or validate by.
            if trial.head is not None:
                fit = self._fit(trial, *trial.head_inputs())
            error = max(fit.error if fit else 1.0, _EASY)
            return _GraftGate(
                trial, fit, self._share(trial, error), None, self.target_modules
            )
        if trial.head is not None:
            rest, held = (trial.head_inputs(_FIT_SAMPLES, h) for h in (False, True))
            features, y = map(torch.cat, zip(held, rest, strict=True))
            self._unmasked = features, y
            if trial.objective.classes(y) is not None:
                self._by_statistics = None
            fit = self._fit(trial, *rest, held)
        error = fit.error if fit else 1.0
        share, patience = self._share(trial, error), self._patience(trial, error)
        gate = _GraftGate(trial, fit, share, patience, self.target_modules)
        if fit and trial.head is not None:
            output = trial.head(held[0]).detach()
            gate.keep_if_best([trial.loss(output * s, held[1]) for s in gate.scales])
            gate.best_loss -= _MARGIN * abs(gate.best_loss)
        return gate

    def finish(self, trial: Trial) -> None:
        """Fit the head again, now also on the samples that were held out."""
        unmasked, self._unmasked = self._unmasked, None
        if trial.head is None:
            return
        if unmasked and not any(layer.changes for layer in trial.layers.values()):
            self._fit(trial, *unmasked)
        elif trial.has_usual_criterion:
            features, y = trial.head_inputs(_FIT_SAMPLES)
            fit = fit_head(trial.head, features, y, trial.objective, trial.classes)
            if fit is not None:
                fit.averaged(trial.head, features, trial.classes).write(trial.head)
