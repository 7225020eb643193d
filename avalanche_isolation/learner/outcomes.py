"""What a ``Learner`` returns."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from avalanche_isolation._text_table import one_line, text_table

_WORST = 3  # The classes that fit on one line of a report.
_OVERLAP = 0.02  # A smaller share of another task's inputs is not worth a warning.


class Prediction(NamedTuple):
    """The answer to one input.

    :param input: Its path or its text; for an image in memory, its position.
    :param probability: That the label is right, and the task too if that was not told.
    :param unknown: It is unlike every task. ``None`` if that was not checked.
    :param error: Why it could not be read. It then has no answer.
    """

    input: str
    task: str | None = None
    label: str | None = None
    probability: float | None = None
    unknown: bool | None = None
    error: str | None = None


class Mistake(NamedTuple):
    """A sample that got the wrong label: a text, a path or an array."""

    input: Any
    truth: str
    label: str
    probability: float


@dataclass
class Evaluation:
    """One task's answers to labelled samples.

    :param confusion: The number of samples for each true and predicted label.
    :param routed: The number of samples that go to each task when none is named. It
        is empty if the model has no choice to make.
    :param right_routed: Those that then get the right task and label.
    :param mistakes: The wrong answers that were surest, the surest first.
    :param skipped: The samples that could not be read, and why.
    """

    task: str
    confusion: Counter[tuple[str, str]] = field(default_factory=Counter)
    routed: Counter[str] = field(default_factory=Counter)
    right_routed: int = 0
    mistakes: list[Mistake] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        first = f"{self.task}: {self.accuracy:.1%} of {self.samples:,} samples"
        if self.routed_accuracy is not None:
            first += f", and {self.routed_accuracy:.1%} when the task is not named"
        rows = [
            [name, f"{right / count:6.1%}", f"{right}/{count}"]
            for name, (right, count) in self.classes.items()
        ]
        return "\n  ".join([one_line(first), *text_table(rows)])

    @property
    def samples(self) -> int:
        """The number of samples."""
        return self.confusion.total()

    @property
    def accuracy(self) -> float:
        """The share of right labels when the task is told."""
        return sum(right for right, _ in self.classes.values()) / self.samples

    @property
    def routed_accuracy(self) -> float | None:
        """The share of right tasks and labels when it is not, if there is a choice."""
        return self.right_routed / self.samples if self.routed else None

    @property
    def classes(self) -> dict[str, tuple[int, int]]:
        """Each true class's right answers and samples, the worst class first."""
        totals: Counter[str] = Counter()
        for (truth, _), count in self.confusion.items():
            totals[truth] += count
        found = {name: (self.confusion[name, name], n) for name, n in totals.items()}
        return dict(sorted(found.items(), key=lambda c: (c[1][0] / c[1][1], c[0])))


@dataclass(frozen=True)
class Learned:
    """What one source added to the model. It prints as a short report.

    :param improved: The task was there before.
    :param accuracy: On the samples that were held out, with the task told.
    :param by_class: Each class's right answers and samples there, the worst first.
    :param bytes: By how much the task files grew.
    :param overlaps: The share of those samples that each other task takes. No old
        sample is kept to try the reverse, but such confusion goes both ways.
    """

    task: str
    improved: bool
    classes: int
    samples: int
    accuracy: float
    by_class: dict[str, tuple[int, int]]
    bytes: int
    overlaps: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        held_out = sum(count for _, count in self.by_class.values())
        worst = [f"{c} {a}/{n}" for c, (a, n) in self.by_class.items() if a < n]
        taken = [
            f"{s:.0%} go to {t}" for t, s in self.overlaps.items() if s >= _OVERLAP
        ]
        overlap = f"{', '.join(taken)}, so expect it to take some of theirs too"
        lines = [
            f"{'Improved' if self.improved else 'Learned'} {self.task}: "
            f"{self.classes} classes, {self.samples:,} samples",
            f"  accuracy       {self.accuracy:.1%} on {held_out:,} held out",
            f"  worst classes  {', '.join(worst[:_WORST]) or 'none'}",
            f"  added          {self.bytes:,} bytes",
            f"  overlap        {overlap if taken else 'none'}",
        ]
        return "\n".join(map(one_line, lines))
