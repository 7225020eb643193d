"""Reading all the texts or images of a source, and noting what that loses."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from .options import Options
from .rendering import Originals
from .sources.cache import Decoded, decode
from .sources.images import Format
from .sources.source import Source, Split, digest, listed

# Thumbnails suffice to find unreadable files and copies, and to hash a source.
_THUMBNAIL = (32, 32)
# 12-bit colour in a 16-bit file, which Pillow cuts to its high byte, stays below this.
_DARK = 16
_DARK_SAMPLE = 200  # The images in which that is sought.


class Contents(NamedTuple):
    """The training or the test part of a source, once it is read.

    :param inputs: A list of texts, ``Pixels`` or ``Originals``.
    :param identity: Gives a row a key that its exact copies share.
    """

    inputs: Any
    labels: list[str]
    identity: Callable[[int], Hashable]


def read_contents(
    source: Source, wanted: Collection[str], options: Options
) -> tuple[Source, list[Contents]]:
    """Read the ``wanted`` classes, or all. The source gains what that reveals."""
    if options.modality == "image":
        return _read_images(source, wanted, options)
    kept = [
        [sample for sample in split.samples() if not wanted or sample[1] in wanted]
        for split in source.splits
    ]
    contents = []
    for samples in kept:
        texts, labels = [x for x, _ in samples], [y for _, y in samples]
        contents.append(Contents(texts, labels, texts.__getitem__))
    return replace(source, sha256=digest(kept)), contents


def _read_images(
    source: Source, wanted: Collection[str], options: Options
) -> tuple[Source, list[Contents]]:
    """Decode a source's images on one scale.

    Integers wider than a byte do not say how many of their bits are in use. The
    largest value of the whole source decides, which can take a second pass.
    """
    form, notes = options.form, [*source.notes]
    cached = options.cached(sum(split.length for split in source.splits))

    def decode_all(bits: int) -> list[Decoded]:
        stored = replace(
            form if cached else Format(_THUMBNAIL, form.channels), bits=bits
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # For a dataset's random transforms.
            return [
                decode(s, source.name, stored, wanted or None) for s in source.splits
            ]

    decoded = decode_all(8)
    peak = max(part.peak for part in decoded)
    if (bits := max(peak.bit_length(), 8)) > 8:
        decoded = decode_all(bits)
    if 8 < bits < 16:
        notes.append(f"its values reach {peak}, so {2**bits - 1} is read as white")
    contents, unreadable = [], {**source.unreadable}
    for split, part in zip(source.splits, decoded, strict=True):
        inputs = (
            part.pixels if cached else _originals(split, part, wanted, options, bits)
        )
        identity = partial(_image_hash, part.pixels.array[:, : form.channels])
        contents.append(Contents(inputs, part.labels, identity))
        unreadable |= part.unreadable
    files = [(part.pixels.path.stem, part.labels) for part in decoded]
    source = replace(
        source,
        sha256=source.sha256 or digest(files),
        notes=(*notes, *_losses(decoded, form.channels)),
        unreadable=unreadable,
        bit_depth=bits,
    )
    return source, contents


def _image_hash(images: np.ndarray, row: int) -> bytes:
    return hashlib.sha256(images[row].tobytes()).digest()


def _originals(
    split: Split, decoded: Decoded, wanted: Collection[str], options: Options, bits: int
) -> Originals:
    """Find the images behind the rows of ``decoded``. Files stay paths."""
    images: Any = range(split.length)
    if not split.image or len(decoded.labels) < split.length:
        images = [
            position if split.image else image
            for position, (image, label) in enumerate(split.samples())
            if (not wanted or label in wanted)
            and not (isinstance(image, Path) and str(image) in decoded.unreadable)
        ]
    form, test = replace(options.form, bits=bits), options.eval_transform
    train = options.train_transform or test
    return Originals(images, split.image, decoded.pixels.aspects, form, train, test)


def _losses(decoded: list[Decoded], channels: int) -> Iterator[str]:
    if paged := [path for part in decoded for path in part.more_frames]:
        yield f"only the first frame of {len(paged)} file(s) is read: {listed(paged)}"
    for stream, part in zip(("training", "test"), decoded, strict=False):
        images = part.pixels.array[:: len(part.labels) // _DARK_SAMPLE + 1, :channels]
        if len(images) and np.median(images.max(axis=(1, 2, 3))) <= _DARK:
            yield (
                f"most {stream} images are nearly black, with no pixel above {_DARK} "
                "of 255; if they use only part of their range, as 16-bit colour "
                "files often do, rescale them"
            )
