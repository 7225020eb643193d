"""Which experiences were trained, and which evaluated experience stands for each."""

from __future__ import annotations

import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from avalanche.training.templates import SupervisedTemplate

# Metrics hold these names, so that they keep no dataset alive and pickle none.
_SOURCES: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def whole(experience: Any) -> Any:
    """The experience that an online stream cut this part from, or else itself."""
    experience = experience.logging()
    origin = getattr(experience, "origin_experience", None)
    return experience if origin is None else whole(origin)


@dataclass(frozen=True)
class Place:
    """Where an experience comes from.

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
    def of(cls, experience: Any) -> Place:
        """Find the place of an experience, or of the one that it is a part of."""
        experience = whole(experience)
        stream, position = experience.origin_stream, experience.current_experience
        source = stream if stream.benchmark is None else stream.benchmark
        names = getattr(getattr(source, "info", None), "names", None)
        return cls(
            _SOURCES.setdefault(source, uuid.uuid4().hex),
            position,
            frozenset(map(int, getattr(experience, "task_labels", ()))),
            names[position] if names else "",
        )

    def resembles(self, other: Place) -> bool:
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
        self.visits: list[Place] = []
        self.owners: dict[int, Place] = {}
        self._starts: list[int] = []
        self._met: dict[Place, int] = {}
        # The parts of each experience that an online stream gave each subnetwork.
        self._parts: dict[int, Counter[Place]] = defaultdict(Counter)
        self._watched = False

    def update(self, strategy: SupervisedTemplate) -> None:
        """Note new subnetworks, and what was trained before the metric could watch."""
        labels = getattr(strategy.model, "subnetworks", {})
        if self._watched:
            self.owners = {i: self.owners.get(i) or self._owner(i) for i in labels}
            return
        count = max(strategy.clock.train_exp_counter, max(labels, default=-1) + 1)
        self.visits = [
            Place("", i, frozenset([labels[i]] if i in labels else []))
            for i in range(count)
        ]
        self.owners = {i: self.visits[i] for i in labels}
        self._starts = [-1] * count

    def _owner(self, subnetwork: int) -> Place:
        """A detected boundary comes late, so a task may end in the next experience."""
        parts = self._parts.pop(subnetwork, None)
        return parts.most_common(1)[0][0] if parts else self.visits[-1]

    def begin(self, strategy: SupervisedTemplate) -> int:
        """Note that training starts, and return how many earlier visits still hold."""
        self.update(strategy)
        now = strategy.clock.train_exp_counter
        try:
            place = Place.of(strategy.experience)
        except AssertionError:  # It is in no stream.
            place = Place("", now)
        # The clock stands still over an experience that failed.
        kept = sum(start < now for start in self._starts)
        if not self._watched and hasattr(strategy.experience, "origin_experience"):
            kept = min(kept, place.position)  # The restored clock has counted parts.
        del self.visits[kept:], self._starts[kept:]
        if self.visits[-1:] != [place]:
            self.visits.append(place)
            self._starts.append(now)
        dispatcher = getattr(strategy.model, "dispatcher", None)
        if dispatcher is not None and dispatcher.preview is not None:
            self._parts[dispatcher.store.next_id][place] += 1
        self._watched = True
        return kept

    def match(self, evaluated: Iterable[Place], visits: int) -> dict[Place, Place]:
        """Give evaluated experiences the trained ones that they stand for.

        Those of one benchmark go by position. The rest are paired with the trained
        experiences that they resemble, if there are as many of both, in the order in
        which each was first seen.

        :param visits: How many visits had begun at the time of the evaluation.
        """
        met = {p: self._met.setdefault(p, len(self._met)) for p in evaluated}
        trained, evaluated = (
            dict.fromkeys(self.visits),
            sorted(met, key=met.__getitem__),
        )
        by_then = set(self.visits[:visits])
        matched = {place: place for place in evaluated if place in trained}
        strangers, waiting = defaultdict(list), defaultdict(list)
        for place in evaluated:
            if place not in trained:
                strangers[place.position].append(place)
        for place in trained:
            if place not in matched:
                waiting[place.position].append(place)
        for position, places in strangers.items():
            for place in places:
                alike = [other for other in places if other.resembles(place)]
                rivals = [t for t in waiting[position] if t.resembles(place)]
                if len(rivals) != len(alike):
                    rivals = [t for t in rivals if t in by_then]
                if len(rivals) == len(alike):
                    matched[place] = rivals[alike.index(place)]
        return matched

    def numbered(self, places: Iterable[Place]) -> dict[Place, int]:
        """Number experiences: the first benchmark's by position, then the others'."""
        places = list(dict.fromkeys(places))
        sources = list(dict.fromkeys(p.source for p in [*self.visits, *places]))
        places.sort(key=lambda p: (sources.index(p.source), p.position))
        numbers, last = {}, -1
        for place in places:
            last = place.position if place.source == places[0].source else last + 1
            numbers[place] = last
        return numbers
