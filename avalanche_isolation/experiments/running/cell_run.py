"""Running one cell, from its last finished experience to its result file."""

from __future__ import annotations

import platform
import random
import shutil
import time
import warnings
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from avalanche.core import SupervisedPlugin
from avalanche.training.templates import SupervisedTemplate
from filelock import FileLock
from torch.utils._pytree import tree_map_only

from avalanche_isolation._files import readable
from avalanche_isolation.evaluation.size import strategy_size, task_bytes
from avalanche_isolation.evaluation.timeline import Timeline
from avalanche_isolation.experiments import task_details
from avalanche_isolation.experiments.protocol.cells import Cell
from avalanche_isolation.experiments.results import Result, result_path
from avalanche_isolation.experiments.running import building, checkpoints
from avalanche_isolation.experiments.running.course import Course, course_of
from avalanche_isolation.experiments.running.digests import check_unchanged
from avalanche_isolation.experiments.running.progress import note_progress, scratch_path
from avalanche_isolation.experiments.running.saved_models import keep_model, model_path
from avalanche_isolation.experiments.running.scoring import Examiner, check_finite
from avalanche_isolation.models import IsolatedModel
from avalanche_isolation.subnets.objectives import as_objective
from avalanche_isolation.training.baselines import Joint

_LIBRARIES = ("avalanche_isolation", "avalanche-lib", "torch", "torchvision", "numpy")


def yielded_cells(cell: Cell, site: building.Site) -> list[Cell]:
    """List the cells that one training measures, ``cell`` last.

    For a baseline, batch statistics change only the evaluation, so the cell without
    them comes for free.
    """
    if cell.settings.batch_statistics and not building.handles_batch_statistics(
        cell.method, site
    ):
        return [cell.changed(batch_statistics=False), cell]
    return [cell]


def lacks_model(cell: Cell, out: Path, site: building.Site) -> bool:
    """Whether models are kept, and this cell's is not there."""
    return site.save_model is not None and not model_path(out, cell.key).exists()


def run_cell(cell: Cell, out: Path, site: building.Site) -> None:
    """Write the result of ``cell`` below ``out``, unless another process has."""
    scratch = scratch_path(out, cell.key)
    scratch.parent.mkdir(parents=True, exist_ok=True)
    lock = scratch.with_suffix(".lock")
    threads = torch.get_num_threads()
    with FileLock(lock):
        if not result_path(out, cell.key).exists() or lacks_model(cell, out, site):
            torch.set_num_threads(1)
            try:
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("default", UserWarning)
                    session = _resumed(cell, site, scratch, caught)
                    results = session.run()
                    if site.save_model is not None:
                        given = session.strategy, session.benchmark, cell, site
                        keep_model(out, cell.key, partial(site.save_model, *given))
            finally:
                torch.set_num_threads(threads)
            for result in results:
                if not result_path(out, result.cell.key).exists():
                    result.write(result_path(out, result.cell.key))
        shutil.rmtree(scratch, ignore_errors=True)
    lock.unlink(missing_ok=True)


def _resumed(
    cell: Cell, site: building.Site, scratch: Path, caught: list[Any]
) -> _Session:
    """A session at the cell's checkpoint, or at its start if that cannot be used."""
    session = _Session(cell, site, scratch, caught)
    if checkpoints.exists(scratch):
        try:
            session.results = checkpoints.restore(
                scratch, session.strategy, session.results
            )
        except Exception:  # A user's `restore` may raise anything, and stop half way.
            shutil.rmtree(scratch)
            return _Session(cell, site, scratch, caught)
    return session


