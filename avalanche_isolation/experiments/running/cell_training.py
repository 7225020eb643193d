"""Training one cell through its stream, and measuring it on the way."""

from __future__ import annotations

import platform
import random
import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from avalanche.core import SupervisedPlugin
from avalanche.training.templates import SupervisedTemplate
from torch.utils._pytree import tree_map_only

from avalanche_isolation._files import readable
from avalanche_isolation.evaluation.size import strategy_size, task_bytes
from avalanche_isolation.evaluation.timeline import Timeline
from avalanche_isolation.experiments import task_details
from avalanche_isolation.experiments.protocol.cells import Cell
from avalanche_isolation.experiments.results import Result
from avalanche_isolation.experiments.running import building
from avalanche_isolation.experiments.running.answers import AnswerScorer
from avalanche_isolation.experiments.running.digests import check_unchanged
from avalanche_isolation.experiments.running.progress import note_progress
from avalanche_isolation.experiments.running.scoring import Scorer, check_finite
from avalanche_isolation.experiments.running.stages import plan_stages
from avalanche_isolation.models import IsolatedModel
from avalanche_isolation.subnets.objectives import as_objective
from avalanche_isolation.training.baselines import Joint

_LIBRARIES = ("avalanche_isolation", "avalanche-lib", "torch", "torchvision", "numpy")
_MOST_WARNINGS = 10  # One that names its step could otherwise fill the result's file.
_DECIMALS = 3  # Of a time in seconds. The clocks are no better.


def measured_cells(cell: Cell, site: building.Site) -> list[Cell]:
    """List the cells that one training measures, ``cell`` last.

    For a baseline, batch statistics change only the evaluation, so the cell without
    them comes for free.
    """
    if building.only_tests_with_batch_statistics(cell, site):
        return [cell.changed(batch_statistics=False), cell]
    return [cell]


