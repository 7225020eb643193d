"""Telling classes from other values, and matching the spellings of one class."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from decimal import Decimal

from ..._errors import IsolationError, refusal
from .source import Source, Split, class_name, digest, listed

# What programs and people write where a label is missing. "None" is not among them,
# since it is a common class, as in "None", "Mild" and "Severe".
_NOT_LABELLED = re.compile(
    r"#?n/a|n\.a\.|<na>|nan|\(?null\)?|\\n|(un|not )labell?ed|tbd"
    r"|#(ref!|value!|name\?|div/0!|num!|null!)",
    re.IGNORECASE,
)
# These are such marks unless another class is of their kind, as "EU" is of "NA"'s.
_DOUBTFUL = {
    r"NA": r"[A-Z]{2,4}",
    r"\?+|[-\u2013\u2014]+": r"\W+",
    r"(?i)[-+]?inf(inity)?": r".*[^\W\d].*",
}
_BRACKETED = re.compile(r"\[.*]|\(.*\)|\{.*}", re.DOTALL)
_SECOND_ITEM = re.compile(r",\s*[^\s)]|[\d.'] +[\d']")  # NumPy writes no commas.
_PART = re.compile(r"[^,;|\s][^,;|\n]*")
_RATING = re.compile(r"-?\d+,(00?|50?|25|75)")  # With a decimal comma, so no list.
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")
_AMOUNT = re.compile(rf"[$€£]? ?({_NUMBER.pattern})( ?[%€]| [A-Za-z°]{{1,3}})?")
# Scales of ratings and lists of versions stay below these counts of distinct numbers.
_MOST_FRACTIONS, _MOST_RARE_NUMBERS = 50, 10


def spellings(labels: Iterable[str]) -> dict[str, str]:
    """Give each distinct label its class.

    A label stays as typed, but ``2.0`` is ``2`` where the other numbers are plain and
    whole, and the shortest spelling of one number names its class.
    """
    typed = {label: _without_exponent(class_name(label)) for label in labels}
    numbers = set(filter(_NUMBER.fullmatch, typed.values()))
    whole = {
        name: as_whole_number(name)
        for name in sorted(numbers, key=lambda n: (len(n), n))
    }
    if numbers & {*whole.values()} and not re.search("[.,]", "".join(whole.values())):
        return {label: whole.get(name, name) for label, name in typed.items()}
    shortest = {number: name for name, number in reversed(whole.items())}
    return {label: shortest.get(whole.get(n, n), n) for label, n in typed.items()}


def _without_exponent(label: str) -> str:
    """Undo what nobody types: a spreadsheet's 1.00E+00, and digits of another width."""
    if re.fullmatch(r"-?\d([.,]\d+)?[eE][+-]\d\d", label):
        number = Decimal(label.replace(",", "."))
        return str(int(number)) if number == int(number) else label
    return unicodedata.normalize("NFKC", label) if _NUMBER.fullmatch(label) else label


