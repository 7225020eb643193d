"""GRAPAPlus with one idea left out, for the protocols of its ablations."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from avalanche_isolation import GRAPA
from avalanche_isolation.allocation import GradualPruning, gradual
from avalanche_isolation.allocation.private_layers import PrivateLayers
from avalanche_isolation.reuse import LearnedReuse, ReuseAll
from avalanche_isolation.subnets import Gate, Layer, Trial


class NoTinyLayers(GradualPruning):
    """Every layer is pruned and shared."""

    _tiny: Any = staticmethod(lambda trial, allowance: PrivateLayers(trial, 0))


class OneRate(GradualPruning):
    """Every layer keeps the same share of its free weights."""

    @staticmethod
    def _spread(free: Mapping[str, int], total: float, most: float) -> dict[str, int]:
        return {name: int(n * total / sum(free.values())) for name, n in free.items()}


class EqualClaims(GradualPruning):
    """A task's share does not depend on its error."""

    def _share(self, index: int, error: float) -> float:
        return super()._share(index, gradual._USUAL_ERROR)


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
    "learned reuse": (ReuseAll, GradualPruning),
    "random start": (LearnedReuse, GradualPruning),
    "tiny layers": (_REUSE, NoTinyLayers),
    "rates per layer": (_REUSE, OneRate),
    "share by error": (_REUSE, EqualClaims),
    "gradual pruning": (_REUSE, OneShot),
}


def plus(*, without: str, **kwargs: Any) -> GRAPA:
    """The core's two-policy strategy, with GRAPAPlus's policies but for one idea."""
    reuse, allocation = _POLICIES[without]
    return GRAPA(reuse=reuse(), allocation=allocation(), **kwargs)
