"""From a protocol to its cells, trying everything that can fail before training."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from avalanche.core import SupervisedPlugin

from avalanche_isolation._errors import IsolationError, Problem, raise_any, refusal
from avalanche_isolation.experiments.protocol.cells import Cell, Part, Settings, digest
from avalanche_isolation.experiments.protocol.parsing import Protocol, Variant
from avalanche_isolation.experiments.running import building
from avalanche_isolation.experiments.running.course import course_of
from avalanche_isolation.experiments.running.digests import sign
from avalanche_isolation.experiments.running.import_paths import forget_files
from avalanche_isolation.experiments.running.stock_strategies import (
    rehearse,
    stock_name,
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

    :param trial: The cell that scores it on the validation stream, if it has rivals.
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
    planner = _Planner(protocol, site)
    plans = []
    for parts in itertools.product(protocol.streams, protocol.models, protocol.methods):
        tuned = parts[2].candidates or ({},)
        candidates = [planner.candidate(*parts, values) for values in tuned]
        plans.append(Plan(*parts, [c for c in candidates if c is not None]))
    raise_any(dict.fromkeys(planner.problems))
    return plans


def _check_output(name: str, output: Any, objective: str) -> None:
    by_pixel = batches.main_output(output).dim() > 2
    if objective == "segmentation" and not by_pixel:
        reason = "it gives one answer for an image, and segmentation needs one a pixel"
        raise refusal(name, reason, "choose unet")
    if objective != "segmentation" and name == "unet":
        reason = f"it gives an answer for each pixel, which does not suit {objective}"
        raise refusal(name, reason, "choose another model")


class _Planner:
    def __init__(self, protocol: Protocol, site: building.Site):
        self.protocol, self.site = protocol, site
        self.problems: list[Problem] = []
        self._benchmarks: dict[str, Any] = {}
        self._networks: dict[str, bool] = {}

    def candidate(
        self, stream: Variant, model: Variant, method: Variant, tuned: dict[str, Any]
    ) -> Candidate | None:
        protocol = self.protocol
        layers = [dict(stream.values), dict(model.values), {**method.values, **tuned}]
        merged = dict(protocol.settings)
        for layer in layers:
            merged |= {k: layer.pop(k) for k in Settings.model_fields if k in layer}
        layers[1] |= layers[2].pop("model_options", {})
        own = "sources" in stream.values  # Then the name is only a label.
        cell = Cell(
            stream=Part(name="sources" if own else stream.name, options=layers[0]),
            model=Part(name=model.name, options=layers[1]),
            method=Part(name=method.name, options=layers[2]),
            settings=Settings(**{**merged, **protocol.forced}),
            seed=protocol.seeds[0],
        )
        if not self._model_opens(model, cell):
            return None
        benchmark = self._benchmark(stream, cell)
        if benchmark is None or not self._network_runs(model, cell, benchmark):
            return None
        with self._collect(f"methods: {method.family}"):
            self._check_strategy(cell, benchmark)
            trial = cell.changed(evaluate_on="validation", curves=False)
            cells = [cell.model_copy(update={"seed": s}) for s in protocol.seeds]
            return Candidate(
                tuned,
                self._signed(stream, trial) if len(method.candidates) > 1 else None,
                [self._signed(stream, cell) for cell in cells],
            )
        return None

    def _model_opens(self, model: Variant, cell: Cell) -> bool:
        key = digest(cell.model.model_dump())
        if key not in self._networks:
            self._networks[key] = False
            with self._collect(f"models: {model.family}"):
                building.open_backbone(cell.model, self.site)
                self._networks[key] = True
        return self._networks[key]

    def _signed(self, stream: Variant, cell: Cell) -> Cell:
        benchmark = self._benchmark(stream, cell)
        return cell if benchmark is None else sign(cell, benchmark, self.site.folder)

    def _benchmark(self, stream: Variant, cell: Cell) -> Any:
        settings = cell.settings.model_dump(include=_DATA_SETTINGS)
        backbone = building.open_backbone(cell.model, self.site)
        base = backbone and (backbone.name, backbone.revision)
        key = digest([cell.stream.model_dump(), settings, cell.seed, base])
        if key not in self._benchmarks:
            self._benchmarks[key] = None
            with self._collect(f"streams: {stream.family}"):
                self._benchmarks[key] = building.build_benchmark(
                    cell.stream, cell.settings, cell.seed, self.site, cell.model
                )
        return self._benchmarks[key]

    def _network_runs(self, model: Variant, cell: Cell, benchmark: Any) -> bool:
        shape = tuple(benchmark.info.input_shape)
        objective = benchmark.info.objective
        key = digest([cell.model.model_dump(), shape, objective])
        if key not in self._networks:
            self._networks[key] = False
            with self._collect(f"models: {model.family}"), torch.no_grad():
                network = building.build_network(cell.model, benchmark, self.site)
                x = benchmark.train_stream[0].dataset.eval().direct.batch([0, 0])[0]
                _check_output(model.name, batches.call(network.eval(), x), objective)
                self._networks[key] = True
        return self._networks[key]

    def _check_strategy(self, cell: Cell, benchmark: Any) -> None:
        stock = stock_name(building.method_factory(cell.method, self.site))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # Each cell records them.
            # So short and slow that a rehearsal cannot diverge.
            trial = cell.changed(epochs=1, lr=1e-8) if stock else cell
            strategy = building.build_strategy(
                trial, benchmark, self.site, [SupervisedPlugin()]
            )
        course = course_of(benchmark.train_stream, cell.settings, cell.seed)
        if course and cell.settings.online:  # Many methods refuse its first part.
            with warnings.catch_warnings(record=True):
                warnings.simplefilter("ignore")
                strategy.train(course.stages[0].experiences[:2], eval_streams=[])
        elif course and isinstance(strategy, Joint):
            raise refusal("rounds", "joint training sees all at once", "set it to 1")
        elif stock:
            rehearse(strategy, benchmark)
        if (
            cell.settings.batch_statistics
            and isinstance(strategy.model, IsolatedModel)
            and not building.handles_batch_statistics(cell.method, self.site)
        ):
            reason = "this method always uses each task's stored statistics"
            raise refusal("batch_statistics", reason, "set it to false for this method")

    @contextmanager
    def _collect(self, place: str) -> Iterator[None]:
        try:
            yield
        except IsolationError as error:
            self.problems += [
                Problem(f"{place}: {p.place}", p.reason, p.remedy)
                for p in error.problems
            ]
        except Exception as error:  # Constructors named by import path raise anything.
            reason = f"trying it raised {type(error).__name__}: {error}"
            self.problems.append(Problem(place, reason, "check its options"))