def as_whole_number(label: str) -> str:
    """Spell ``1.0`` and ``1,00`` as ``1``, and leave other labels as they are."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", label)


def folded(label: str) -> str:
    """Spell a label without its case, its width and a final full stop."""
    return as_whole_number(unicodedata.normalize("NFKC", label).casefold().rstrip("."))


def alike_notes(classes: Collection[str]) -> Iterator[str]:
    """Report classes that may be one class with a slip of the keyboard."""
    counts = Counter(map(folded, classes))
    if alike := [name for name in classes if counts[folded(name)] > 1]:
        how = "case, width or a final full stop"
        yield f"labels that differ only in {how} are kept apart: {listed(alike)}"


def missing_marks(labels: Collection[str]) -> set[str]:
    """Find the labels that say that a row has none."""
    marks = set(filter(_NOT_LABELLED.fullmatch, labels))
    for mark, kind in _DOUBTFUL.items():
        found = {label for label in labels if re.fullmatch(mark, label)}
        if not any(re.fullmatch(kind, label) for label in {*labels} - marks - found):
            marks |= found
    return marks


def check_classes(place: str, column: str, counts: Mapping[str, int]) -> None:
    """Refuse a column of combinations of labels, or of measurements.

    :param counts: The number of rows that have each label.
    """
    if example := next(_combinations(counts), None):
        raise several_labels(place, column, example)
    if _are_measurements(counts):
        reason = (
            f"its column {column!r} holds measurements, not classes: {len(counts)} "
            f"different numbers, such as {listed(list(counts)[:3])}"
        )
        remedy = (
            "group them into a few named ranges, or name another as label_column=; if "
            "they are codes of classes, put a letter before each"
        )
        raise refusal(place, reason, remedy)


def several_labels(place: str, column: str, example: object) -> IsolationError:
    """Build the refusal of a cell with several labels."""
    reason = (
        f"its column {column!r} has several labels in a cell, as in {example!r:.60}"
    )
    remedy = (
        "keep one label in each row, or give each label a column of yes and no and "
        "learn each column as a task of its own, with label_column=; if that is the "
        "name of one class, write it without the separator"
    )
    return refusal(place, reason, remedy)


def _combinations(labels: Collection[str]) -> Iterator[str]:
    """Yield the labels that list several others, which ``Paris, France`` does not."""
    if 2 * len(lists := list(filter(_BRACKETED.fullmatch, labels))) > len(labels):
        yield from filter(_SECOND_ITEM.search, lists)
    parts = {label: [part.strip() for part in _PART.findall(label)] for label in labels}
    if all(len(parts[each]) < 2 or _RATING.fullmatch(each) for each in labels):
        return
    holders, first = defaultdict(set), defaultdict(set)
    for label, own in parts.items():
        for position, part in enumerate(own):
            holders[part].add(label)
            first[part].add(position == 0)
    for label, own in parts.items():
        shared = [len(holders[part]) > 1 for part in own]
        # The parts of a name keep their places. Those of a list move or stand alone.
        free = any(part in labels or len(first[part]) > 1 for part in own)
        unspaced = re.search(r"[^\W\d],[^\W\d]", label)
        if len(own) > 1 and ((all(shared) and free) or (any(shared) and unspaced)):
            yield label


def _are_measurements(counts: Mapping[str, int]) -> bool:
    amounts = list(filter(None, map(_AMOUNT.fullmatch, counts)))
    if len(amounts) < len(counts) or len(counts) <= _MOST_RARE_NUMBERS:
        return False
    rare = 2 * len(counts) > sum(counts.values())
    numbers = [float(amount[1].replace(",", ".")) for amount in amounts]
    if all(number.is_integer() for number in numbers):
        return rare and max(numbers) - min(numbers) >= 2 * len(counts)  # Ids are dense.
    return rare or len(counts) > _MOST_FRACTIONS


def respelled(
    source: Source, known: Collection[str], key: Callable[[str], str] = folded
) -> Source:
    """Name a source's classes as ``known`` does, where they have the same ``key``.

    A class stays apart where the difference seems meant: if both spellings are in the
    source or in ``known``, or if it is a single letter.
    """
    own, theirs = Counter(map(key, source.classes)), Counter(map(key, known))
    by_key = {key(name): name for name in known}
    names = {
        name: by_key[key(name)]
        for name in source.classes
        if name not in known
        and own[key(name)] == theirs[key(name)] == 1
        and not (len(name) == 1 and name.isalpha())
    }
    classes = tuple(names.get(name, name) for name in source.classes)
    notes = [
        f"its label {name!r} is read as the known class {other!r}"
        for name, other in names.items()
        if as_whole_number(name) != as_whole_number(other)
    ]
    if key is folded and not {*classes} <= {*known}:
        notes += alike_notes(dict.fromkeys([*known, *classes]))

    def renamed(split: Split) -> Split:
        return replace(
            split,
            samples=lambda: ((x, names.get(y, y)) for x, y in split.samples()),
            stamp=split.stamp and digest(split.stamp, names),
        )

    if names:
        splits = list(map(renamed, source.splits))
        source = replace(source, splits=splits, classes=classes)
    return replace(source, notes=tuple(dict.fromkeys([*source.notes, *notes])))
