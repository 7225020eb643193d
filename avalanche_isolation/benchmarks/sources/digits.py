"""Small sources made from scikit-learn's digits, which need no download."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.random import RandomState

from .arrays import array_split
from .sampling import split_off
from .source import Source, sorted_classes
from .targets import check_targets

# Images in [0, 1], their targets, and the names of any outputs or mask classes.
Drawing = tuple[np.ndarray, np.ndarray, tuple[str, ...]]
_TEST_SHARE = 0.2  # As for any source without a test part, by default.


def read_digits(name: str, objective: str) -> Source:
    """Draw one of :data:`DIGITS`, and hold out a fixed fifth of each digit."""
    from sklearn.datasets import load_digits  # A second to import, and rarely used.

    bundled = load_digits()
    random, values = RandomState(0), bundled.target
    images, targets, names = DIGITS[name](bundled.images / 16, values, random)
    check_targets(name, objective, targets)
    if objective == "classification":
        targets = targets.astype(str)
        names = sorted_classes(targets.tolist())
    pixels = np.rint(images * 255).astype(np.uint8)
    train, test = (
        array_split(name, objective, pixels[rows], targets[rows])
        for rows in split_off(np.arange(len(values)), values, _TEST_SHARE, random)
    )
    return Source(name, train, test, names)


def _plain(ink: np.ndarray, values: np.ndarray, random: RandomState) -> Drawing:
    return ink, values, ()


def _turned(ink: np.ndarray, values: np.ndarray, random: RandomState) -> Drawing:
    return 1 - np.rot90(ink, axes=(1, 2)), values, ()


def _coloured(ink: np.ndarray, values: np.ndarray, random: RandomState) -> Drawing:
    return _painted(ink, random.uniform(0.6, 1, (len(ink), 3)), random), values, ()


def _orientation(ink: np.ndarray, values: np.ndarray, random: RandomState) -> Drawing:
    turns = random.randint(4, size=len(ink))
    images = 1 - np.stack([np.rot90(*pair) for pair in zip(ink, turns, strict=True)])
    return images, np.array(["upright", "left", "upside down", "right"])[turns], ()


def _parity(ink: np.ndarray, values: np.ndarray, random: RandomState) -> Drawing:
    return _coloured(ink, np.array(["even", "odd"])[values % 2], random)


def _value(ink: np.ndarray, values: np.ndarray, random: RandomState) -> Drawing:
    return ink, (values - 4.5) / 3, ("value",)


def _shades(ink: np.ndarray, values: np.ndarray, random: RandomState) -> Drawing:
    levels = random.uniform(-1.5, 1.5, (len(ink), 2))
    pen, paper = (levels / 7.5 + [0.2, 0.8]).T[..., None, None]
    return ink * pen + (1 - ink) * paper, levels, ("pen", "paper")


def _pen(ink: np.ndarray, values: np.ndarray, random: RandomState) -> Drawing:
    levels = random.uniform(-1.5, 1.5, (len(ink), 3))
    return _painted(ink, levels / 4 + 0.6, random), levels, ("red", "green", "blue")


def _traits(ink: np.ndarray, values: np.ndarray, random: RandomState) -> Drawing:
    traits = {
        "even": values % 2 == 0,
        "above four": values > 4,
        "prime": np.isin(values, [2, 3, 5, 7]),
        "has a loop": np.isin(values, [0, 6, 8, 9]),
    }
    return ink, np.stack(list(traits.values()), 1), tuple(traits)


def _lines(ink: np.ndarray, values: np.ndarray, random: RandomState) -> Drawing:
    drawn = random.rand(len(ink), 2) < 0.5
    ink[drawn[:, 0], 4, :] = 1
    ink[drawn[:, 1], :, 1] = 1
    return 1 - ink, drawn, ("line across", "line down")


def _primaries(ink: np.ndarray, values: np.ndarray, random: RandomState) -> Drawing:
    lit = random.rand(len(ink), 3) < 0.5
    return _painted(ink, lit, random), lit, ("red", "green", "blue")


def _ink(ink: np.ndarray, values: np.ndarray, random: RandomState) -> Drawing:
    return _enlarged(ink), _enlarged(ink) > 0.5, ("paper", "digit")


def _crossed(ink: np.ndarray, values: np.ndarray, random: RandomState) -> Drawing:
    ink = _enlarged(ink)
    images, masks = np.stack([1 - ink] * 3, 3), (ink > 0.5).astype(np.uint8)
    line = np.arange(16) // 4 == random.randint(4, size=(len(ink), 1))
    images[line], masks[line] = (1, 0, 0), 2
    return images, masks, ("paper", "digit", "line")


def _painted_ink(ink: np.ndarray, values: np.ndarray, random: RandomState) -> Drawing:
    ink = _enlarged(ink)
    return _coloured(ink, values, random)[0], ink > 0.5, ("paper", "digit")


def _painted(ink: np.ndarray, pen: np.ndarray, random: RandomState) -> np.ndarray:
    """Draw each digit with its own colour of ``pen``, on dark and noisy paper."""
    pen = pen[:, None, None]
    paper = random.uniform(0, 0.35, pen.shape) + random.uniform(0, 0.2, (*ink.shape, 3))
    return ink[..., None] * pen + (1 - ink[..., None]) * paper


def _enlarged(ink: np.ndarray) -> np.ndarray:
    return ink.repeat(2, axis=1).repeat(2, axis=2)


DIGITS: dict[str, Callable[[np.ndarray, np.ndarray, RandomState], Drawing]] = {
    "digits": _plain,
    "digits_turned": _turned,
    "digits_coloured": _coloured,
    "digits_orientation": _orientation,
    "digits_parity": _parity,
    "digits_value": _value,
    "digits_shades": _shades,
    "digits_pen": _pen,
    "digits_traits": _traits,
    "digits_lines": _lines,
    "digits_primaries": _primaries,
    "digits_ink": _ink,
    "digits_crossed": _crossed,
    "digits_coloured_ink": _painted_ink,
}