def _seed(*numbers: int) -> None:
    """Seed every generator, so that no stage depends on what ran before it."""
    seed = int(np.random.SeedSequence(numbers).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _describe(source: Any) -> dict[str, Any]:
    """Record a source without the folders of this machine."""
    file = source.file and Path(source.file).name
    return asdict(source) | {"file": file, "skipped": len(source.skipped)}


def _storable(value: Any) -> Any:
    """Escape the undecodable bytes of folders' names, wherever they are."""
    return tree_map_only(str, readable, value)


class _Session(SupervisedPlugin):
    def __init__(
        self, cell: Cell, site: building.Site, scratch: Path, caught: list[Any]
    ):
        super().__init__()
        self.settings, self.seed = cell.settings, cell.seed
        self.scratch, self.caught = scratch, caught
        scratch.mkdir(parents=True, exist_ok=True)
        benchmark = building.build_benchmark(
            cell.stream, cell.settings, cell.seed, site, cell.model
        )
        self.benchmark, self.stream = benchmark, benchmark.train_stream
        self.course = course_of(self.stream, cell.settings, cell.seed)
        on_test = cell.settings.evaluate_on == "test"
        objective = as_objective(benchmark.info.objective)
        self.examiner = Examiner(
            benchmark.test_stream if on_test else benchmark.valid_stream, objective
        )
        _seed(cell.seed, 0)
        self.strategy = building.build_strategy(
            cell, benchmark, site, [self.examiner, self]
        )
        self._check_key = partial(check_unchanged, cell, benchmark, site.folder)
        self._check_key()
        told = getattr(self.strategy, "told_experience", False)
        self.transfers = benchmark.info.scenario == "domain" and not told
        libraries = {name: version(name) for name in _LIBRARIES}
        self.results = [
            Result(
                cell=_storable(measured.model_dump()),
                libraries={"python": platform.python_version(), **libraries},
                device=site.device,
                scenario=benchmark.info.scenario,
                experiences=_storable(list(benchmark.info.names)),
                sources=_storable(list(map(_describe, benchmark.info.sources))),
                metric=objective.metric,
                told_experience=told,
            )
            for measured in yielded_cells(cell, site)
        ]
        self._paused = np.zeros(2)
        self._updated = False

    def run(self) -> list[Result]:
        if self.course is None:
            self._run_in_turn()
        else:
            self._run_course(self.course)
        return [result.model_copy(update=self._size()) for result in self.results]

    def _run_in_turn(self) -> None:
        if joint := isinstance(self.strategy, Joint):
            self._skip_to_last()
        done = len(self.results[0].matrix)
        if not done and self.transfers and self.settings.matrix == "full":
            for result in self.results:
                result.untrained = self._row(result, range(len(self.stream)))
        for index in range(done, len(self.stream)):
            self._train(self.stream if joint else self.stream[index], index)
            self._evaluate(index)
            self._check_key()  # Training may have imported more of the user's code.
            if index + 1 < len(self.stream):
                checkpoints.save(self.scratch, self.strategy, self.results)

    def _run_course(self, course: Course) -> None:
        """Follow it without checkpoints, which would lack an open task's window."""
        count = len(self.stream)
        first_of_last = count * (self.settings.rounds - 1)
        timelines = [Timeline(boundaries=course.boundaries) for _ in self.results]
        for done, stage in enumerate(course.stages, 1):
            last = done == len(course.stages)
            self._train(stage.experiences, stage.visit, done, finish=last)
            ends_row = stage.completes and stage.visit >= first_of_last
            for result, timeline in zip(self.results, timelines, strict=True):
                row = self._row(result, range(min(stage.visit + 1, count)))
                timeline.samples.append(stage.samples)
                timeline.accuracies.append(row)
                timeline.detected = list(getattr(self.strategy, "boundaries", ()))
                result.timeline = timeline
                result.matrix += [row] * ends_row
                result.calibration_error = self.examiner.calibration_error
            self._check_key()
            note_progress(self.scratch, done, len(course.stages))

    def _skip_to_last(self) -> None:
        """Joint training has no model after the earlier experiences, and so no BWT."""
        count = len(self.stream)
        for result in self.results:
            result.matrix = [[None] * count for _ in range(count - 1)]
            epochs = self.settings.epochs * self.settings.curves
            result.curves = result.matrix * epochs

    def before_update(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._updated = True

    def after_training_epoch(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if self.course is not None:
            return
        start = _clocks()
        index, epochs = len(self.results[0].matrix), self.settings.epochs
        epoch = index * epochs + strategy.clock.train_exp_epochs + 1
        note_progress(self.scratch, epoch, len(self.stream) * epochs)
        if self.settings.curves and epoch % epochs:
            for result in self.results:
                result.curves.append(self._row(result, self._columns(index)))
        self._paused += _clocks() - start

    def _train(
        self, experiences: Any, index: int, stage: int = 0, finish: bool = False
    ) -> None:
        if not (self.settings.online and stage > 1):  # Stages must change no result.
            _seed(self.seed, index + 1)
        steps = self._steps()
        self._paused[:] = 0
        start = _clocks()
        self.strategy.train(experiences, eval_streams=[])
        if finish and hasattr(self.strategy, "finish"):
            self.strategy.finish()
        check_finite(self.strategy.model, index)  # This also waits for the device.
        wall, cpu = (_clocks() - start - self._paused).tolist()
        unscheduled = self.strategy.clock.train_iterations and not self._updated
        scheduled = self.settings.schedule != "constant" and not self.settings.online
        if unscheduled and scheduled:
            warnings.warn(
                "Its training loop skips before_update, so its learning rate stayed "
                'constant. Set schedule = "constant" to give all methods the same.',
                stacklevel=2,
            )
        said = [
            f"{w.message}" for w in self.caught if issubclass(w.category, UserWarning)
        ]
        for result in self.results:
            result.train_seconds = round(result.train_seconds + wall, 3)
            result.cpu_seconds = round(result.cpu_seconds + cpu, 3)
            result.task_cpu_seconds += [round(cpu, 3)] * (self.course is None)
            result.steps += self._steps() - steps
            result.warnings = list(dict.fromkeys(result.warnings + _storable(said)))[
                :10
            ]

    def _evaluate(self, index: int) -> None:
        last = index + 1 == len(self.stream)
        full = last or self.settings.matrix == "full"
        routes = bool(getattr(self.strategy.model, "routes", False))
        route, halfway = last and routes, index + 1 == len(self.stream) // 2
        for result in self.results:
            row = self._row(result, self._columns(index) if full else [index], route)
            result.matrix.append(row)
            result.routing = self.examiner.routing
            result.told_task = self.examiner.told_task
            result.calibration_error = self.examiner.calibration_error
            if routes and self.settings.unknown_inputs and halfway:
                auroc = self.examiner.unknown_auroc(self.strategy, index + 1)
                result.unknown_auroc = auroc
            if self.settings.curves:  # A method may stop early.
                missing = (index + 1) * self.settings.epochs - len(result.curves)
                result.curves += [row] * missing

    def _columns(self, index: int) -> range:
        return range(len(self.stream) if self.transfers else index + 1)

    def _row(self, result: Result, columns: Any, route: bool = False) -> Any:
        return self.examiner.accuracies(
            self.strategy,
            columns,
            batch_statistics=result.cell.settings.batch_statistics,
            route=route,
            tell_task=route and result.scenario != "task",
        )

    def _steps(self) -> int:
        records = getattr(self.strategy, "records", ())
        extra = sum(record.extra_steps for record in records)
        return self.strategy.clock.train_iterations + extra

    def _size(self) -> dict[str, Any]:
        model = self.strategy.model
        size: dict[str, Any] = strategy_size(self.strategy)._asdict()
        size["task_bytes"] = task_bytes(model)
        if isinstance(model, IsolatedModel):
            usage = model.usage().to_dict()
            records = [r.to_dict() for r in getattr(self.strategy, "records", ())]
            size["layers"] = usage["layer_sizes"]
            size["tasks"] = task_details.pack_tasks(records, usage)
            size["ownership"] = task_details.pack_ownership(model.ownership())
        return size


def _clocks() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])
