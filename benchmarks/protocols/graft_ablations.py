"""Graft with one idea left out, for graft-ablations.toml."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from avalanche_isolation.allocation import FrozenBase
from avalanche_isolation.reuse import Grafting, grafting
from avalanche_isolation.subnets import Gate, Trial
from avalanche_isolation.training import IsolatingStrategy, IsolationPlugin


class RandomHead(Grafting):
    """The head starts at random, and is only fitted at the end."""

    def gate(self, trial: Trial) -> Gate | None:
        drawn = [parameter.detach().clone() for parameter in trial.head_parameters]
        gate: Any = super().gate(trial)
        for parameter, values in zip(trial.head_parameters, drawn, strict=True):
            parameter.data.copy_(values)
        return grafting._GraftGate(trial, None, gate.share, gate.patience)


class NoFinalFit(Grafting):
    """The head stays as training left it."""

    def finish(self, trial: Trial) -> None:
        pass


class WholeBudget(Grafting):
    """Every task hides as many weights as the hardest one may."""

    def _share(self, trial: Trial, error: float) -> float:
        return self.budget


class NoValidation(Grafting):
    """Every task trains for all epochs, and keeps the last."""

    def _patience(self, trial: Trial, error: float) -> int | None:
        return None


class _ByLayer(grafting._RowColumnScaler):
    @staticmethod
    def _mean_squares(gradient: Tensor) -> tuple[Tensor, Tensor]:
        mean = gradient.square().mean().view(1, 1)
        return mean, mean.clone()


class NormalisedByLayer(Grafting):
    """Gradients are normalised for each layer, and not by row and column."""

    def gate(self, trial: Trial) -> Gate | None:
        gate: Any = super().gate(trial)
        gate.scalers = [_ByLayer() for _ in gate.scalers]
        return gate


_POLICIES = {
    "closed-form start": RandomHead,
    "final fit": NoFinalFit,
    "share by difficulty": WholeBudget,
    "validation": NoValidation,
    "row and column norms": NormalisedByLayer,
}


def graft(*, without: str, **options: Any) -> IsolatingStrategy:
    """Graft, but for one idea."""
    plugin = IsolationPlugin(
        reuse=_POLICIES[without](), allocation=FrozenBase(norms=True)
    )
    return IsolatingStrategy(isolation=plugin, **options)
