"""Small sources made from scikit-learn's digits, which need no download."""

from __future__ import annotations

import numpy as np

from .arrays import array_split
from .sampling import split_off
from .source import Source, sorted_classes

DIGITS = (
    "digits",
    "digits_turned",
    "digits_coloured",
    "digits_orientation",
    "digits_parity",
)


def read_digits(name: str) -> Source:
    """Draw one of :data:`DIGITS`. All hold out the same fifth of the originals."""
    from sklearn.datasets import load_digits  # A second to import, and rarely used.

    bundled = load_digits()
    ink, values = bundled.images / 16, bundled.target
    random = np.random.RandomState(0)
    images, labels = ink, values
    if name == "digits_turned":
        images = 1 - np.rot90(ink, axes=(1, 2))
    elif name == "digits_orientation":
        turns = random.randint(4, size=len(ink))
        images = 1 - np.stack(
            [np.rot90(*pair) for pair in zip(ink, turns, strict=True)]
        )
        labels = np.array(["upright", "left", "upside down", "right"])[turns]
    elif name in ("digits_coloured", "digits_parity"):
        pen = random.uniform(0.6, 1, (len(ink), 1, 1, 3))
        paper = random.uniform(0, 0.35, pen.shape) + random.uniform(
            0, 0.2, (*ink.shape, 3)
        )
        images = ink[..., None] * pen + (1 - ink[..., None]) * paper
        if name == "digits_parity":
            labels = np.array(["even", "odd"])[values % 2]
    pixels = np.rint(images * 255).astype(np.uint8)
    names = labels.astype(str)
    train, test = (
        array_split(pixels[rows], names[rows].tolist())
        for rows in split_off(np.arange(len(values)), values, 0.2, random)
    )
    return Source(name, train, test, sorted_classes(names.tolist()))
