"""Finding out, before any training, whether one of Avalanche's strategies can run."""

from __future__ import annotations

import copy
import functools
import importlib.util
import warnings
from typing import Any

from avalanche.training.templates import SupervisedTemplate

from avalanche_isolation._errors import refusal

_OWN_NETWORK = "it downloads a network of its own", "use another method"
_CANNOT_RUN = {
    "AR1": _OWN_NETWORK,
    "LearningToPrompt": _OWN_NETWORK,
    "JointTraining": (
        "it trains once, and a study trains experience by experience",
        'use "avalanche.training:Cumulative", which ends by training on all the data',
    ),
}


def stock_name(factory: Any) -> str | None:
    """The name of the strategy of Avalanche that ``factory`` is, if it is one."""
    while isinstance(factory, functools.partial):
        factory = factory.func
    stock = getattr(factory, "__module__", "").startswith("avalanche.")
    return factory.__name__ if stock else None


def check_stock(name: str, scenario: str) -> None:
    """Refuse what must not be constructed, or what a failed step explains poorly."""
    if name in _CANNOT_RUN:
        raise refusal(name, *_CANNOT_RUN[name])
    if name == "DER" and scenario == "task":
        reason = "it stores logits without task labels, so it cannot have a head a task"
        raise refusal(name, reason, 'give the stream scenario = "class" or "domain"')
    if name == "GEM" and importlib.util.find_spec("quadprog") is None:
        raise refusal(name, "its solver is not installed", "pip install quadprog")


def try_a_few_steps(strategy: SupervisedTemplate, benchmark: Any) -> None:
    """Train and evaluate on two batches of each of the first two experiences.

    Many strategies accept any network and stream, and fail in the second experience.
    """
    size = 2 * strategy.train_mb_size
    try:
        # Avalanche switches its own warnings back on, so a filter would not do.
        with warnings.catch_warnings(record=True):
            warnings.simplefilter("ignore")
            for experience in benchmark.train_stream[:2]:
                sample = _shortened(experience, size)
                strategy.train(sample, eval_streams=[])
                strategy.eval(sample)
    except Exception as error:
        reason = f"a few steps on this stream raised {type(error).__name__}: {error}"
        remedy = "give it the network, scenario and options that Avalanche asks for it"
        raise refusal(type(strategy).__name__, reason, remedy) from error


def _shortened(experience: Any, size: int) -> Any:
    dataset, short = experience.dataset, copy.copy(experience)
    spaced = range(0, len(dataset), max(len(dataset) // size, 1))
    short._dataset = dataset.subset(list(spaced)[:size])  # Avalanche has no setter.
    return short
