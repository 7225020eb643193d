"""Noticing that a stream's inputs, classes or errors are no longer what they were."""

from __future__ import annotations

from collections import Counter, deque
from typing import Any

import torch
from torch import Tensor

_SHORT, _LONG = 32, 128  # The newest samples are judged in spans of these lengths.
_STRIDE = 4  # Once a task is known, features are computed for one of so many samples.
_FEATURE_SPANS = (8, 32, 128)  # The spans of those samples.
_LEAST_READ = 16  # Fewer at a time would cost about as much.
_LEAST_REFERENCE = 64  # No alarm is raised before a task has so many samples.

# A shift of the features' means is measured in their variances. Sampling alone gives a
# shift of 1/n, and a few times that where the features are correlated. So an alarm
# needs 8 times that, and its confirmation 5 times.
_ALARM, _CONFIRMED = 8.0, 5.0
_LEAST_SHIFT = 0.04  # A smaller one is no change, however many samples show it.
_LARGEST_TERM = 4.0  # One feature adds no more, so that a few cannot raise an alarm.
_CONSTANT = 1e-12  # A feature with less variance is constant, but for rounding.
_RARE = 0.1  # A class with less than this share of a typical class's samples.
_NEW_CLASSES = 0.5  # A larger share of samples with rare classes is a change.
_ERROR_ALARM, _ERROR_CONFIRMED = 0.4, 0.25  # Rises of the error that are a change.
_ERRORS = 256 + _SHORT  # The usual error is that of 256 samples before the newest.
# For so many samples, a task that began in a gradual change needs 3 times the shift.
_DRIFTING_SAMPLES, _DRIFTING_FACTOR = 1500, 3


def common_classes(counts: Counter[int]) -> set[int]:
    """The classes that are not far rarer than the class of a typical sample."""
    typical = sum(n * n for n in counts.values()) / max(counts.total(), 1)
    return {c for c, n in counts.items() if n >= _RARE * typical}


class ChangeDetector:
    """Compares a task's newest samples with its earlier ones.

    :param drifting: The task began in the middle of a gradual change. For a while only
        an abrupt one counts, and older samples are forgotten.
    """

    def __init__(self, drifting: bool = False):
        self.drifting = _DRIFTING_SAMPLES * drifting
        self.count = 0.0
        self.sums: Any = 0.0  # Of the features and of their squares.
        self.classes: Counter[int] = Counter()
        self._due = 0.0  # The samples whose features are owed.
        self._recent: Tensor | None = None
        self._recent_classes: deque[int] = deque()
        self._errors: deque[float] = deque(maxlen=_ERRORS)

    def _shifted(self, spans: list[Tensor], factor: float) -> list[bool]:
        mean, squares = self.sums / self.count
        variances = (squares - mean.square()).clamp(min=0)
        positive = variances[variances > _CONSTANT]
        floor = positive.median() if len(positive) else _CONSTANT
        variances = variances.clamp(min=floor)
        terms = (torch.stack([s.mean(0) for s in spans]) - mean).square() / variances
        shifts = terms.clamp(max=_LARGEST_TERM).mean(1).tolist()
        least = (
            max(factor * (1 / len(s) + 1 / self.count), _LEAST_SHIFT) for s in spans
        )
        scale = _DRIFTING_FACTOR if self.drifting else 1
        return [s > scale * bar for s, bar in zip(shifts, least, strict=True)]

    def _new_classes(self, classes: list[int]) -> bool:
        common = common_classes(self.classes)
        # Classes seen once show how often a new one turns up by chance.
        once = sum(n == 1 for n in self.classes.values())
        chance = once / max(self.classes.total(), 1)
        share = sum(c not in common for c in classes) / max(len(classes), 1)
        return share > _NEW_CLASSES + chance

    def usual_error(self) -> float | None:
        """The task's error before the newest samples, once there are enough."""
        earlier = list(self._errors)[:-_SHORT]
        return sum(earlier) / len(earlier) if len(earlier) >= _LONG else None

    def wanted(self, samples: int) -> int:
        """For how many of the next samples to compute features."""
        if self.count < _LEAST_REFERENCE:
            return samples
        self._due += samples / _STRIDE
        if self._due < min(samples, _LEAST_READ):
            return 0
        self._due -= (count := min(int(self._due), samples))
        return count

    def alarm(self, features: Tensor | None, classes: list[int]) -> int:
        """The span of newest samples, with these, that looks unlike the rest; or 0."""
        if self.count < _LEAST_REFERENCE:
            return 0
        recent: Any = () if features is None else self._joined(features)
        if features is not None and len(recent) >= _FEATURE_SPANS[0]:
            lengths = [n for n in _FEATURE_SPANS if n <= len(recent)]
            spans = [recent[-max(n, len(features)) :] for n in lengths]
            if True in (shifted := self._shifted(spans, _ALARM)):
                return lengths[shifted.index(True)] * _STRIDE
        span, usual = _SHORT, self.usual_error()
        newest = [*self._recent_classes, *classes][-max(span, len(classes)) :]
        if len(newest) >= span and self._new_classes(newest):
            return span
        error = sum(list(self._errors)[-span:]) / span
        return span if usual is not None and error > usual + _ERROR_ALARM else 0

    def confirms(self, features: Any, classes: list[int], error: float) -> bool:
        """Whether the samples that followed an alarm differ too."""
        usual = self.usual_error()
        return (
            self._shifted([features.double()], _CONFIRMED)[0]
            or self._new_classes(classes)
            or (usual is not None and error > usual + _ERROR_CONFIRMED)
        )

    def _joined(self, features: Tensor) -> Tensor:
        features = features.double().nan_to_num(0, 0, 0)
        return features if self._recent is None else torch.cat([self._recent, features])

    def add(self, features: Tensor | None, classes: list[int], samples: int) -> None:
        """Count samples as the task's own. Only some of them may have features."""
        # The reference is filled first. Later, samples join it as they leave the spans.
        waiting = _LONG * (self.count >= _LEAST_REFERENCE)
        self._recent_classes.extend(classes)
        while len(self._recent_classes) > waiting:
            self.classes[self._recent_classes.popleft()] += 1
        if features is not None:
            recent = self._joined(features)
            leaving = max(len(recent) - waiting, 0)
            old, self._recent = recent[:leaving], recent[leaving:]
            if self.drifting and self.count > _LONG:
                self.sums, self.count = self.sums * _LONG / self.count, _LONG
            self.sums = self.sums + torch.stack([old.sum(0), old.square().sum(0)])
            self.count += len(old)
        if 0 < self.drifting <= samples:  # The reference still holds the mixture.
            self.restart()
        self.drifting = max(self.drifting - samples, 0)

    def restart(self) -> None:
        """Take the next samples as the reference."""
        self.count, self.sums, self._recent = 0.0, 0.0, None
        self.classes.clear()

    def add_error(self, error: float, samples: int) -> None:
        """Note the task's error on a batch that it has not trained on yet."""
        self._errors.extend([error] * samples)

    def forget_errors(self) -> None:
        """Drop the newest errors, which raised a false alarm."""
        for _ in range(min(_SHORT, len(self._errors))):
            self._errors.pop()

    def state_dict(self) -> dict[str, Any]:
        """The reference, which holds sums and no sample."""
        own = {"drifting": self.drifting, "count": self.count, "sums": self.sums}
        return own | {"classes": dict(self.classes), "errors": list(self._errors)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up what :meth:`state_dict` gave."""
        self.drifting, self.count = state["drifting"], state["count"]
        self.sums, self.classes = state["sums"], Counter(state["classes"])
        self._errors.extend(state["errors"])
