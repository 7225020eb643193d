"""Which experiences were trained, and which evaluated experience stands for each."""

from __future__ import annotations

import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from avalanche.training.templates import SupervisedTemplate

# A random name for each benchmark, so that metrics keep none alive and pickle none.
_SOURCES: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def whole_experience(experience: Any) -> Any:
    """The experience that an online stream cut this part from, or else itself."""
    experience = experience.logging()
    origin = getattr(experience, "origin_experience", None)
    return experience if origin is None else whole_experience(origin)


@dataclass(frozen=True)
class ExperienceKey:
    """What tells experiences apart, without holding their data.

    :param source: Stands for its benchmark, or for its stream if that names none.
    :param position: Its index in the stream.
    :param labels: Its task labels, if they are known.
    :param name: What its benchmark calls it, if anything.
    """

    source: str
    position: int
    labels: frozenset[int] = field(default=frozenset(), compare=False)
    name: str = field(default="", compare=False)

    @classmethod
    def of(cls, experience: Any) -> ExperienceKey:
        """The key of an experience, or of the one that it is a part of."""
        experience = whole_experience(experience)
        stream, position = experience.origin_stream, experience.current_experience
        source = stream if stream.benchmark is None else stream.benchmark
        names = getattr(getattr(source, "info", None), "names", None)
        return cls(
            _SOURCES.setdefault(source, uuid.uuid4().hex),
            position,
            frozenset(map(int, getattr(experience, "task_labels", ()))),
            names[position] if names else "",
        )

    def resembles(self, other: ExperienceKey) -> bool:
        """Whether nothing but the source tells the two apart."""
        return (
            self.position == other.position
            and not (self.labels and other.labels and not self.labels & other.labels)
            and not (self.name and other.name and self.name != other.name)
        )


class History:
    """The experiences that a strategy has trained.

    :ivar visits: One for each stretch of training on one experience, in order.
    :ivar owners: The experience of each subnetwork.
    """

    def __init__(self) -> None:
        self.visits: list[ExperienceKey] = []
        self.owners: dict[int, ExperienceKey] = {}
        self._starts: list[int] = []  # Avalanche's count of experiences at each visit.
        self._first_evaluated: dict[ExperienceKey, int] = {}
        # The parts of each experience that an online stream gave each subnetwork.
        self._parts: dict[int, Counter[ExperienceKey]] = defaultdict(Counter)
        self._watched = False  # Whether the metric has seen any training.

    def update(self, strategy: SupervisedTemplate) -> None:
        """Note new subnetworks, and what was trained before the metric could watch."""
        labels = getattr(strategy.model, "subnetworks", {})
        if self._watched:
            self.owners = {i: self.owners.get(i) or self._owner(i) for i in labels}
            return
        count = max(strategy.clock.train_exp_counter, max(labels, default=-1) + 1)
        self.visits = [
            ExperienceKey("", i, frozenset([labels[i]] if i in labels else []))
            for i in range(count)
        ]
        self.owners = {i: self.visits[i] for i in labels}
        self._starts = [-1] * count

    def _owner(self, subnetwork: int) -> ExperienceKey:
        """The experience of most of its samples, as a boundary is detected late."""
        parts = self._parts.pop(subnetwork, None)
        return parts.most_common(1)[0][0] if parts else self.visits[-1]

    def begin(self, strategy: SupervisedTemplate) -> int:
        """Note that training starts, and return how many earlier visits still hold."""
        self.update(strategy)
        now = strategy.clock.train_exp_counter
        try:
            key = ExperienceKey.of(strategy.experience)
        except AssertionError:  # It is in no stream.
            key = ExperienceKey("", now)
        # The clock stands still over an experience that failed.
        kept = sum(start < now for start in self._starts)
        if not self._watched and hasattr(strategy.experience, "origin_experience"):
            kept = min(kept, key.position)  # The restored clock has counted parts.
        del self.visits[kept:], self._starts[kept:]
        if self.visits[-1:] != [key]:
            self.visits.append(key)
            self._starts.append(now)
        if (index := getattr(strategy.model, "open_subnetwork", None)) is not None:
            self._parts[index][key] += 1
        self._watched = True
        return kept

    def match(
        self, evaluated: Iterable[ExperienceKey], visits: int
    ) -> dict[ExperienceKey, ExperienceKey]:
        """Map each evaluated experience to the trained one that it tests.

        Those of one benchmark go by position. The rest are paired with the trained
        experiences that they resemble, if there are as many of both, in the order in
        which each was first seen.

        :param visits: How many visits had begun at the time of the evaluation.
        """
        order = self._first_evaluated
        tested = sorted(evaluated, key=lambda key: order.setdefault(key, len(order)))
        trained, by_then = dict.fromkeys(self.visits), set(self.visits[:visits])
        matched = {key: key for key in tested if key in trained}
        unmatched_at = defaultdict(list)  # By position, as only those can resemble.
        for key in (key for key in (*tested, *trained) if key not in matched):
            unmatched_at[key.position].append(key)
        for key in (key for key in tested if key not in trained):
            similar = list(filter(key.resembles, unmatched_at[key.position]))
            alike = [each for each in similar if each not in trained]
            candidates = [each for each in similar if each in trained]
            if len(candidates) != len(alike):
                candidates = [each for each in candidates if each in by_then]
            if len(candidates) == len(alike):
                matched[key] = candidates[alike.index(key)]
        return matched

    def numbered(self, keys: Iterable[ExperienceKey]) -> dict[ExperienceKey, int]:
        """Number experiences: the first benchmark's by position, then the others'."""
        keys = list(dict.fromkeys(keys))
        sources = list(dict.fromkeys(p.source for p in [*self.visits, *keys]))
        keys.sort(key=lambda p: (sources.index(p.source), p.position))
        numbers, last = {}, -1
        for key in keys:
            last = key.position if key.source == keys[0].source else last + 1
            numbers[key] = last
        return numbers
