"""Means, standard deviations and paired differences over seeds."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import NamedTuple

from avalanche_isolation._errors import refusal, suggest
from avalanche_isolation.experiments.results import Group, Result, Run

_CONFIDENCE = 0.95
MEASURES = (
    *("acc", "bwt", "fwt", "used_params", "train_seconds", "cpu_seconds", "steps"),
    *("stored_bytes", "router_bytes", "used_fraction", "routing_acc"),
    *("told_task_acc", "bytes_per_task", "subnetworks", "longest_delay"),
    "exact_match",
)


class Spread(NamedTuple):
    """A mean, and the sample standard deviation if there are two values or more."""

    mean: float
    sd: float | None


def spread(values: Iterable[float | None]) -> Spread | None:
    """Summarise the values that are not ``None``."""
    known = [value for value in values if value is not None]
    if not known:
        return None
    return Spread(fmean(known), stdev(known) if len(known) > 1 else None)


def _edge_warnings(group: Group) -> Iterator[str]:
    for key, chosen in group.chosen.items():
        tried = [trial["values"][key] for trial in group.tuning]
        if not all(type(value) in (int, float) for value in tried):
            continue
        # Nothing lies below a rate or a penalty of 0.
        if len(set(tried)) > 1 and chosen and chosen in (min(tried), max(tried)):
            end = "lowest" if chosen == min(tried) else "highest"
            yield (
                f"On {group.stream}, tuning chose {key}={chosen:g}, the {end} value in "
                "its grid. A better one may lie beyond it: extend the grid."
            )


@dataclass(frozen=True)
class Summary:
    """The runs of one stream, model and method.

    ``summary["acc"]`` gives that measure's mean and its sample standard deviation over
    the seeds, which is ``None`` for a single seed. Any number in a ``Result`` can be
    read in this way. All but the last two of these are columns of ``results.csv``:

    ``acc``, ``bwt``, ``fwt``
        Accuracy and transfer in percent, or the score of another objective.
    ``routing_acc``
        The percentage of samples that the router sent to their own experience.
    ``told_task_acc``
        The accuracy if each experience's own subnetwork answers, without the router.
    ``stored_bytes``, ``router_bytes``
        The size of what prediction needs, with masks and any replay buffer. The router
        is counted apart.
    ``bytes_per_task``
        The mean size of what one task has for itself.
    ``used_params``, ``used_fraction``
        The number of weights that tasks own or hold privately, and the owned share of
        the shared weights.
    ``train_seconds``, ``cpu_seconds``, ``steps``
        The wall time, processor time and gradient steps of training, with searches and
        without evaluation.
    ``subnetworks``, ``longest_delay``
        On an online stream, the number of tasks that were found, and the most samples
        that a change took to detect.
    ``exact_match``
        In generation, the percentage of answers that are right word for word.
    ``calibration_error``
        The expected calibration error of the final class probabilities, from 0 to 1.
    ``unknown_auroc``
        How well ``familiarity`` tells learned from unseen experiences halfway through
        the stream. 0.5 is chance and 1 is perfect.

    :param results: The results by seed.
    """

    study: str
    group: Group
    results: dict[int, Result]

    @property
    def setting(self) -> tuple[str, str, str]:
        """The study, stream and model, within which methods are compared."""
        return self.study, self.group.stream, self.group.model

    @property
    def first(self) -> Result:
        """The result of the first seed."""
        return next(iter(self.results.values()))

    @property
    def warnings(self) -> list[str]:
        """The runs' warnings, and one for each tuned value at the edge of its grid."""
        said = [text for result in self.results.values() for text in result.warnings]
        return list(dict.fromkeys([*said, *_edge_warnings(self.group)]))

    def __getitem__(self, measure: str) -> Spread | None:
        return spread(getattr(result, measure) for result in self.results.values())


@dataclass(frozen=True)
class Difference:
    """One method's accuracy minus the reference's, seed by seed.

    :param interval: The 95% Student's t interval of the mean. It needs two seeds, and
        is not corrected for comparing many methods.
    """

    summary: Summary
    reference: str
    by_seed: dict[int, float]
    mean: float
    interval: tuple[float, float] | None


def summarise(runs: Iterable[Run]) -> list[Summary]:
    """Gather the seeds of each stream, model and method, in the protocol's order."""
    found: dict[tuple[str, ...], Summary] = {}
    for run in runs:
        key = (run.study, run.group.stream, run.group.model, run.group.method)
        summary = found.setdefault(key, Summary(run.study, run.group, {}))
        summary.results[run.result.cell.seed] = run.result
    return list(found.values())


def paired_differences(
    summaries: Sequence[Summary], reference: str
) -> list[Difference]:
    """Compare each method with the one labelled ``reference``, on the seeds of both."""
    from scipy.special import stdtrit

    references = {s.setting: s for s in summaries if s.group.method == reference}
    if not references:
        remedy = suggest(reference, {s.group.method for s in summaries})
        raise refusal("reference", f"no run is labelled {reference!r}", remedy)
    differences = []
    for summary in summaries:
        theirs = references.get(summary.setting)
        if theirs is None or theirs is summary:
            continue
        by_seed = {
            seed: (result.acc or 0.0) - (theirs.results[seed].acc or 0.0)
            for seed, result in summary.results.items()
            if seed in theirs.results
        }
        if (gain := spread(by_seed.values())) is None:
            continue
        interval, n = None, len(by_seed)
        if gain.sd is not None:
            half = float(stdtrit(n - 1, (1 + _CONFIDENCE) / 2)) * gain.sd / math.sqrt(n)
            interval = (gain.mean - half, gain.mean + half)
        differences.append(Difference(summary, reference, by_seed, gain.mean, interval))
    return differences
