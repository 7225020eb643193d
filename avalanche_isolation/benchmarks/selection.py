"""Choosing a source's classes, and its rows for training, validation and test."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import RandomState

from .._errors import Problem, raise_any, refusal
from .._files import readable
from .info import SourceInfo
from .options import Options
from .outputs import Outputs, class_outputs, mask_classes, mask_outputs, vector_outputs
from .rendering import Originals
from .sources.cache import Pixels
from .sources.decoding import decode_source, originals
from .sources.images import Format
from .sources.sampling import limit, split_off_groups
from .sources.source import Source, digest, listed

Inputs = Pixels | list[str]
_THUMBNAIL = (32, 32)


@dataclass(frozen=True)
class Portion:
    """Some rows of a pixel file or of a list of texts, and the target of each.

    :param originals: The images to train on, if the pixel file has only thumbnails.
    """

    inputs: Inputs
    rows: np.ndarray
    targets: np.ndarray
    originals: Originals | None


@dataclass(frozen=True)
class Selection:
    """A decoded source, with its output names and a portion for each stream."""

    names: dict[int, str]
    portions: dict[str, Portion]
    info: SourceInfo
    notes: tuple[str, ...]

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.names.values())


@dataclass(frozen=True)
class _Contents:
    """The inputs and labels of a source's training part and any test part."""

    inputs: Sequence[Inputs]
    labels: list[list[str]]
    sha256: str
    unreadable: dict[str, str]
    bits: int | None = None
    notes: Sequence[str] = ()
    originals: Sequence[Originals | None] = (None,)


def select(source: Source, wanted: Sequence[str] | None, options: Options) -> Selection:
    """Decode the ``wanted`` classes of a source and draw its portions."""
    if options.tokenizer is None:
        contents = _images(source, wanted, options)
    else:
        contents = _texts(source, wanted)
    unreadable = {readable(place): why for place, why in contents.unreadable.items()}
    if not options.skip_unreadable:
        files = options.tokenizer is None and not source.unreadable
        verbs = "repair, shrink" if files else "correct"
        remedy = f"{verbs} or remove it, or pass skip_unreadable=True"
        raise_any(Problem(place, why, remedy) for place, why in unreadable.items())
    if not any(contents.labels):
        reason = f"has no readable {options.noun}"
        raise refusal(source.name, reason, "check its files and classes")
    outputs = _outputs(source, contents, wanted, options.objective)

    groups = np.arange(len(contents.labels[0]))
    if not source.public:
        first: dict[Hashable, int] = {}
        keys = _identities(contents.inputs[0], groups, options)
        groups = np.array([first.setdefault(k, row) for row, k in enumerate(keys)], int)
    rows = _draw(source, outputs.strata[0], outputs.strata[-1], groups, options)
    portions = {}
    for stream, chosen in rows.items():
        side = -1 if stream == "test" else 0
        targets = outputs.targets[side][chosen]
        portions[stream] = Portion(
            contents.inputs[side], chosen, targets, contents.originals[side]
        )

    notes = [*source.notes, *contents.notes]
    if unreadable:
        notes.append(f"skipped {len(unreadable)} unreadable {options.noun}(s)")
    notes += _absences(outputs.names, portions, options)
    notes += _copies(groups, contents.labels[0], options.noun)
    notes += _overlaps(source, portions, options)
    name = readable(source.name)
    info = SourceInfo(
        name,
        source.file and readable(source.file),
        source.sha256 or contents.sha256,
        train=len(rows["train"]),
        valid=len(rows.get("valid", ())),
        test=len(rows["test"]),
        skipped=tuple(unreadable),
        bit_depth=contents.bits,
        columns=source.columns,
    )
    return Selection(
        outputs.names, portions, info, tuple(f"{name}: {n}" for n in notes)
    )


def _images(
    source: Source, wanted: Sequence[str] | None, options: Options
) -> _Contents:
    form = options.form
    splits = [split for split in (source.train, source.test) if split]
    cached = options.cached(sum(split.length for split in splits))
    # Thumbnails suffice to find unreadable files and copies, and to hash the source.
    stored = form if cached else Format(_THUMBNAIL, form.channels)
    parts, bits, notes = decode_source(source, stored, wanted)
    on_demand = [
        None
        if cached
        else Originals(
            originals(split, part, wanted),
            replace(form, bits=bits),
            options.train_transform or options.eval_transform,
            options.eval_transform,
        )
        for split, part in zip(splits, parts, strict=True)
    ]
    return _Contents(
        [part.pixels for part in parts],
        [part.labels for part in parts],
        digest([(part.pixels.path.stem, part.labels) for part in parts]),
        source.unreadable
        | {path: why for part in parts for path, why in part.unreadable.items()},
        bits,
        notes,
        on_demand,
    )


