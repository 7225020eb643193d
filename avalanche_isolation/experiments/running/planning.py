"""From a protocol to its cells, trying everything that can fail before training."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from avalanche.core import SupervisedPlugin

from avalanche_isolation._errors import IsolationError, Problem, raise_any, refusal
from avalanche_isolation.experiments.protocol.cells import Cell, digest
from avalanche_isolation.experiments.protocol.parsing import Protocol, Variant
from avalanche_isolation.experiments.running import building
from avalanche_isolation.experiments.running.digests import with_digests
from avalanche_isolation.experiments.running.import_paths import forget_files
from avalanche_isolation.experiments.running.stages import plan_stages
from avalanche_isolation.experiments.running.stock_strategies import (
    stock_name,
    try_a_few_steps,
)
from avalanche_isolation.models import IsolatedModel
from avalanche_isolation.subnets import batches
from avalanche_isolation.training.baselines import Joint

_DATA_SETTINGS = {
    *("train_limit", "test_limit", "image_size", "augment"),
    *("evaluate_on", "validation"),
}


@dataclass(frozen=True)
class Candidate:
    """One choice of a method's tuned values.

    :param trial: The cell that scores it on the validation stream, if there are others.
    :param cells: The cells that run, one a seed, if it wins.
    """

    values: dict[str, Any]
    trial: Cell | None
    cells: list[Cell]


@dataclass(frozen=True)
class Plan:
    """What one stream, model and method of a protocol will run."""

    stream: Variant
    model: Variant
    method: Variant
    candidates: list[Candidate]


def plan_study(protocol: Protocol, site: building.Site) -> list[Plan]:
    """Build each benchmark, network and strategy once, and name the cells.

    :raises IsolationError: With the problems of all of them.
    """
    forget_files()
    planner, plans, problems = _Planner(protocol, site), [], list[Problem]()
    for parts in itertools.product(protocol.streams, protocol.models, protocol.methods):
        plans.append(plan := Plan(*parts, []))
        for tuned in plan.method.candidates or ({},):
            try:
                plan.candidates.append(planner.candidate(*parts, tuned))
            except IsolationError as error:
                problems += error.problems
    raise_any(dict.fromkeys(problems))
    return plans


class _Planner:
    def __init__(self, protocol: Protocol, site: building.Site):
        self.protocol, self.site = protocol, site
        self._built: dict[str, Any] = {}

    def candidate(
        self, stream: Variant, model: Variant, method: Variant, tuned: dict[str, Any]
    ) -> Candidate:
        site, network = self.site, f"models: {model.family}"
        cell = self.protocol.cell(stream, model, method.name, method.values | tuned)
        key: list[Any] = [cell.model.model_dump()]
        backbone = self._once(network, key, building.open_backbone, cell.model, site)
        base = backbone and (backbone.name, backbone.revision)

        def benchmark_of(cell: Cell) -> Any:
            settings = cell.settings.model_dump(include=_DATA_SETTINGS)
            key = [cell.stream.model_dump(), settings, cell.seed, base]
            place = f"streams: {stream.family}"
            return self._once(place, key, building.build_benchmark, cell, site)

        def named(cell: Cell) -> Cell:
            benchmark = benchmark_of(cell)
            with _problems_at(f"methods: {method.family}"):
                return with_digests(cell, benchmark, site.folder)

        benchmark = benchmark_of(cell)
        key += [tuple(benchmark.info.input_shape), benchmark.info.objective]
        self._once(network, key, _check_network, cell, benchmark, site)
        with _problems_at(f"methods: {method.family}"):
            _check_strategy(cell, benchmark, site)
        trial = cell.changed(evaluate_on="validation", curves=False)
        return Candidate(
            tuned,
            named(trial) if len(method.candidates) > 1 else None,
            [named(cell.model_copy(update={"seed": s})) for s in self.protocol.seeds],
        )

    def _once(
        self, place: str, key: Any, build: Callable[..., Any], *given: Any
    ) -> Any:
        """Call ``build`` once for each key, and repeat its result or its error."""
        if (key := digest(key)) not in self._built:
            try:
                with _problems_at(place):
                    self._built[key] = build(*given)
            except IsolationError as error:
                self._built[key] = error
        if isinstance(built := self._built[key], IsolationError):
            raise built
        return built


@contextmanager
def _problems_at(place: str) -> Iterator[None]:
    try:
        yield
    except IsolationError as error:
        placed = (replace(p, place=f"{place}: {p.place}") for p in error.problems)
        raise IsolationError(placed) from error
    except Exception as error:  # Constructors named by import path raise anything.
        reason = f"trying it raised {type(error).__name__}: {error}"
        raise refusal(place, reason, "check its options") from error


@torch.no_grad()
def _check_network(cell: Cell, benchmark: Any, site: building.Site) -> None:
    name, objective = cell.model.name, benchmark.info.objective
    network = building.build_network(cell.model, benchmark, site)
    x = benchmark.train_stream[0].dataset.eval().direct.batch([0, 0])[0]
    output = batches.call(network.eval(), x)
    by_pixel = batches.main_output(output).dim() > 2
    if objective == "segmentation" and not by_pixel:
        reason = "it gives one answer for an image, and segmentation needs one a pixel"
        raise refusal(name, reason, "choose unet")
    if objective != "segmentation" and name == "unet":
        reason = f"it gives an answer for each pixel, which does not suit {objective}"
        raise refusal(name, reason, "choose another model")


def _check_strategy(cell: Cell, benchmark: Any, site: building.Site) -> None:
    stock = stock_name(building.method_factory(cell.method, site))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # Each cell records them.
        # So short and slow that a few steps cannot diverge.
        trial = cell.changed(epochs=1, lr=1e-8) if stock else cell
        strategy = building.build_strategy(trial, benchmark, site, [SupervisedPlugin()])
    stages, _ = plan_stages(benchmark.train_stream, cell)
    if cell.settings.online:  # Many methods refuse its first part.
        with warnings.catch_warnings(record=True):
            warnings.simplefilter("ignore")
            strategy.train(stages[0].experiences[:2], eval_streams=[])
    elif stages and isinstance(strategy, Joint):
        raise refusal("rounds", "joint training sees all at once", "set it to 1")
    elif stock:
        try_a_few_steps(strategy, benchmark)
    isolates = isinstance(strategy.model, IsolatedModel)
    if isolates and building.only_tests_with_batch_statistics(cell, site):
        reason = "this method always uses each task's stored statistics"
        raise refusal("batch_statistics", reason, "set it to false for this method")
