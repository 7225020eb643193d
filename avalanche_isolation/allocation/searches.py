"""Policies that try pruning rates on copies of the task and take the best."""

from __future__ import annotations

import copy
import warnings
from typing import Any

import numpy as np
import torch

from avalanche_isolation._errors import check_number, raise_any
from avalanche_isolation.allocation.a2c import A2CAgent
from avalanche_isolation.allocation.base import SparingSmallLayers
from avalanche_isolation.allocation.environment import (
    ALPHA,
    BETA,
    ETA,
    PruningEnv,
    describe,
)
from avalanche_isolation.subnets.active.trial import Trial
from avalanche_isolation.subnets.randomness import seeded
from avalanche_isolation.subnets.records import Probe

_PROBE_EPOCHS = 0.25  # Of retraining, so that the longest search costs five epochs.
_HALVINGS = 6  # They find a rate to within 1/64.


class _Search(SparingSmallLayers):
    holds_out = True

    def __init__(
        self, *, min_retention: float = ETA, alpha: float = ALPHA, beta: float = BETA
    ):
        raise_any(
            check_number("min_retention", min_retention, "[0, 1]"),
            check_number("alpha", alpha, "[0, 100]"),
            check_number("beta", beta, "[0, 100]"),
        )
        self.min_retention, self.alpha, self.beta = min_retention, alpha, beta

    def _explore(self, env: PruningEnv) -> None:
        raise NotImplementedError

    def _merit(self, probe: Probe) -> float:
        return probe.reward

    def choose(self, trial: Trial) -> float:
        seed = torch.initial_seed()

        def evaluate(rate: float) -> float:
            # Every probe gets the same batches, so that only the rate differs.
            with seeded(seed, "probe"):
                probe = trial.copy()
                probe.prune(rate)
                probe.fit(_PROBE_EPOCHS)
                return probe.score()

        unpruned = trial.score()
        options = {"alpha": self.alpha, "beta": self.beta, "min_rate": trial.min_rate}
        env = PruningEnv(evaluate, unpruned, describe(trial), **options)
        self._explore(env)
        trial.record.base_accuracy = unpruned
        trial.record.probes += env.probes
        least = self.min_retention
        if good := [p for p in env.probes if env.retention(p.accuracy) >= least]:
            return max(good, key=self._merit).rate
        best = max(env.probes, key=lambda probe: probe.accuracy)
        warnings.warn(
            f"No pruning rate kept {self.min_retention:.0%} of the score of "
            f"subnetwork {trial.subnetwork}. The most accurate, {best.rate:.2f}, kept "
            f"{env.retention(best.accuracy):.0%}. Raise the budget, if any.",
            stacklevel=2,
        )
        return best.rate


class A2CSearch(_Search, stored_name="A2CSearch"):
    r"""GRAPA's allocation: an A2C agent, kept from task to task, proposes rates.

    The best-rewarded step that keeps ``min_retention`` of the unpruned held-out
    accuracy wins. If none does, the most accurate one is taken, with a warning.

    :param alpha: The exponent of the retained accuracy in the reward.
    :param beta: The exponent of the rate in the reward.
    """

    agent: A2CAgent | None = None

    def _explore(self, env: PruningEnv) -> None:
        if self.agent is None:  # Built here, it draws on the search's random stream.
            self.agent = A2CAgent()
        self.agent.run_episode(env)

    def state_dict(self) -> dict[str, Any]:
        if self.agent is None:
            return {}
        agent, optimizer = self.agent.state_dict(), self.agent.optimizer.state_dict()
        return copy.deepcopy({"agent": agent, "optimizer": optimizer})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.agent = None
        if state:
            with seeded("agent"):
                self.agent = A2CAgent()
            self.agent.load_state_dict(state["agent"])
            self.agent.optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))


class RandomSearch(_Search, stored_name="RandomSearch"):
    """A control for :class:`A2CSearch`: uniform rates, under the same stopping rule."""

    def _explore(self, env: PruningEnv) -> None:
        env.reset()
        while not any(env.step(torch.rand(1).numpy())[2:4]):
            pass


class Bisection(_Search, stored_name="Bisection"):
    """Searches by bisection, in six steps, for the highest rate that keeps the score.

    :param min_retention: The share of the held-out score before pruning that must be
        kept. Only this limits the rate, so its default is far above that of
        :class:`A2CSearch`.
    """

    def __init__(self, *, min_retention: float = 0.95):
        super().__init__(min_retention=min_retention)

    def _merit(self, probe: Probe) -> float:
        return probe.rate

    def _explore(self, env: PruningEnv) -> None:
        env.reset()
        low, high = env.min_rate, 1.0
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            keeps = env.step(np.array([middle]))[4]["retention"] >= self.min_retention
            low, high = (middle, high) if keeps else (low, middle)
