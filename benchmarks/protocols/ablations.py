"""GRAPAPlus with one idea left out or added, for the protocols of its ablations."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from statistics import fmean
from typing import Any

from avalanche_isolation import GRAPA
from avalanche_isolation.allocation import GradualPruning, gradual
from avalanche_isolation.allocation.private_layers import PrivateLayers
from avalanche_isolation.reuse import LearnedReuse, ReuseAll
from avalanche_isolation.subnets import Gate, Layer, Step, Trial

# The rule of release 0.1.0. A task claims 0.4 to 3 parts, by its error as a share of
# guessing's, from 5% of the run until pruning. Later tasks are taken to have 0.35.
_LEAST_CLAIM, _CLAIM_BY_ERROR, _USUAL_ERROR, _MEASURES_FROM = 0.4, 2.6, 0.35, 0.05


class NoTinyLayers(GradualPruning):
    """Every layer is pruned and shared."""

    _tiny: Any = staticmethod(lambda trial, allowance: PrivateLayers(trial, 0))


class OneRate(GradualPruning):
    """Every layer keeps the same share of its free weights."""

    @staticmethod
    def _spread(free: Mapping[str, int], total: float, most: float) -> dict[str, int]:
        return {name: int(n * total / sum(free.values())) for name, n in free.items()}


class _ErrorGate(gradual._PruningGate):
    def __init__(self, policy: GradualPruning, trial: Trial):
        super().__init__(policy, trial)
        self.guessing = 1 - trial.objective.chance(len(trial.classes))
        self.errors: list[float] = []

    def step(self, layers: Mapping[str, Layer], step: Step) -> None:
        if _MEASURES_FROM <= step.progress < gradual._PRUNES_FROM:
            self.errors.append(float(step.error()))
            claim = _LEAST_CLAIM + _CLAIM_BY_ERROR * min(
                fmean(self.errors) / self.guessing, 1
            )
            others = (1 / self.share - 1) * (
                _LEAST_CLAIM + _CLAIM_BY_ERROR * _USUAL_ERROR
            )
            self.targets = self._plan(claim / (claim + others))
        super().step(layers, step)


class ShareByError(GradualPruning):
    """A task's share grows with its early training error, as in release 0.1.0."""

    def gate(self, trial: Trial) -> Gate:
        return _ErrorGate(self, trial)


class _OneShotGate(gradual._PruningGate):
    def _prune(self, layers: Mapping[str, Layer], progress: float) -> None:
        """Wait for ``settle``."""

    def settle(self, layers: Mapping[str, Layer]) -> None:
        super()._prune(layers, 1)
        super().settle(layers)


class OneShot(GradualPruning):
    """Prunes once, and retrains for a third of the epochs, as GRAPA does."""

    retraining = 1 / 3

    def gate(self, trial: Trial) -> Gate:
        return _OneShotGate(self, trial)


_REUSE = partial(LearnedReuse, warm_start=False)
_POLICIES = {
    "reuse all": (ReuseAll, GradualPruning),
    "no private layers": (_REUSE, NoTinyLayers),
    "one rate": (_REUSE, OneRate),
    "prune once": (_REUSE, OneShot),
    "warm start": (LearnedReuse, GradualPruning),
    "share by error": (_REUSE, ShareByError),
}


def plus(*, change: str, **kwargs: Any) -> GRAPA:
    """The core's two-policy strategy, with GRAPAPlus's policies but for one change."""
    reuse, allocation = _POLICIES[change]
    return GRAPA(reuse=reuse(), allocation=allocation(), **kwargs)
