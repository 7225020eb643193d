"""One call of ``learn``, beside other processes that change the same folder.

Training holds no lock, unless the tasks share weights. A result is committed only if
what it built on has not changed since training began. Otherwise it is trained again.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from joblib import cpu_count

from avalanche_isolation._errors import IsolationError, Problem, refusal
from avalanche_isolation._processes import Failure, default_jobs, map_in_processes
from avalanche_isolation.benchmarks.sources.resolve import modalities
from avalanche_isolation.experiments.running.ray_backend import RayBackend
from avalanche_isolation.learner.folder.base import Base
from avalanche_isolation.learner.folder.manifest import Manifest, PartEntry
from avalanche_isolation.learner.folder.model_folder import ModelFolder
from avalanche_isolation.learner.folder.tasks import TaskFiles
from avalanche_isolation.learner.learn.generating import train_generator
from avalanche_isolation.learner.learn.growing import grow_task
from avalanche_isolation.learner.learn.job import TrainedTask, TrainingJob
from avalanche_isolation.learner.learn.options import LearnOptions
from avalanche_isolation.learner.learn.progress import ProgressDisplay
from avalanche_isolation.learner.learn.training import train_part
from avalanche_isolation.learner.outcomes import Learned, class_mean
from avalanche_isolation.learner.sources import check_modality
from avalanche_isolation.subnets.randomness import seeded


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
    # The parts that each task had before this call changed it, for undoing the call.
    _before: dict[str, list[PartEntry]] = field(default_factory=dict)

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
            earlier = None
            if manifest is not None:
                # Of several sources for one task, only the first replaces it.
                fresh = options.replace and task not in self._before
                names = (
                    []
                    if fresh and not manifest.network
                    else [*_built_on(manifest, task)]
                )
                if fresh and task in names:
                    reason = f"{base.entry.name} cannot unlearn it and keep a way back"
                    raise refusal(
                        f"task {task!r}", reason, "forget it, and learn it again"
                    )
                earlier = TaskFiles.read(path, manifest, names, {task} & {*names})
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
                route=base.route,
            )
            trained = {i: r for i, r in trained.items() if _fits(before, jobs[i], r)}
            if not trained:
                return
            sizes = {i: _size(folder, before, jobs[i].task) for i in trained}
            for position, result in trained.items():
                task = jobs[position].task
                undo = self._before.setdefault(task, before.tasks.get(task, []))
                after = after.edited(task, result.parts, undo)
                after = after.with_network(result.network or after.network)
            base.commit(folder, after, [t for r in trained.values() for t in r.trees])
            for position, result in trained.items():
                task = jobs[position].task
                self.learned[position] = Learned(
                    task=task,
                    improved=bool(jobs[position].parts),
                    classes=len(after.classes(task)),
                    samples=sum(part.samples or 0 for part in result.parts),
                    accuracy=class_mean(result.by_class),
                    by_class=result.by_class,
                    bytes=_size(folder, after, task) - sizes[position],
                    changes=result.changes,
                    answers=result.answers,
                )
        tested = {i: r for i, r in trained.items() if any(map(len, r.features))}
        if len(after.tasks) > 1 and tested:
            self._add_overlaps(tested, base)

    def _add_overlaps(self, trained: Mapping[int, TrainedTask], base: Base) -> None:
        """Route the held-out samples among all the tasks that the model has now."""
        path = self.folder.path
        try:
            files = self.folder.read(lambda now: TaskFiles.read(path, now, now.tasks))
            tasks = files.load(base.network())
        except IsolationError as error:  # The new task is committed all the same.
            warnings.warn(f"Overlaps are not checked. {error}", stacklevel=2)
            return
        for position, result in trained.items():
            learned, predictor = self.learned[position], tasks.predictor
            if learned.task not in tasks.names or not predictor.routes:
                continue
            if result.route is not None:
                index = tasks.subnetworks[learned.task][-1]
                own = replace(predictor.store.get(index), route=result.route)
                predictor = predictor.with_store(
                    predictor.store.with_subnetwork(index, own)
                )
            reader, _ = predictor.reader(tasks.choice.among, torch.device("cpu"))
            chosen = tasks.choice.owners[reader.score(result.features).tasks.argmax(1)]
            counts = Counter(tasks.names[task] for task in chosen.tolist())
            del counts[learned.task]
            shares = {name: n / len(chosen) for name, n in counts.most_common()}
            self.learned[position] = replace(learned, overlaps=shares)


def _size(folder: ModelFolder, manifest: Manifest, task: str) -> int:
    """The bytes of a task's own and shared files, without the copy for undoing."""
    memories = manifest.memory_files(task) if task in manifest.tasks else {}
    return folder.size(*manifest.task_files(*_built_on(manifest, task)), *memories)


def train_task(job: TrainingJob) -> TrainedTask:
    """Grow the job's task, or else train a part for it."""
    progress = ProgressDisplay(job.task, job.options.progress)
    with closing(progress), seeded("learn", job.options.seed):
        progress.begin("reading")
        if job.base.entry.objective == "generation":
            return train_generator(job, progress)
        grown = job.base.backbone and grow_task(job, progress)
        return grown or train_part(job, progress)


def _attempt(job: TrainingJob) -> TrainedTask | Sequence[Problem]:
    try:
        return train_task(job)
    except IsolationError as error:
        return error.problems


def _in_worker(job: TrainingJob) -> tuple[TrainedTask | Sequence[Problem], list[str]]:
    """Also return the warnings, which the calling process shows."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", UserWarning)
        result = _attempt(job)
    return result, [str(w.message) for w in caught if w.category is UserWarning]


def _built_on(manifest: Manifest | None, task: str) -> dict[str, Any]:
    """The tasks that a new part of ``task`` depends on, each with its parts."""
    if manifest is None:
        return {}
    names = (name for name in manifest.tasks if manifest.network or name == task)
    return {name: (manifest.network, manifest.tasks[name]) for name in names}


def _fits(now: Manifest, job: TrainingJob, result: TrainedTask) -> bool:
    """Whether the folder still holds what the job started from."""
    then = job.earlier.manifest if job.earlier else None
    return (
        now.base.same_as(job.base.entry)
        and now.preprocessing == result.preprocessing
        and _built_on(now, job.task) == _built_on(then, job.task)
    )
