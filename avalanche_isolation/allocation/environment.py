"""GRAPA's search for a pruning rate, as a gymnasium environment."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from avalanche_isolation.subnets.active.trial import Trial
from avalanche_isolation.subnets.records import Probe

#: The reward, as its source has it: the share of the unpruned accuracy below which a
#: step is punished, and the exponents of that share and of the pruning rate.
ETA, ALPHA, BETA = 0.6, 5.0, 1.5
#: The numbers in an observation: a pruning rate, an accuracy and three descriptors.
OBSERVED = 5

_LOWEST_RATE, _HIGHEST_RATE = 0.01, 0.99  # An action must keep some and prune some.
# The source allows 20 steps and an early exit. Ours waits for four steps without a
# better reward, but takes six at least, since one lucky step says little.
_MIN_STEPS, _MAX_STEPS, _PATIENCE = 6, 20, 4
_DESCRIBED_SAMPLES = 256  # The descriptors' cost grows with the cube of this.
_MOST_CLASSES_LOG = 3  # The descriptor of the number of classes is 1 at a thousand.


def sample_complexity(inputs: Tensor) -> float:
    """The effective rank of the inputs, over the highest that they could have.

    The effective rank is the exponential of the singular values' entropy.
    """
    centred = (inputs - inputs.mean(0)).double()
    values = torch.linalg.eigvalsh(centred @ centred.T).clamp(min=0).sqrt()
    if not values.sum() > 0:
        return 0.0
    rank = math.exp(torch.special.entr(values / values.sum()).sum())
    return min(rank / min(len(inputs) - 1, inputs.shape[1]), 1.0)


def separability(features: Tensor, y: Tensor) -> float:
    """The share of the features' variance that lies between the classes."""
    centred = features - features.mean(0)
    total = float(centred.square().sum())
    groups = [centred[y == value] for value in y.unique()]
    between = sum(len(g) * float(g.mean(0).square().sum()) for g in groups)
    return min(between / total, 1.0) if total > 0 else 0.0


def describe(trial: Trial) -> tuple[float, float, float]:
    """The number of classes, sample complexity and separability, each in [0, 1].

    Separability is 0 under an objective that gives a sample no single class.
    """
    *numbers, targets = trial.features(_DESCRIBED_SAMPLES)
    inputs, features = (each.cpu().double().nan_to_num(0, 0, 0) for each in numbers)
    y = trial.objective.classes(targets.cpu())
    classes = min(math.log10(len(trial.classes)) / _MOST_CLASSES_LOG, 1.0)
    separable = 0.0 if y is None else separability(features, y)
    return classes, sample_complexity(inputs), separable


class PruningEnv(gymnasium.Env[np.ndarray, np.ndarray]):
    r"""An action is a pruning rate :math:`\rho`; a step measures what it costs.

    With :math:`\delta` the accuracy over ``base_accuracy``, the reward is -1 if
    :math:`\delta < 0.6` and :math:`\delta^\alpha \rho^\beta` otherwise. The observation
    is the previous rate, the previous accuracy and the ``descriptors``. An episode
    takes 6 to 20 steps, and ends after 4 without a better reward. Rates are clipped to
    between 0.01 and 0.99.

    :param evaluate: Gives the accuracy, from 0 to 1, after pruning at a rate.
    :param base_accuracy: The accuracy before pruning.
    :param descriptors: The number of classes, sample complexity and separability,
        each scaled to [0, 1]. GRAPA's sample complexity is the normalised effective
        rank of the inputs. Its separability is the between-class share of the variance
        of the unpruned task's features.
    :param min_rate: Lower actions are raised to this, for the budget.
    :ivar probes: The steps of the present episode.
    """

    def __init__(
        self,
        evaluate: Callable[[float], float],
        base_accuracy: float,
        descriptors: Sequence[float] = (0.0, 0.0, 0.0),
        *,
        alpha: float = ALPHA,
        beta: float = BETA,
        min_rate: float = 0.0,
    ):
        self.observation_space = gymnasium.spaces.Box(0, 1, (OBSERVED,), np.float32)
        self.action_space = gymnasium.spaces.Box(0, 1, (1,), np.float32)
        self.evaluate, self.base_accuracy = evaluate, base_accuracy
        self.descriptors = tuple(descriptors)
        self.alpha, self.beta, self.min_rate = alpha, beta, min_rate
        self.probes: list[Probe] = []

    def retention(self, accuracy: float) -> float:
        r""":math:`\delta` for an accuracy. It is 1 if there was none to lose."""
        return accuracy / self.base_accuracy if self.base_accuracy > 0 else 1.0

    def _observe(self, rate: float, accuracy: float) -> np.ndarray:
        return np.array([rate, accuracy, *self.descriptors], np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.probes = []
        return self._observe(0.0, self.base_accuracy), {}

    def step(
        self, action: np.ndarray
    ) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        rate = max(min(float(action[0]), _HIGHEST_RATE), _LOWEST_RATE, self.min_rate)
        accuracy = self.evaluate(rate)
        delta = self.retention(accuracy)
        reward = -1.0 if delta < ETA else delta**self.alpha * rate**self.beta
        self.probes.append(Probe(rate, accuracy, reward))
        steps = len(self.probes)
        best = int(np.argmax([probe.reward for probe in self.probes]))
        stalled = steps >= _MIN_STEPS and steps - 1 - best >= _PATIENCE
        observation = self._observe(rate, accuracy)
        return observation, reward, stalled, steps >= _MAX_STEPS, {"retention": delta}
