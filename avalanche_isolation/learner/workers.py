"""Teaching several lessons at the same time, on this machine's cores or on Ray."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from joblib import Parallel, cpu_count, delayed, parallel_config
from joblib.externals.loky.process_executor import TerminatedWorkerError

from avalanche_isolation._errors import IsolationError, refusal
from avalanche_isolation.experiments.running.ray_backend import RayBackend

if TYPE_CHECKING:
    from avalanche_isolation.learner.lessons import Lesson, Taught

_MOST_JOBS = 4


def teach_all(
    lessons: Sequence[Lesson], jobs: int | None, ray: RayBackend | None
) -> list[Taught | IsolationError]:
    """Each lesson's result, or why it has none. One's failure stops no other."""
    if ray is not None:
        return _reported(_on_ray(lessons, ray))
    jobs = jobs or (min(cpu_count(), _MOST_JOBS) if lessons[0].device == "cpu" else 1)
    if (jobs := min(jobs, len(lessons))) == 1:
        return list(map(_attempt, lessons))
    shown = [replace(each, progress=each.progress and "lines") for each in lessons]
    try:
        with parallel_config("loky", inner_max_num_threads=max(cpu_count() // jobs, 1)):
            calls = (delayed(_in_worker)(each, os.getpid()) for each in shown)
            return _reported(Parallel(jobs, batch_size=1, max_nbytes=None)(calls))
    except TerminatedWorkerError:
        reason = "a process died, most likely for lack of memory"
        raise refusal("learn", reason, "pass jobs=1, or fewer sources") from None


def _attempt(lesson: Lesson) -> Taught | IsolationError:
    from avalanche_isolation.learner.lessons import teach

    try:
        return teach(lesson)
    except IsolationError as error:
        return error


def _in_worker(
    lesson: Lesson, driver: int | None
) -> tuple[Taught | IsolationError, list[str]]:
    """Also return the warnings, which are the driver's to show."""
    from avalanche_isolation._processes import prepare_process

    prepare_process(driver or os.getpid())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", UserWarning)
        result = _attempt(lesson)
    return result, [str(w.message) for w in caught if w.category is UserWarning]


def _reported(
    results: Sequence[tuple[Taught | IsolationError, list[str]]],
) -> list[Taught | IsolationError]:
    for message in (message for _, messages in results for message in messages):
        warnings.warn(message, stacklevel=2)
    return [result for result, _ in results]


def _on_ray(
    lessons: Sequence[Lesson], backend: RayBackend
) -> list[tuple[Taught | IsolationError, list[str]]]:
    results = []
    there = [replace(each, device=backend.device, progress=None) for each in lessons]
    with backend.remote(_in_worker) as (ray, run):
        for lesson, job in zip(there, [run(each, None) for each in there], strict=True):
            try:
                results.append(ray.get(job))
            except ray.exceptions.RayError as error:
                cause = getattr(error, "cause", None) or error
                reason = f"it failed on Ray ({type(cause).__name__}: {cause!s:.300})"
                remedy = "check that every node has the source and enough memory"
                results.append((refusal(lesson.source, reason, remedy), []))
    return results
