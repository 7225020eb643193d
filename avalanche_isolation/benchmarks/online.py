"""Online streams whose tasks return, fade into each other or have strays among them."""

from __future__ import annotations

import copy
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
from avalanche.benchmarks.scenarios.generic_scenario import SequenceCLStream
from avalanche.benchmarks.scenarios.online import OnlineCLExperience
from avalanche.benchmarks.utils.utils import concat_datasets
from numpy.random import RandomState

from .._errors import Problem, check_count, check_number, raise_any, refusal
from .options import MAX_SEED

# What a model with a head for each task label reads of an experience.
_OF_A_TASK = ("task_labels", "classes_in_this_experience")


def online_stream(
    stream: Iterable[Any],
    size: int = 32,
    *,
    visits: Sequence[int] | None = None,
    blur: int = 0,
    stray: float = 0.0,
    access_task_boundaries: bool = False,
    seed: int = 0,
) -> OnlineStream:
    """Cut a stream of any benchmark into small experiences. Each sample comes once.

    The result can be sliced and read many times. Its ``boundaries`` hold the number of
    samples before each change, or before the middle of a gradual one.

    :param size: The samples in each small experience. One may span a boundary, unless
        boundaries are told or task labels differ.
    :param visits: The experiences' positions in the order of their visits, such as
        ``[0, 1, 0, 1]``. An experience's samples are shared out among its visits.
    :param blur: Each change takes so many samples, over which the next visit's share
        rises linearly.
    :param stray: The share of all samples that turn up in another experience's visit.
    :param access_task_boundaries: Tell strategies where each visit begins and ends.
    :param seed: Decides the order of the samples.
    :raises IsolationError: With every problem of the options.
    """
    experiences = list(stream)
    raise_any(
        check_count("size", size),
        check_count("blur", blur, 0),
        check_number("stray", stray, "[0, 1)"),
        check_count("seed", seed, 0, MAX_SEED),
    )
    random = RandomState(seed)
    shares = _shares(experiences, visits, random)
    labelled = len({_labels(experience) for experience in experiences}) > 1
    if labelled and (blur or stray):
        reason = "it would mix task labels in a batch"
        remedy = "build the benchmark with scenario='domain' or 'class'"
        raise refusal("blur" if blur else "stray", reason, remedy)
    lengths = [len(rows) for _, rows in shares]
    origins = np.repeat([position for position, _ in shares], lengths)
    rows = np.concatenate([rows for _, rows in shares])
    places = np.arange(len(rows))
    order = np.argsort(places + blur * random.rand(len(rows)), kind="stable")
    if stray:
        moved = places[random.rand(len(rows)) < _moving_share(origins, stray)]
        order[moved] = order[random.permutation(moved)]
    ends = np.cumsum(lengths).tolist()
    cuts = ends if labelled or access_task_boundaries else ends[-1:]
    starts = [
        s for a, b in zip([0, *cuts], cuts, strict=False) for s in range(a, b, size)
    ]
    return OnlineStream(
        f"{getattr(stream, 'name', 'train')}_online",
        experiences,
        [position for position, _ in shares],
        ends[:-1],
        np.stack([origins[order], rows[order]]),
        [*starts, len(rows)],
        bool(access_task_boundaries),
    )


def whole_visits(stream: Iterable[Any], visits: Sequence[int], seed: int) -> list[Any]:
    """An ordinary experience for each visit, with its share of the samples."""
    experiences, made = list(stream), []
    for position, rows in _shares(experiences, visits, RandomState(seed)):
        made.append(visit := copy.copy(experiences[position]))
        visit._dataset = visit.dataset.subset(rows.tolist())  # Avalanche has no setter.
    return made


def _labels(experience: Any) -> frozenset[int]:
    listed = getattr(experience, "task_labels", None)
    if listed is None:
        listed = getattr(experience.dataset, "targets_task_labels", [0])
    return frozenset(map(int, listed))


