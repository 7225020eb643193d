"""Choosing each source's classes, and its rows for training, validation and test."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.random import RandomState

from .._errors import IsolationError, Problem, raise_any, refusal
from .._files import readable, user_path
from .decoding import Contents, read_contents
from .info import SourceInfo
from .options import Options
from .sequences import tag_names
from .sources import targets
from .sources.labelled_tables import Reading
from .sources.labels import as_whole_number, respelled
from .sources.resolve import open_source
from .sources.sampling import limit, split_off_groups
from .sources.source import Source, listed

T = TypeVar("T")
# No source is opened while one of these options is wrong.
_NEEDED_TO_OPEN = ("objective", "text_column", "label_column")


class Portion(NamedTuple):
    """Some rows of a source's training or test part, and the target of each."""

    contents: Contents
    rows: np.ndarray
    targets: np.ndarray


class Selection(NamedTuple):
    """A source that is read, with its output names and a portion for each stream."""

    names: dict[int, str]
    portions: dict[str, Portion]
    info: SourceInfo
    notes: list[str]


def select(options: Options, problems: Sequence[Problem]) -> list[Selection]:
    """Open and read every source. One error names all that is wrong at each stage.

    :param problems: Those that are known already.
    """
    # Nothing is fetched for a request that is bound to fail.
    if options.download or any(p.place in _NEEDED_TO_OPEN for p in problems):
        raise_any(problems)
    learned = list(options.earlier.names.values())
    columns = map(options.for_each_source, ("text_column", "label_column"))
    readings = [
        Reading(options.modality, text, label, learned, bool(subset))
        for subset, text, label in zip(options.subsets, *columns, strict=False)
    ]
    how = options.goal, user_path(options.data_root or "data"), options.download
    pairs = enumerate(zip(options.sources, readings, strict=False))
    sources = _each(open_source, [(*pair, *how, i) for i, pair in pairs], problems)
    sources = list(_respelled(sources, options))
    raise_any(_class_problems(sources, [s.classes for s in sources], options))
    requested = zip(sources, options.subsets, strict=True)
    selections = _each(_select, ((*pair, options) for pair in requested))
    found = [list(selection.names.values()) for selection in selections]
    raise_any(_class_problems(sources, found, options))
    return selections


def _each(
    step: Callable[..., T], calls: Iterable[Any], known: Sequence[Problem] = ()
) -> list[T]:
    """Make every call, and only then raise the problems of all of them."""
    results, problems = [], list(known)
    for arguments in calls:
        try:
            results.append(step(*arguments))
        except IsolationError as error:
            problems += error.problems
    raise_any(problems)
    return results


def _respelled(sources: Sequence[Source], options: Options) -> Iterator[Source]:
    """Spell each class as the user's subset, the model or an earlier domain does."""
    shared = options.scenario == "domain" and options.goal.has_classes
    seen: list[str] = []
    for source, subset in zip(sources, options.subsets, strict=True):
        if shared and options.earlier.names:
            source = respelled(source, list(options.earlier.names.values()))
        yield (source := respelled(source, subset or {*seen}, as_whole_number))
        seen += source.classes if shared else ()


def _class_problems(
    sources: Sequence[Source], classes: Sequence[Sequence[str]], options: Options
) -> Iterator[Problem]:
    """Check the subsets against each source's classes, where those are known yet."""
    places, subsets = [readable(source.name) for source in sources], options.subsets
    if options.scenario == "domain" and len(set(subsets)) == 1:
        # A class that only some domains lack is reported later, not refused.
        shared = tuple(dict.fromkeys(name for own in classes for name in own))
        places, classes = ["the stream"], [shared if all(classes) else ()]
    for place, subset, own in zip(places, subsets, classes, strict=False):
        if own and (unknown := [name for name in subset if name not in own]):
            reason = f"has no class {listed(unknown)}"
            yield Problem(place, reason, f"choose from {listed(own)}")


