"""What a ``Learner`` returns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from avalanche_isolation._text_table import one_line, text_table

_WORST = 3  # The classes that fit on one line of a report.
_UNEVEN = 0.01  # From this difference on, large classes hide how small ones do.
_OVERLAP = 0.02  # A smaller share of another task's inputs is not worth a warning.


class Prediction(NamedTuple):
    """The answer to one input.

    :param input: Its path or its text; for an image in memory, its position.
    :param label: Its class, or the text that a language model has generated.
    :param probability: That the label is right, and the task too if that was not told.
    :param unknown: It is unlike every task. ``None`` if that was not checked.
    :param error: Why it could not be read. It then has no answer.
    :param familiarity: About 1 for a typical input of its task, and below 0 for an
        unknown one. ``None`` if that was not checked.
    """

    input: str
    task: str | None = None
    label: str | None = None
    probability: float | None = None
    unknown: bool | None = None
    error: str | None = None
    familiarity: float | None = None


class Mistake(NamedTuple):
    """A text or an image that got a ``label`` other than its ``truth``."""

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
        if abs((mean := class_mean(self.classes) or 0) - self.accuracy) >= _UNEVEN:
            first += f" ({mean:.1%} as a mean over classes)"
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
        return worst_first(found)


class WrongAnswer(NamedTuple):
    """A prompt whose generated ``answer`` is none of the ``accepted`` ones."""

    input: str
    accepted: list[str]
    answer: str
    rouge_l: float


@dataclass
class AnswerEvaluation:
    """One task's generated answers to prompts. Scores run from 0 to 1.

    :param routed: The number of prompts that go to each task when none is named. It is
        empty if the model has one task.
    :param routed_rouge_l: ROUGE-L when no task is named.
    :param mistakes: The answers of the lowest ROUGE-L, the worst first.
    :param skipped: The rows that could not be read, and why.
    """

    task: str
    samples: int
    rouge_l: float
    exact_match: float
    routed: Counter[str] = field(default_factory=Counter)
    routed_rouge_l: float | None = None
    mistakes: list[WrongAnswer] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    @property
    def scores(self) -> str:
        """The two scores, in words."""
        return f"ROUGE-L {100 * self.rouge_l:.1f} and {self.exact_match:.1%} exact"

    def __str__(self) -> str:
        text = f"{self.task}: {self.scores}, on {self.samples:,} samples"
        if self.routed_rouge_l is not None:
            text += f"; {100 * self.routed_rouge_l:.1f} when the task is not named"
        return one_line(text)


def worst_first(classes: Mapping[str, tuple[int, int]]) -> dict[str, tuple[int, int]]:
    """Sort each class's right answers and samples."""
    return dict(sorted(classes.items(), key=lambda c: (c[1][0] / c[1][1], c[0])))


def class_mean(classes: Mapping[Any, tuple[int, int]]) -> float | None:
    """The mean over classes of the share of right answers, if any were tested."""
    return (
        fmean(right / count for right, count in classes.values()) if classes else None
    )


class Changes(NamedTuple):
    """How many distinct samples of a source were new to a task, and how many were not.

    :param known: Those that it had learned with the same label.
    :param relabelled: Those that it had learned with another.
    """

    new: int
    known: int
    relabelled: int


@dataclass(frozen=True)
class Learned:
    """What one source added to the model. It prints as a short report.

    :param improved: The task was there before.
    :param samples: How many the task has learned by now.
    :param accuracy: The mean over classes, with the task told: on the source's test
        part, or else on new samples that were left out in turn. ``None`` if no sample
        could be tested.
    :param by_class: Each class's right answers and samples there, the worst first.
    :param bytes: By how much the task files grew.
    :param overlaps: The share of those samples that each other task takes. No old
        sample is kept to try the reverse, but such confusion goes both ways.
    :param changes: The numbers ``new``, ``known`` and ``relabelled``.
    :param answers: In place of ``accuracy``, for a task that generates.
    """

    task: str
    improved: bool
    classes: int
    samples: int
    accuracy: float | None
    by_class: dict[str, tuple[int, int]]
    bytes: int
    overlaps: dict[str, float] = field(default_factory=dict)
    changes: Changes = field(default=Changes(0, 0, 0))
    answers: AnswerEvaluation | None = None

    def __str__(self) -> str:
        held_out = sum(count for _, count in self.by_class.values())
        worst = [f"{c} {a}/{n}" for c, (a, n) in self.by_class.items() if a < n]
        taken = [
            f"{s:.0%} go to {t}" for t, s in self.overlaps.items() if s >= _OVERLAP
        ]
        overlap = f"{', '.join(taken)}, so expect it to take some of theirs too"
        new, known, relabelled = self.changes
        verb = "Updated" if new or relabelled else "Nothing new for"
        accuracy = "not measured, since no class has a second sample to test"
        if self.accuracy is not None:
            accuracy = f"{self.accuracy:.1%} a class, on {held_out:,} held out"
        rows = {
            "samples": f"{new:,} new, {known:,} known, {relabelled:,} relabelled",
            "accuracy": accuracy,
            "worst classes": ", ".join(worst[:_WORST]) or "none",
            "added": f"{self.bytes:,} bytes",
            "overlap": overlap if taken else "none",
        }
        if self.answers is not None:
            rows["accuracy"] = (
                f"{self.answers.scores}, on {self.answers.samples:,} held out"
            )
            del rows["worst classes"]
        classes = f"{self.classes} classes, " if self.classes else ""
        shown = list(rows.items())[not self.improved : None if new or relabelled else 1]
        lines = [
            f"{verb if self.improved else 'Learned'} {self.task}: "
            f"{classes}{self.samples:,} samples",
            *(f"  {name:<15}{text}" for name, text in shown),
        ]
        return "\n".join(map(one_line, lines))
