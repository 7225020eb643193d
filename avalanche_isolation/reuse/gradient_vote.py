"""GRAPA's reuse: a vote on whether two tasks' gradients agree."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from avalanche_isolation._errors import check_count, raise_any
from avalanche_isolation.reuse.base import ReuseAll, spread_by_owner, sum_by_owner
from avalanche_isolation.subnets.active.layers import Layer
from avalanche_isolation.subnets.active.trial import Trial
from avalanche_isolation.subnets.records import Vote


class GradientVote(ReuseAll, stored_name="GradientVote"):
    """Reuses what an older task owns in a layer if their gradients mostly agree.

    Each task stores its mean training gradient on the weights that it owns. A new task
    trains a scratch copy with all frozen weights visible. It reuses a pair of older
    task and layer if the cosine between its mean gradient and the stored one is
    positive in more than half of the epochs. A zero gradient votes no.

    :param epochs: The length of the vote.
    """

    def __init__(self, epochs: int = 3):
        raise_any(check_count("epochs", epochs))
        self.epochs = epochs
        # An entry has one owner, so one tensor a layer holds every task's gradient.
        self._gradients: dict[str, Tensor] = {}

    def _stored_gradient(self, layer: Layer) -> Tensor:
        stored = self._gradients.get(layer.name)
        like = layer.values
        return torch.zeros_like(like) if stored is None else stored.to(like)

    def _cosines(self, layer: Layer, gradient: Tensor, owners: int) -> Tensor:
        # At their own scale, the squares of tiny gradients do not underflow.
        old, new = (
            g.float() / g.abs().max() for g in (self._stored_gradient(layer), gradient)
        )
        dot, old_size, new_size = (
            sum_by_owner(layer, a * b, owners)
            for a, b in ((old, new), (old, old), (new, new))
        )
        return (dot / (old_size.sqrt() * new_size.sqrt())).nan_to_num(0, 0, 0)

    def select(self, trial: Trial) -> Mapping[str, Tensor]:
        if not self._gradients:
            warnings.warn(
                "The older tasks' gradients are not stored, so every vote is no. To go "
                "on with a saved GRAPA run, use strategy.save and strategy.restore.",
                stacklevel=2,
            )
        owners = trial.subnetwork
        history: dict[str, list[Tensor]] = {name: [] for name in trial.layers}

        def watch(gradients: dict[str, Tensor]) -> None:
            for name, layer in trial.layers.items():
                history[name].append(self._cosines(layer, gradients[name], owners))

        trial.reuse(super().select(trial))
        trial.fit(self.epochs, watch)
        masks = {}
        for name, layer in trial.layers.items():
            cosines = torch.stack(history[name], 1).cpu()
            reused = (cosines > 0).sum(1) > self.epochs / 2
            masks[name] = spread_by_owner(layer, reused)
            trial.record.votes += [
                Vote(owner, name, tuple(cosines[owner].tolist()), bool(reused[owner]))
                for owner in layer.owner[~layer.free].unique().tolist()
            ]
        return masks

    def finish(self, trial: Trial) -> None:
        gradients = trial.gradients()
        self._gradients = {
            name: gradients.pop(name).where(a.keep & a.free, self._stored_gradient(a))
            for name, a in trial.layers.items()
        }

    def state_dict(self) -> dict[str, Any]:
        return dict(self._gradients)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._gradients = dict(state)
