"""One call of ``learn``, beside other processes that change the same folder.

Training holds no lock, unless the tasks share weights. A result is committed only if
what it built on has not changed since training began. Otherwise it is trained again.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
from joblib import cpu_count

from avalanche_isolation._errors import IsolationError, Problem
from avalanche_isolation._processes import Failure, default_jobs, map_in_processes
from avalanche_isolation.benchmarks.sources.resolve import modalities
from avalanche_isolation.experiments.running.ray_backend import RayBackend
from avalanche_isolation.learner.folder.base import Base
from avalanche_isolation.learner.folder.manifest import Manifest
from avalanche_isolation.learner.folder.model_folder import ModelFolder
from avalanche_isolation.learner.folder.tasks import TaskFiles
from avalanche_isolation.learner.learn import training
from avalanche_isolation.learner.learn.options import LearnOptions
from avalanche_isolation.learner.learn.training import TrainedTask, TrainingJob
from avalanche_isolation.learner.outcomes import Learned
from avalanche_isolation.learner.sources import check_modality


@dataclass
class LearnCall:
    """Trains a task on each source, and commits it. One's failure stops no other.

    :param requests: The task's name and the source of each.
    :param base: The last one that was used, whose network may serve again.
    :ivar learned: The report of each request that is committed, by its position.
    :ivar problems: Why a request has failed, by its position.
    """

    folder: ModelFolder
    requests: Sequence[tuple[str, str]]
    options: LearnOptions
    ray: RayBackend | None
    base: Base | None
    learned: dict[int, Learned] = field(default_factory=dict)
    problems: dict[int, Sequence[Problem]] = field(default_factory=dict)

    def run(self) -> None:
        """Go on until every request is committed or has failed."""
        while len(self.learned) + len(self.problems) < len(self.requests):
            present = self.folder.find()
            with self.folder.locked() if present and present.network else nullcontext():
                exists = self.folder.find() is not None
                jobs = self.folder.read(self._jobs) if exists else self._jobs(None)
                trained = {}
                results = self._train(list(jobs.values()))
                for position, result in zip(jobs, results, strict=True):
                    if isinstance(result, TrainedTask):
                        trained[position] = result
                    else:
                        self.problems[position] = result
                if trained:
                    self._commit(jobs, trained)

    def _jobs(self, manifest: Manifest | None) -> dict[int, TrainingJob]:
        """A job for those of the open requests that do not depend on one another."""
        options, path = self.options, self.folder.path
        ended = self.learned.keys() | self.problems.keys()
        waiting = [(i, *pair) for i, pair in enumerate(self.requests) if i not in ended]
        if manifest is None:
            first_source = Path(waiting[0][2])
            base = options.new_base(modalities(first_source, options.text_column)[0])
        else:
            options.check_against(manifest)
            base = Base.read(path, manifest, options.trust_remote_code)
        self.base = base = base.reusing(self.base)
        jobs: dict[int, TrainingJob] = {}
        for position, task, source in waiting:
            check_modality(source, base.entry, options.text_column)
            if any(base.backbone is None or job.task == task for job in jobs.values()):
                continue
            names = _built_on(manifest, task)
            earlier = TaskFiles.read(path, manifest, names) if manifest else None
            jobs[position] = TrainingJob(task, source, base, earlier, options)
        return jobs

    def _train(self, jobs: list[TrainingJob]) -> list[TrainedTask | Sequence[Problem]]:
        """Run the jobs in this process, in several, or on Ray."""
        options, ray = self.options, self.ray
        count = min(options.jobs or default_jobs(options.device), len(jobs))
        if ray is None and count == 1:
            return list(map(_attempt, jobs))
        if ray is None:
            options = replace(options, progress=options.progress and "lines")
            threads = max(cpu_count() // count, 1)
            run = partial(map_in_processes, jobs=count, threads=threads)
            remedy = "pass jobs=1, or free some memory"
        else:
            options = replace(options, device=ray.device, progress=None)
            run = partial(ray.map)
            remedy = "check that every node has the source and enough memory"
        ended = dict(run(_in_worker, [replace(job, options=options) for job in jobs]))
        results = []
        for position, job in enumerate(jobs):
            if isinstance(end := ended[position], Failure):
                end = [Problem(job.source, f"{end.reason:.300}", remedy)], []
            results.append(end[0])
            for message in end[1]:
                warnings.warn(message, stacklevel=4)
        return results

    def _commit(
        self, jobs: Mapping[int, TrainingJob], trained: Mapping[int, TrainedTask]
    ) -> None:
        """Commit, all at once, the results that still fit the folder."""
        folder, first = self.folder, next(iter(trained))
        base = jobs[first].base
        with folder.locked():
            before = after = folder.find() or Manifest(
                method="graft" if base.backbone else "grapa-plus",
                base=base.entry,
                preprocessing=trained[first].preprocessing,
            )
            trained = {i: r for i, r in trained.items() if _fits(before, jobs[i], r)}
            if not trained:
                return
            tasks = {position: jobs[position].task for position in trained}
            sizes = {
                task: folder.size(*before.task_files(*_built_on(before, task)))
                for task in tasks.values()
            }
            for position, result in trained.items():
                after = after.with_part(tasks[position], result.part)
                if result.part.id is None:
                    after = after.with_network(result.tree["id"])
            base.commit(folder, after, [result.tree for result in trained.values()])
            for position, task in tasks.items():
                result = trained[position]
                self.learned[position] = Learned(
                    task=task,
                    improved=task in before.tasks,
                    classes=len(after.classes(task)),
                    samples=result.part.samples or 0,
                    accuracy=result.held_out.accuracy,
                    by_class=result.held_out.classes,
                    bytes=folder.size(*after.task_files(task)) - sizes[task],
                )
        if len(after.tasks) > 1:
            self._add_overlaps(trained, base)

    def _add_overlaps(self, trained: Mapping[int, TrainedTask], base: Base) -> None:
        """Route the held-out samples among all the tasks that the model has now."""
        path = self.folder.path
        try:
            files = self.folder.read(lambda now: TaskFiles.read(path, now, now.tasks))
            tasks = files.load(base.network())
            reader, _ = tasks.predictor.reader(tasks.choice.among, torch.device("cpu"))
        except IsolationError as error:  # The new task is committed all the same.
            warnings.warn(f"Overlaps are not checked. {error}", stacklevel=2)
            return
        for position, result in trained.items():
            chosen = tasks.choice.owners[reader.score(result.features).tasks.argmax(1)]
            counts = Counter(tasks.names[task] for task in chosen.tolist())
            del counts[(learned := self.learned[position]).task]
            shares = {name: n / len(chosen) for name, n in counts.most_common()}
            self.learned[position] = replace(learned, overlaps=shares)


def _attempt(job: TrainingJob) -> TrainedTask | Sequence[Problem]:
    try:
        return training.train_task(job)
    except IsolationError as error:
        return error.problems


def _in_worker(job: TrainingJob) -> tuple[TrainedTask | Sequence[Problem], list[str]]:
    """Also return the warnings, which the calling process shows."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", UserWarning)
        result = _attempt(job)
    return result, [str(w.message) for w in caught if w.category is UserWarning]


def _built_on(manifest: Manifest | None, task: str) -> dict[str, dict[str, str]]:
    """The tasks that a new part of ``task`` depends on, each with its files."""
    if manifest is None:
        return {}
    names = (name for name in manifest.tasks if manifest.network or name == task)
    return {name: manifest.task_files(name) for name in names}


def _fits(now: Manifest, job: TrainingJob, result: TrainedTask) -> bool:
    """Whether the folder still holds what the job started from."""
    then = job.earlier.manifest if job.earlier else None
    return (
        now.base.same_as(job.base.entry)
        and now.preprocessing == result.preprocessing
        and _built_on(now, job.task) == _built_on(then, job.task)
    )
