"""What every reader returns: a source whose inputs have not been decoded yet."""

from __future__ import annotations

import hashlib
import json
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..._files import readable

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")
_MOST_LISTED = 20  # Names in one message.


@dataclass(frozen=True)
class Split:
    """The training or the test part of a source.

    :param samples: Yields each input (a path, an array, a PIL image or a text) with
        its label, which for classification is the name of its class.
    :param stamp: Changes whenever the samples do. Without one they are read anew.
    :param parallel: The images are files, which several threads may decode.
    :param image: Reads the image at one position, where keeping all of them would
        fill the memory.
    """

    samples: Callable[[], Iterable[tuple[Any, str]]]
    length: int
    stamp: str | None = None
    parallel: bool = False
    image: Callable[[int], Any] | None = None


@dataclass(frozen=True)
class Source:
    """One dataset.

    :param splits: The training part, and the test part if it has its own.
    :param classes: Every class or output name in label order, if known before reading.
    :param sha256: The hash of ``file``, if that is a single file.
    :param notes: Oddities that the user should hear of.
    :param public: It is a known dataset. Published results rest on how its rows are
        drawn, so copies among them are not kept together.
    :param unreadable: The rows of a table that hold no sample, and why.
    :param columns: Those of a table that hold the inputs and the labels.
    :param bit_depth: The bits in use in its pixels, once they are decoded.
    """

    name: str
    splits: Sequence[Split]
    classes: tuple[str, ...] = ()
    file: str | None = None
    sha256: str | None = None
    notes: tuple[str, ...] = ()
    public: bool = False
    unreadable: dict[str, str] = field(default_factory=dict)
    columns: tuple[str, ...] = ()
    bit_depth: int | None = None


def class_name(label: object) -> str:
    """Spell a class one way: macOS stores accents as separate characters."""
    return unicodedata.normalize("NFC", readable(str(label)))


def plain_text(cell: str) -> str:
    """Trim a text, and replace no-break spaces and the halves of emoji."""
    return readable(cell).strip().replace("\N{NO-BREAK SPACE}", " ")


def sorted_classes(names: Iterable[str]) -> tuple[str, ...]:
    """List distinct names: whole numbers by value, then the rest alphabetically."""

    def key(name: str) -> tuple[bool, int, str]:
        number = name.removeprefix("-").isdecimal()
        return not number, int(name) if number else 0, name

    return tuple(sorted(set(names), key=key))


def distinct_names(names: Iterable[object]) -> tuple[str, ...]:
    """Name classes by a dataset's own list, keeping namesakes apart by their label."""
    spelled = [class_name(name) for name in names]
    return tuple(
        f"{name} ({label})" if spelled.count(name) > 1 else name
        for label, name in enumerate(spelled)
    )


def digest(*parts: object) -> str:
    """Hash JSON-ready values."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def listed(names: Sequence[str]) -> str:
    """Quote the first names for a message, and count the rest."""
    rest = len(names) - _MOST_LISTED
    return ", ".join(map(repr, names[:_MOST_LISTED])) + f" and {rest} more" * (rest > 0)


def counted_note(names: Sequence[str], fact: str) -> tuple[str, ...]:
    """A note such as ``2 files are not used: 'a', 'b'``, if there are any names."""
    return (f"{len(names)} {fact}: {listed(names)}",) if names else ()
