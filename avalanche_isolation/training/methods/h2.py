"""Helpful or Harmful (Jin and Kim, ECCV 2022)."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from avalanche_isolation.reuse.base import ReuseAll, spread_by_owner, sum_by_owner
from avalanche_isolation.subnets import Gate, Layer, Trial
from avalanche_isolation.subnets.batches import select
from avalanche_isolation.training.methods.packnet import IsolatedPackNet

_SCORE_BATCHES, _SCORE_LR = 30, 0.1  # Enough for the blocks' keep scores to settle.
# As in the authors' code: the samples of an epoch's Fisher information, and how much of
# it earns a weight a vote.
_FISHER_SAMPLES, _LEAST_INFORMATION = 30, 0.01


def _block_scores(trial: Trial) -> dict[str, Tensor]:
    """A keep score in (0, 1) for each older task's block of each layer.

    To first order, a block that is kept to the degree k changes the loss by k times
    the sum of w * dL/dw over it. The scores descend that, through a Gumbel-softmax.
    """
    layers, owners = trial.layers, trial.subnetwork
    device = next(iter(layers.values())).values.device
    logits = torch.zeros(len(layers), owners, 2, device=device, requires_grad=True)
    optimizer = torch.optim.Adam([logits], lr=_SCORE_LR)
    for batch in itertools.islice(trial.batches(), _SCORE_BATCHES):
        gradients = trial.gradients([batch])
        products = ((a, a.values * gradients[name]) for name, a in layers.items())
        sensitivity = torch.stack([sum_by_owner(*pair, owners) for pair in products])
        optimizer.zero_grad()
        (F.gumbel_softmax(logits)[..., 0] * sensitivity).sum().backward()
        optimizer.step()
    return dict(zip(layers, logits.detach().softmax(2)[..., 0], strict=True))


def _fisher(trial: Trial) -> dict[str, Tensor]:
    """The sum of squared gradients of single samples."""
    rows = (
        (select(x, slice(i, i + 1)), y[i : i + 1])
        for x, y in trial.batches()
        for i in range(len(y))
    )
    fisher = {name: torch.zeros_like(a.values) for name, a in trial.layers.items()}
    for row in itertools.islice(rows, _FISHER_SAMPLES):
        for name, gradient in trial.gradients([row], training=False).items():
            fisher[name] += gradient.square()
    return fisher


class _FisherGate(Gate):
    stored_attributes: ClassVar = {key: key for key in ("scores", "votes", "epochs")}

    def __init__(self, scores: Mapping[str, Tensor]):
        super().__init__()
        self.scores = scores
        self.votes = {name: torch.zeros_like(score) for name, score in scores.items()}
        self.epochs = 0

    def end_epoch(self, layers: Mapping[str, Layer], trial: Trial) -> None:
        self.epochs += 1
        for name, fisher in _fisher(trial).items():
            information = self.scores[name] * fisher / fisher.std(correction=0)
            self.votes[name] += information > _LEAST_INFORMATION
            layers[name].set_reuse(self.votes[name] > self.epochs / 3)


class FisherVote(ReuseAll, stored_name="FisherVote"):
    """Keeps a frozen weight visible while it has votes in over a third of the epochs.

    After each epoch a weight gets a vote if its block's keep score times its Fisher
    information, over the layer's standard deviation of that, exceeds 0.01.
    """

    def gate(self, trial: Trial) -> Gate | None:
        if not any(layer.reuses for layer in trial.layers.values()):
            return None
        trial.fit(1)  # Sensitivities through an untrained head are noise.
        scores, layers = _block_scores(trial), trial.layers.items()
        return _FisherGate({n: spread_by_owner(a, scores[n]) for n, a in layers})


class H2(IsolatedPackNet):
    """Helpful or Harmful: a task reuses frozen weights of high Fisher information.

    That follows the official code; the note on GRAPA says low information. A task first
    learns a keep score for each older task's block of a layer, through a Gumbel-softmax
    on the sensitivity, which is the sum of each weight times its gradient. After each
    epoch it estimates the Fisher information ``F`` on 30 samples, and a weight gets a
    vote if ``score * F / std(F) > 0.01``. A weight stays visible while it has votes in
    more than a third of the epochs.

    Two decisions are ours. The scores are learned for 30 batches, on a copy that has
    trained for one epoch, and the votes end at pruning.

    The options are those of :class:`IsolatedPackNet`.
    """

    _reuse = FisherVote