class CellTraining(SupervisedPlugin):
    """A cell's benchmark and strategy, and its results so far.

    :param scratch: The folder in which it notes its progress.
    :param caught: The warnings that are being recorded, which go into the results.
    """

    def __init__(
        self, cell: Cell, site: building.Site, scratch: Path, caught: list[Any]
    ):
        super().__init__()
        self.settings, self.seed = cell.settings, cell.seed
        self.scratch, self.caught = scratch, caught
        scratch.mkdir(parents=True, exist_ok=True)
        self.benchmark = benchmark = building.build_benchmark(cell, site)
        self.stream, info = benchmark.train_stream, benchmark.info
        self.stages, self._boundaries = plan_stages(self.stream, cell)
        on_test = cell.settings.evaluate_on == "test"
        tested = benchmark.test_stream if on_test else benchmark.valid_stream
        objective = as_objective(info.objective)
        self.scorer = (AnswerScorer if objective.generates else Scorer)(
            tested, objective
        )
        _seed(cell.seed, 0)
        plugins = [self.scorer, self]
        self.strategy = building.build_strategy(cell, benchmark, site, plugins)
        self._measure = partial(self.scorer.measure, self.strategy)
        self._check_key = partial(check_unchanged, cell, benchmark, site.folder)
        self._check_key()
        told = getattr(self.strategy, "told_experience", False)
        self._can_test_unseen = info.scenario == "domain" and not (
            told or objective.generates
        )
        libraries = {name: version(name) for name in _LIBRARIES}
        self.results = [
            Result(
                cell=_storable(measured.model_dump()),
                libraries={"python": platform.python_version(), **libraries},
                device=site.device,
                scenario=info.scenario,
                experiences=_storable(list(info.names)),
                sources=_storable(list(map(_describe, info.sources))),
                metric=self.scorer.metric,
                told_experience=told,
            )
            for measured in measured_cells(cell, site)
        ]
        self._time_measuring = np.zeros(2)  # As from _clocks.
        self._saw_update = False

    def run(self, checkpoint: Callable[[], None]) -> list[Result]:
        """Train what is left, and return the finished results.

        :param checkpoint: Called between experiences. Stages have no checkpoints,
            since a saved strategy lacks an open task's samples.
        """
        if self.stages:
            self._run_stages()
        else:
            self._run_experiences(checkpoint)
        size = _size(self.strategy)
        return [result.model_copy(update=size) for result in self.results]

    def _run_experiences(self, checkpoint: Callable[[], None]) -> None:
        count, joint = len(self.stream), isinstance(self.strategy, Joint)
        for result in self.results if joint else ():
            # It has no model after the earlier experiences, and so no BWT.
            result.matrix = [[None] * count for _ in range(count - 1)]
            result.curves = result.matrix * self.settings.epochs * self.settings.curves
        done = len(self.results[0].matrix)
        if not done and self._can_test_unseen and self.settings.matrix == "full":
            for result in self.results:
                result.untrained = self._measure(result, range(count))
        for index in range(done, count):
            _seed(self.seed, index + 1)
            self._train(self.stream if joint else self.stream[index], index)
            self._evaluate(index)
            self._check_key()  # Training may have imported more of the user's code.
            if index + 1 < count:
                checkpoint()

    def _run_stages(self) -> None:
        count = len(self.stream)
        last_round = count * (self.settings.rounds - 1)
        for done, stage in enumerate(self.stages, 1):
            if done == 1 or not self.settings.online:  # Stages must change no result.
                _seed(self.seed, stage.visit + 1)
            self._train(stage.experiences, stage.visit, stage is self.stages[-1])
            for result in self.results:
                timeline = result.timeline or Timeline(boundaries=self._boundaries)
                row = self._measure(result, range(min(stage.visit + 1, count)))
                timeline.samples.append(stage.samples)
                timeline.accuracies.append(row)
                timeline.detected = list(getattr(self.strategy, "boundaries", ()))
                result.timeline = timeline
                if stage.ends_visit and stage.visit >= last_round:
                    result.matrix.append(row)
            self._check_key()
            note_progress(self.scratch, done, len(self.stages))

    def before_update(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._saw_update = True

    def after_training_epoch(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if self.stages:
            return
        start = _clocks()
        index, epochs = len(self.results[0].matrix), self.settings.epochs
        epoch = index * epochs + strategy.clock.train_exp_epochs + 1
        note_progress(self.scratch, epoch, len(self.stream) * epochs)
        if self.settings.curves and epoch % epochs:
            for result in self.results:
                result.curves.append(self._measure(result, self._testable(index)))
        self._time_measuring += _clocks() - start

    def _train(self, experiences: Any, index: int, finish: bool = False) -> None:
        """Train, and add the time, the steps and the warnings to the results."""
        strategy, settings = self.strategy, self.settings
        steps, start = _steps(strategy), _clocks() - self._time_measuring
        strategy.train(experiences, eval_streams=[])
        if finish and hasattr(strategy, "finish"):
            strategy.finish()
        check_finite(strategy.model, index)  # This also waits for the device.
        wall, cpu = (_clocks() - self._time_measuring - start).tolist()
        scheduled = settings.schedule != "constant" and not settings.online
        if scheduled and strategy.clock.train_iterations and not self._saw_update:
            warnings.warn(
                "Its training loop skips before_update, so its learning rate stayed "
                'constant. Set schedule = "constant" to give all methods the same.',
                stacklevel=2,
            )
        said = [w.message for w in self.caught if issubclass(w.category, UserWarning)]
        for result in self.results:
            result.train_seconds = round(result.train_seconds + wall, _DECIMALS)
            result.cpu_seconds = round(result.cpu_seconds + cpu, _DECIMALS)
            result.task_cpu_seconds += [] if self.stages else [round(cpu, _DECIMALS)]
            result.steps += _steps(strategy) - steps
            distinct = dict.fromkeys(map(readable, map(str, result.warnings + said)))
            result.warnings = list(distinct)[:_MOST_WARNINGS]

    def _evaluate(self, index: int) -> None:
        last = index + 1 == len(self.stream)
        full = last or self.settings.matrix == "full"
        routes = bool(getattr(self.strategy.model, "routes", False))
        # A classifier that grows has no subnetwork for each experience to route to.
        routed = last and routes and len(self.strategy.model.subnetworks) == index + 1
        halfway = index + 1 == len(self.stream) // 2
        for result in self.results:
            columns = self._testable(index) if full else [index]
            row = self._measure(result, columns, route=routed)
            result.matrix.append(row)
            if routes and self.settings.unknown_inputs and halfway:
                auroc = self.scorer.unknown_auroc(self.strategy, index + 1)
                result.unknown_auroc = auroc
            if self.settings.curves:  # A method may stop early.
                missing = (index + 1) * self.settings.epochs - len(result.curves)
                result.curves += [row] * missing

    def _testable(self, index: int) -> range:
        return range(len(self.stream) if self._can_test_unseen else index + 1)


def _seed(*numbers: int) -> None:
    """Seed every generator, so that no stage depends on what ran before it."""
    seed = int(np.random.SeedSequence(numbers).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _describe(source: Any) -> dict[str, Any]:
    """Record a source without the folders of this machine."""
    return {
        "name": source.name,
        "file": source.file and Path(source.file).name,
        "sha256": source.sha256,
        "train": source.train,
        "valid": source.valid,
        "test": source.test,
        "skipped": len(source.skipped),
        "bit_depth": source.bit_depth,
    }


def _storable(value: Any) -> Any:
    """Escape the undecodable bytes of folders' names, wherever they are."""
    return tree_map_only(str, readable, value)


def _steps(strategy: SupervisedTemplate) -> int:
    extra = sum(record.extra_steps for record in getattr(strategy, "records", ()))
    return strategy.clock.train_iterations + extra


def _size(strategy: SupervisedTemplate) -> dict[str, Any]:
    """The fields of a result that say what the trained strategy stores."""
    model = strategy.model
    size = strategy_size(strategy)._asdict() | {"task_bytes": task_bytes(model)}
    if isinstance(model, IsolatedModel):
        usage, records = model.usage(), getattr(strategy, "records", ())
        size["layers"] = dict(usage.layer_sizes)
        size["tasks"] = task_details.pack_tasks(records, usage)
        size["ownership"] = task_details.pack_ownership(model.ownership())
    return size


def _clocks() -> np.ndarray:
    """The wall time and the processor time."""
    return np.array([time.perf_counter(), time.process_time()])
