"""What the search knows of a task before its first step. Each value is in [0, 1]."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from avalanche_isolation.subnets.active.trial import Trial

_SAMPLES = 256  # About so many held-out samples are read.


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
    """The number of classes (1 at a thousand), sample complexity and separability.

    Separability is 0 under an objective that gives a sample no single class.
    """
    *numbers, targets = trial.features(_SAMPLES)
    inputs, features = (each.cpu().double().nan_to_num(0, 0, 0) for each in numbers)
    y = trial.objective.classes(targets.cpu())
    classes = min(math.log10(len(trial.classes)) / 3, 1.0)
    return (
        classes,
        sample_complexity(inputs),
        0.0 if y is None else separability(features, y),
    )
