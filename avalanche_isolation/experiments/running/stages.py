"""The stages of a cell whose stream is online, or comes round more than once."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from avalanche_isolation._errors import Problem, raise_any
from avalanche_isolation.benchmarks.online import online_stream, whole_visits
from avalanche_isolation.experiments.protocol.cells import Cell

_ONLINE_ONLY = {"boundaries", "blur", "stray"}
_CURVE_POINTS = 4  # Evaluations in each visit, where a protocol asks for curves.


class Stage(NamedTuple):
    """The training between two evaluations.

    :param experiences: What ``train`` is given.
    :param visit: Counts the experiences trained before, over all rounds.
    :param samples: How many have been seen at its end.
    """

    experiences: Any
    visit: int
    samples: int
    ends_visit: bool


def plan_stages(stream: Any, cell: Cell) -> tuple[list[Stage], list[int]]:
    """List the stages, and the number of samples before each visit but the first.

    There are none if the cell simply trains one experience after another.
    """
    settings = cell.settings
    visits = list(range(len(stream))) * settings.rounds
    if not settings.online:
        remedy = "set online = true, or leave it out"
        given = settings.model_dump(include=_ONLINE_ONLY, exclude_defaults=True)
        raise_any(Problem(name, "it is for online streams", remedy) for name in given)
        whole = whole_visits(stream, visits, cell.seed) if settings.rounds > 1 else []
        ends = list(accumulate(len(visit.dataset) for visit in whole))
        return [Stage(v, i, ends[i], True) for i, v in enumerate(whole)], ends[:-1]
    parts = online_stream(
        stream,
        settings.batch_size,
        visits=visits,
        blur=settings.blur,
        stray=settings.stray,
        access_task_boundaries=settings.boundaries,
        seed=cell.seed,
    )
    points, stages = _CURVE_POINTS if settings.curves else 1, []
    for visit, (first, last) in enumerate(pairwise(parts.firsts)):
        cuts = np.unique(np.linspace(first, last, points + 1).astype(int)).tolist()
        stages += [
            Stage(parts[start:end], visit, parts.starts[end], end == last)
            for start, end in pairwise(cuts * 2 if first == last else cuts)
        ]
    return stages, parts.boundaries
