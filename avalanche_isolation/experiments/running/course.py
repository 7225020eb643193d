"""The stages of a cell whose stream is online, or comes round more than once."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from avalanche_isolation._errors import Problem, raise_any
from avalanche_isolation.benchmarks.online import online_stream, whole_visits
from avalanche_isolation.experiments.protocol.cells import Settings

_ONLINE_ONLY = ("boundaries", "blur", "stray")
_CURVE_POINTS = 4


class Stage(NamedTuple):
    """The training between two evaluations.

    :param experiences: What ``train`` is given.
    :param visit: It is of the experience ``visit % len(stream)``.
    :param samples: How many have been seen at its end.
    :param completes: Whether it ends the visit.
    """

    experiences: Any
    visit: int
    samples: int
    completes: bool


class Course(NamedTuple):
    """The stages, and the number of samples before each visit but the first."""

    stages: list[Stage]
    boundaries: list[int]


def course_of(stream: Any, settings: Settings, seed: int) -> Course | None:
    """Plan a cell's training, unless it is simply one experience after another."""
    given = settings.model_dump(include=set(_ONLINE_ONLY), exclude_defaults=True)
    raise_any(
        Problem(name, "it is for online streams", "set online = true, or leave it out")
        for name in (() if settings.online else given)
    )
    visits = list(range(len(stream))) * settings.rounds
    if settings.online:
        return _online(stream, visits, settings, seed)
    if settings.rounds == 1:
        return None
    whole = whole_visits(stream, visits, seed)
    ends = list(accumulate(len(visit.dataset) for visit in whole))
    return Course([Stage(v, i, ends[i], True) for i, v in enumerate(whole)], ends[:-1])


def _online(stream: Any, visits: list[int], settings: Settings, seed: int) -> Course:
    parts = online_stream(
        stream,
        settings.batch_size,
        visits=visits,
        blur=settings.blur,
        stray=settings.stray,
        access_task_boundaries=settings.boundaries,
        seed=seed,
    )
    points, stages = _CURVE_POINTS if settings.curves else 1, []
    for visit, (first, last) in enumerate(pairwise(parts.firsts)):
        cuts = np.unique(np.linspace(first, last, points + 1).astype(int)).tolist()
        stages += [
            Stage(parts[start:end], visit, parts.starts[end], end == last)
            for start, end in pairwise(cuts * 2 if first == last else cuts)
        ]
    return Course(stages, parts.boundaries)
