"""Trying a cell's network and strategy, so that what cannot run is refused early."""

from __future__ import annotations

import copy
import importlib.util
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.training.templates import SupervisedTemplate

from avalanche_isolation._errors import refusal
from avalanche_isolation.experiments.protocol.cells import Cell
from avalanche_isolation.experiments.running import building
from avalanche_isolation.experiments.running.stages import plan_stages
from avalanche_isolation.models import IsolatedModel
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.objectives import as_objective
from avalanche_isolation.training.baselines import Joint

_TRIED = 2  # Batches and experiences. Many strategies fail only in the second.
_HARMLESS_LR = 1e-8  # So low that a few steps cannot diverge.
_OWN_NETWORK = "it downloads a network of its own", "use another method"
_CANNOT_RUN = {
    "AR1": _OWN_NETWORK,
    "LearningToPrompt": _OWN_NETWORK,
    "JointTraining": (
        "it trains once, and a study trains experience by experience",
        'use "avalanche.training:Cumulative", which ends by training on all the data',
    ),
}


@torch.no_grad()
def check_network(cell: Cell, benchmark: Any, site: building.Site) -> None:
    """Run the network on a batch, and refuse outputs that do not suit the objective."""
    name, objective = cell.model.name, benchmark.info.objective
    network = building.build_network(cell.model, benchmark, site)
    x = building.example_batch(benchmark)
    output = batches.main_output(batches.call(network.eval(), x))
    per_pixel = as_objective(objective).per_pixel
    if per_pixel and output.dim() <= 2:
        reason = f"it gives one answer for an image, and {objective} needs one a pixel"
        raise refusal(name, reason, "choose unet")
    if not per_pixel and name == "unet":
        reason = f"it gives an answer for each pixel, which does not suit {objective}"
        raise refusal(name, reason, "choose another model")


def check_strategy(cell: Cell, benchmark: Any, site: building.Site) -> None:
    """Build the strategy. One of Avalanche's, or an online one, trains a few steps."""
    if stock := building.stock_name(building.method_factory(cell.method, site)):
        _check_stock(stock, benchmark.info.scenario)
    with _silenced():
        trial = cell.changed(epochs=1, lr=_HARMLESS_LR) if stock else cell
        strategy = building.build_strategy(trial, benchmark, site, [SupervisedPlugin()])
    stages, _ = plan_stages(benchmark.train_stream, cell)
    if cell.settings.online:  # Many methods refuse its first part.
        with _silenced():
            strategy.train(stages[0].experiences[:_TRIED], eval_streams=[])
    elif stages and isinstance(strategy, Joint):
        raise refusal("rounds", "joint training sees all at once", "set it to 1")
    elif stock:
        _try_a_few_steps(strategy, benchmark)
    isolates = isinstance(strategy.model, IsolatedModel)
    if isolates and building.only_tests_with_batch_statistics(cell, site):
        reason = "this method always uses each task's stored statistics"
        raise refusal("batch_statistics", reason, "set it to false for this method")


@contextmanager
def _silenced() -> Iterator[None]:
    """Drop warnings, which each cell records. Avalanche would undo a mere filter."""
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("ignore")
        yield


def _check_stock(name: str, scenario: str) -> None:
    """Refuse what must not be constructed, or what a failed step explains poorly."""
    if name in _CANNOT_RUN:
        raise refusal(name, *_CANNOT_RUN[name])
    if name == "DER" and scenario == "task":
        reason = "it stores logits without task labels, so it cannot have a head a task"
        raise refusal(name, reason, 'give the stream scenario = "class" or "domain"')
    if name == "GEM" and importlib.util.find_spec("quadprog") is None:
        raise refusal(name, "its solver is not installed", "pip install quadprog")


def _try_a_few_steps(strategy: SupervisedTemplate, benchmark: Any) -> None:
    size = _TRIED * strategy.train_mb_size
    try:
        for experience in benchmark.train_stream[:_TRIED]:
            data, short = experience.dataset, copy.copy(experience)
            spaced = range(0, len(data), max(len(data) // size, 1))
            short._dataset = data.subset(list(spaced)[:size])  # It has no setter.
            with _silenced():
                strategy.train(short, eval_streams=[])
                strategy.eval(short)
    except Exception as error:
        reason = f"a few steps on this stream raised {type(error).__name__}: {error}"
        remedy = "give it the network, scenario and options that Avalanche asks for it"
        raise refusal(type(strategy).__name__, reason, remedy) from error