def _texts(source: Source, wanted: Sequence[str] | None) -> _Contents:
    parts = [
        [sample for sample in split.samples() if not wanted or sample[1] in wanted]
        for split in (source.train, source.test)
        if split
    ]
    return _Contents(
        [[text for text, _ in part] for part in parts],
        [[label for _, label in part] for part in parts],
        digest(parts),
        source.unreadable,
    )


def _outputs(
    source: Source, contents: _Contents, wanted: Sequence[str] | None, objective: str
) -> Outputs:
    if objective == "classification":
        return class_outputs(contents.labels, wanted or source.classes)
    if objective == "segmentation":
        parts = [part for part in contents.inputs if isinstance(part, Pixels)]
        return mask_outputs(source, parts)
    return vector_outputs(source, contents.labels)


def _draw(
    source: Source,
    train_labels: np.ndarray,
    test_labels: np.ndarray,
    groups: np.ndarray,
    options: Options,
) -> dict[str, np.ndarray]:
    # A stream of random numbers for each choice, so that no option moves another.
    cut, train_draw, test_draw, valid_draw = (
        RandomState([options.seed, choice]) for choice in range(4)
    )
    train, test = np.arange(len(train_labels)), np.arange(len(test_labels))
    if source.test is None:
        share = options.test_fraction
        train, test = split_off_groups(train, train_labels, groups, share, cut)
    raise_any(
        _too_low(source.name, "train_limit", options.train_limit, train_labels[train]),
        _too_low(source.name, "test_limit", options.test_limit, test_labels[test]),
    )
    rows = {
        "train": limit(train, train_labels, options.train_limit, train_draw),
        "test": limit(test, test_labels, options.test_limit, test_draw),
    }
    if options.validation:
        rows["train"], rows["valid"] = split_off_groups(
            rows["train"], train_labels, groups, options.validation, valid_draw
        )
    return rows


def _too_low(
    place: str, option: str, count: int | None, labels: np.ndarray
) -> Iterator[Problem]:
    classes = len(np.unique(labels))
    if count is not None and count < classes:
        reason = f"{option}={count} cannot hold its {classes} classes"
        yield Problem(place, reason, "raise the limit, or choose fewer classes")


def _identities(inputs: Inputs, rows: np.ndarray, options: Options) -> list[Hashable]:
    """Give each row a key that its exact copies share."""
    if isinstance(inputs, Pixels):
        images = inputs.array[:, : options.form.channels]
        return [hashlib.sha256(images[row].tobytes()).digest() for row in rows]
    return [inputs[row] for row in rows]


def _absences(
    names: dict[int, str], portions: dict[str, Portion], options: Options
) -> Iterator[str]:
    if options.objective == "regression":
        return
    for stream, portion in portions.items():
        if options.objective == "segmentation" and isinstance(portion.inputs, Pixels):
            present = mask_classes(portion.inputs, portion.rows)
        elif options.objective == "multilabel":
            present = set(portion.targets.nonzero()[1].tolist())
        else:
            present = set(portion.targets.tolist())
        if absent := [name for label, name in names.items() if label not in present]:
            yield f"no {stream} {options.noun} of {listed(absent)}"


def _copies(groups: np.ndarray, labels: list[str], noun: str) -> Iterator[str]:
    """Report copies; ``groups`` holds the first row that each row is equal to."""
    copies = np.flatnonzero(groups != np.arange(len(groups)))
    if len(copies):
        clashes = sum(labels[row] != labels[groups[row]] for row in copies)
        more = f", {clashes} of them with another label" if clashes else ""
        yield f"{len(copies)} {noun}(s) are copies of others{more}"


def _overlaps(
    source: Source, portions: dict[str, Portion], options: Options
) -> Iterator[str]:
    held_out = ["test"] if source.public else [s for s in portions if s != "train"]
    train, *others = (
        _identities(portions[stream].inputs, portions[stream].rows, options)
        for stream in ("train", *held_out)
    )
    seen, noun = set(train), options.noun
    for stream, keys in zip(held_out, others, strict=True):
        if count := sum(key in seen for key in keys):
            yield (
                f"{count} of {len(keys)} {stream} {noun}s are also training {noun}s, "
                "which flatters the scores"
            )
