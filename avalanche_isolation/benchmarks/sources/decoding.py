"""Decoding all the images of a source on one scale, and noting what that loses."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .cache import Decoded, decode
from .images import Format
from .source import Source, Split, listed

_DARK = 16


def decode_source(
    source: Source, form: Format, classes: Collection[str] | None
) -> tuple[list[Decoded], int, list[str]]:
    """Decode the training part and any test part.

    Integers wider than a byte do not say how many of their bits are in use. The
    largest value of the whole source decides, which can take a second pass.

    :return: The parts, the number of bits in use, and notes for the user.
    """

    def parts(bits: int) -> list[Decoded]:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # For a dataset's random transforms.
            return [
                decode(split, source.name, replace(form, bits=bits), classes)
                for split in (source.train, source.test)
                if split
            ]

    decoded, notes = parts(8), []
    peak = max(part.peak for part in decoded)
    bits = max(peak.bit_length(), 8)
    if bits > 8:
        decoded = parts(bits)
    if 8 < bits < 16:
        notes.append(f"its values reach {peak}, so {2**bits - 1} is read as white")
    return decoded, bits, [*notes, *_losses(decoded, form.channels)]


def originals(
    split: Split, decoded: Decoded, classes: Collection[str] | None
) -> Sequence[Any]:
    """List the images behind the rows of ``decoded``. Files stay paths."""
    if split.image and len(decoded.labels) == split.length:
        return _Fetched(split.image, range(split.length))
    kept: list[Any] = [
        position if split.image else image
        for position, (image, label) in enumerate(split.samples())
        if (not classes or label in classes)
        and not (isinstance(image, Path) and str(image) in decoded.unreadable)
    ]
    return _Fetched(split.image, kept) if split.image else kept


@dataclass(frozen=True, eq=False)
class _Fetched(Sequence[Any]):
    image: Callable[[int], Any]
    positions: Sequence[int]

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, row: Any) -> Any:
        return self.image(self.positions[row])


def _losses(decoded: list[Decoded], channels: int) -> Iterator[str]:
    if paged := [path for part in decoded for path in part.more_frames]:
        yield f"only the first frame of {len(paged)} file(s) is read: {listed(paged)}"
    for stream, part in zip(("training", "test"), decoded, strict=False):
        images = part.pixels.array[:: len(part.labels) // 200 + 1, :channels]
        if len(images) and np.median(images.max(axis=(1, 2, 3))) <= _DARK:
            yield (
                f"most {stream} images are nearly black, with no pixel above {_DARK} "
                "of 255; if they use only part of their range, as 16-bit colour "
                "files often do, rescale them"
            )
