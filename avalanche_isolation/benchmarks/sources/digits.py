"""Small sources made from scikit-learn's digits, which need no download."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import RandomState

from ...subnets.objectives import Objective
from .sampling import split_off
from .source import Source, Split, digest, sorted_classes
from .targets import check_targets, labelled, name_of

# Images in [0, 1], their targets, and the names of any outputs or mask classes.
Drawing = tuple[np.ndarray, np.ndarray, tuple[str, ...]]
_TEST_SHARE = 0.2  # As for any source without a test part, by default.
_FULL_INK = 16  # The largest value in scikit-learn's images.
_COLOURS = ("red", "green", "blue")


def read_digits(name: str, objective: Objective) -> Source:
    """Draw one of :data:`DIGITS`, and hold out a fixed fifth of each digit."""
    from sklearn.datasets import load_digits  # A second to import, and rarely used.

    bundled, random = load_digits(), RandomState(0)
    drawings = _Drawings(bundled.images / _FULL_INK, bundled.target, random)
    images, targets, names = getattr(drawings, name)()
    check_targets(name, objective, targets)
    if objective.has_classes:
        targets = targets.astype(str)
        names = sorted_classes(targets.tolist())
    pixels = np.rint(images * 255).astype(np.uint8)

    def split(rows: np.ndarray) -> Split:
        x, y = pixels[rows], targets[rows]
        contents = hashlib.sha256(x.tobytes() + y.tobytes()).hexdigest()
        stamp = digest(contents, x.shape, name_of(objective))
        return Split(
            lambda: map(partial(labelled, name, objective), x, y), len(x), stamp
        )

    sides = split_off(np.arange(len(pixels)), bundled.target, _TEST_SHARE, random)
    return Source(name, list(map(split, sides)), names)


@dataclass
class _Drawings:
    """Each public method draws the source of its name.

    The numbers here are the sources' definition. They keep pixels in [0, 1], and give
    the targets of regression a deviation near 1.
    """

    ink: np.ndarray
    values: np.ndarray
    random: RandomState

    def digits(self) -> Drawing:
        return self.ink, self.values, ()

    def digits_turned(self) -> Drawing:
        return 1 - np.rot90(self.ink, axes=(1, 2)), self.values, ()

    def digits_coloured(self) -> Drawing:
        return self._painted(self.ink), self.values, ()

    def digits_orientation(self) -> Drawing:
        turns = self.random.randint(4, size=len(self.ink))
        images = 1 - np.stack(list(map(np.rot90, self.ink, turns)))
        return images, np.array(["upright", "left", "upside down", "right"])[turns], ()

    def digits_parity(self) -> Drawing:
        return self._painted(self.ink), np.array(["even", "odd"])[self.values % 2], ()

    def digits_value(self) -> Drawing:
        return self.ink, (self.values - 4.5) / 3, ("value",)

    def digits_shades(self) -> Drawing:
        levels = self.random.uniform(-1.5, 1.5, (len(self.ink), 2))
        pen, paper = (levels / 7.5 + [0.2, 0.8]).T[..., None, None]
        return self.ink * pen + (1 - self.ink) * paper, levels, ("pen", "paper")

    def digits_pen(self) -> Drawing:
        levels = self.random.uniform(-1.5, 1.5, (len(self.ink), 3))
        return self._painted(self.ink, levels / 4 + 0.6), levels, _COLOURS

    def digits_traits(self) -> Drawing:
        traits = {
            "even": self.values % 2 == 0,
            "above four": self.values > 4,
            "prime": np.isin(self.values, [2, 3, 5, 7]),
            "has a loop": np.isin(self.values, [0, 6, 8, 9]),
        }
        return self.ink, np.stack(list(traits.values()), 1), tuple(traits)

    def digits_lines(self) -> Drawing:
        drawn = self.random.rand(len(self.ink), 2) < 0.5
        self.ink[drawn[:, 0], 4, :] = 1
        self.ink[drawn[:, 1], :, 1] = 1
        return 1 - self.ink, drawn, ("line across", "line down")

    def digits_primaries(self) -> Drawing:
        lit = self.random.rand(len(self.ink), 3) < 0.5
        return self._painted(self.ink, lit), lit, _COLOURS

    def digits_ink(self) -> Drawing:
        enlarged = self.ink.repeat(2, axis=1).repeat(2, axis=2)
        return enlarged, enlarged > 0.5, ("paper", "digit")

    def digits_crossed(self) -> Drawing:
        ink, masks, names = self.digits_ink()
        images, masks = np.stack([1 - ink] * 3, 3), masks.astype(np.uint8)
        line = np.arange(16) // 4 == self.random.randint(4, size=(len(ink), 1))
        images[line], masks[line] = (1, 0, 0), 2
        return images, masks, (*names, "line")

    def digits_coloured_ink(self) -> Drawing:
        ink, masks, names = self.digits_ink()
        return self._painted(ink), masks, names

    def _painted(self, ink: np.ndarray, pen: np.ndarray | None = None) -> np.ndarray:
        """Draw each digit in its own colour, by default a light one, on dark paper."""
        uniform = self.random.uniform
        pen = (uniform(0.6, 1, (len(ink), 3)) if pen is None else pen)[:, None, None]
        paper = uniform(0, 0.35, pen.shape) + uniform(0, 0.2, (*ink.shape, 3))
        return ink[..., None] * pen + (1 - ink[..., None]) * paper


DIGITS = tuple(name for name in vars(_Drawings) if name.startswith("digits"))