def _select(source: Source, wanted: Sequence[str], options: Options) -> Selection:
    """Read the ``wanted`` classes of a source, or all, and draw its portions."""
    verbs = "correct" if source.unreadable else "repair, shrink"  # Rows, or files.
    source, parts = read_contents(source, wanted, options)
    unreadable = {readable(place): why for place, why in source.unreadable.items()}
    if not options.skip_unreadable:
        remedy = f"{verbs} or remove it, or pass skip_unreadable=True"
        raise_any(Problem(place, why, remedy) for place, why in unreadable.items())
    if not any(labels := [part.labels for part in parts]):
        reason = f"has no readable {options.modality}"
        raise refusal(source.name, reason, "check its files and classes")
    if options.goal.has_classes:
        names, values = targets.class_outputs(labels, wanted or source.classes)
    elif options.goal.per_token:
        names = {} if options.goal.generates else tag_names(labels)
        values = [np.zeros(len(split), np.int64) for split in labels]
    elif options.goal.per_pixel:
        names, values = targets.mask_outputs(source, [p.inputs.masks for p in parts])
    else:
        names, values = targets.vector_outputs(source, labels)

    first_copies = np.arange(len(labels[0]))
    if not source.public:
        first: dict[Hashable, int] = {}
        for row in range(len(first_copies)):
            first_copies[row] = first.setdefault(parts[0].identity(row), row)
    portions = {}
    for stream, rows in _draw(source, values, first_copies, options).items():
        side = -1 if stream == "test" else 0
        portions[stream] = Portion(parts[side], rows, values[side][rows])

    notes = [*source.notes]
    if unreadable:
        notes.append(f"skipped {len(unreadable)} unreadable {options.modality}(s)")
    notes += () if options.goal.per_token else _absences(names, portions, options)
    notes += _copies(first_copies, labels[0], options.modality)
    notes += _overlaps(source, portions, options.modality)
    sizes = {"valid": 0, "test": 0} | {
        stream: len(p.rows) for stream, p in portions.items()
    }
    info = SourceInfo(
        name := readable(source.name),
        source.file and readable(source.file),
        str(source.sha256),
        **sizes,
        skipped=tuple(unreadable),
        bit_depth=source.bit_depth,
        columns=source.columns,
    )
    return Selection(names, portions, info, [f"{name}: {note}" for note in notes])


def _draw(
    source: Source, values: list[np.ndarray], groups: np.ndarray, options: Options
) -> dict[str, np.ndarray]:
    """Draw each stream's rows, in the proportions of the classes if there are any."""
    strata = [v if options.goal.has_classes else np.zeros(len(v), int) for v in values]
    labels = {"train": strata[0], "test": strata[-1]}
    rows = {stream: np.arange(len(own)) for stream, own in labels.items()}
    # A stream of random numbers for each choice, so that no option moves another.
    choices = enumerate(("cut", "train", "test", "valid"))
    random = {name: RandomState([options.seed, number]) for number, name in choices}
    if len(source.splits) == 1 and not options.test_fraction:
        del rows["test"]
    elif len(source.splits) == 1:
        rows["train"], rows["test"] = split_off_groups(
            rows["train"], strata[0], groups, options.test_fraction, random["cut"]
        )
    problems = []
    for stream, most in zip(
        rows, (options.train_limit, options.test_limit), strict=False
    ):
        classes = len(np.unique(labels[stream][rows[stream]]))
        if most is not None and most < classes:
            reason = f"{stream}_limit={most} cannot hold its {classes} classes"
            remedy = "raise the limit, or choose fewer classes"
            problems.append(Problem(source.name, reason, remedy))
        else:
            rows[stream] = limit(rows[stream], labels[stream], most, random[stream])
    raise_any(problems)
    if options.validation:
        rows["train"], rows["valid"] = split_off_groups(
            rows["train"], strata[0], groups, options.validation, random["valid"]
        )
    return rows


def _absences(
    names: dict[int, str], portions: dict[str, Portion], options: Options
) -> Iterator[str]:
    for stream, (contents, rows, values) in portions.items():
        masks = (contents.inputs.masks[row] for row in rows)
        own = masks if options.goal.per_pixel else values
        present = targets.count_outputs(options.goal, own)
        if absent := [name for label, name in names.items() if not present[label]]:
            yield f"no {stream} {options.modality} of {listed(absent)}"


def _copies(first_copies: np.ndarray, labels: list[str], noun: str) -> Iterator[str]:
    """Report copies, given the first row that each row is equal to."""
    copies = np.flatnonzero(first_copies != np.arange(len(labels)))
    if len(copies):
        clashes = sum(labels[row] != labels[first_copies[row]] for row in copies)
        more = f", {clashes} of them with another label" if clashes else ""
        yield f"{len(copies)} {noun}(s) are copies of others{more}"


def _overlaps(source: Source, portions: dict[str, Portion], noun: str) -> Iterator[str]:
    keys = {stream: map(p.contents.identity, p.rows) for stream, p in portions.items()}
    seen = set(keys.pop("train"))
    for stream in keys.keys() & {"test"} if source.public else keys:
        if count := sum(key in seen for key in keys[stream]):
            yield (
                f"{count} of {len(portions[stream].rows)} {stream} {noun}s are also "
                f"training {noun}s, which flatters the scores"
            )