def _shares(
    experiences: Sequence[Any], visits: Any, random: RandomState
) -> list[tuple[int, np.ndarray]]:
    """Each visit's experience, and the rows that it gets."""
    count = len(experiences)
    if not count or not all(hasattr(each, "dataset") for each in experiences):
        remedy = "give a stream, such as benchmark.train_stream"
        raise refusal("stream", "it holds no experiences", remedy)
    visits = range(count) if visits is None else visits
    listed = isinstance(visits, Sequence | np.ndarray) and len(visits)
    if not listed or not all(
        isinstance(v, Integral) and 0 <= int(v) < count for v in visits
    ):
        reason = f"{visits!r:.60} is no list of positions in the stream"
        raise refusal("visits", reason, f"list numbers from 0 to {count - 1}")
    parts, problems = {}, []
    for position, times in sorted(Counter(map(int, visits)).items()):
        if (length := len(experiences[position].dataset)) < times:
            reason = f"its {length} samples cannot fill {times} visit(s)"
            problems.append(Problem(f"experience {position}", reason, "visit it less"))
        parts[position] = iter(np.array_split(random.permutation(length), times))
    raise_any(problems)
    return [(position, next(parts[position])) for position in map(int, visits)]


def _moving_share(origins: np.ndarray, stray: float) -> float:
    """The share of samples to shuffle, as some of them land in their own experience."""
    most = 1 - np.square(np.bincount(origins) / len(origins)).sum()
    if stray > most:
        reason = f"even a complete shuffle of this stream gives only {most:.2f}"
        raise refusal("stray", reason, "give less, or add experiences")
    return float(stray / most)


class OnlineStream(SequenceCLStream):
    """The small experiences of :func:`online_stream`, each made when it is read.

    :ivar visits: The position of each visit's experience.
    :ivar boundaries: The number of samples before each visit but the first.
    :ivar starts: The number of samples before each small experience, and of all.
    :ivar firsts: The first small experience of each visit, and the number of all.

    A slice keeps those of the whole stream.
    """

    def __init__(
        self,
        name: str,
        experiences: list[Any],
        visits: list[int],
        boundaries: list[int],
        samples: np.ndarray,
        starts: list[int],
        told: bool,
    ):
        super().__init__(name, benchmark=None)
        self.visits, self.boundaries, self.starts = visits, boundaries, starts
        self._experiences, self._samples, self._told = experiences, samples, told
        self._offsets = np.cumsum([0, *(len(e.dataset) for e in experiences)])
        self.firsts = [bisect_left(starts, at) for at in (0, *boundaries, starts[-1])]
        self._labelled = len(set(map(_labels, experiences))) > 1

    @cached_property
    def _joined(self) -> Any:
        return concat_datasets([experience.dataset for experience in self._experiences])

    def _full_length(self) -> int:
        return len(self.starts) - 1

    def _make_experience(self, index: int) -> OnlineCLExperience[Any]:
        index = range(self._full_length())[index]
        origins, rows = self._samples[:, self.starts[index] : self.starts[index + 1]]
        if (origins == origins[0]).all():  # It keeps the dataset's own fast loading.
            dataset = self._experiences[origins[0]].dataset.subset(rows.tolist())
        else:
            dataset = self._joined.subset((self._offsets[origins] + rows).tolist())
        visit = bisect_right(self.firsts, index) - 1
        first, following = self.firsts[visit : visit + 2]
        part = OnlineCLExperience(
            dataset=dataset,
            origin_experience=(origin := self._experiences[self.visits[visit]]),
            is_first_subexp=index == first,
            is_last_subexp=index + 1 == following,
            sub_stream_length=following - first,
            access_task_boundaries=self._told,
        )
        for name in _OF_A_TASK if self._labelled else ():
            if hasattr(origin, name):
                setattr(part, name, getattr(origin, name))
        return part
