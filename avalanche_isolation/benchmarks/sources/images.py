"""Turning one image, however it is kept, into 8-bit pixels of one size."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

IGNORED = 255
MAX_PIXELS = 80_000_000
_TOO_LARGE = f"the image is past the limit of {MAX_PIXELS:,} pixels"
_CHANNELS = (1, 3, 4)


@dataclass(frozen=True)
class Format:
    """How images are resized and stored.

    :param size: The height and the width.
    :param masks: Each image is followed by a plane of class ids.
    :param bits: How many bits are in use where integers are wider than a byte.
    :param resize: The name of one of Pillow's filters.
    :param crop: Take the centre of an image of another shape, and do not stretch it.
    :param crop_fraction: The share of each side that is kept, before that.
    """

    size: tuple[int, int]
    channels: int
    masks: bool = False
    bits: int = 8
    resize: str = "bicubic"
    crop: bool = True
    crop_fraction: float = 1.0

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels + self.masks, *self.size


@dataclass(frozen=True)
class Masked:
    """An image and its segmentation mask, each a file, PIL image or array."""

    image: Any
    mask: Any


@dataclass(frozen=True)
class Converted:
    """One image's pixels, and what converting it revealed.

    :param planes: ``uint8`` of shape ``(channels, height, width)``. A mask is one
        more plane, so that it is stored and augmented with its image.
    :param peak: The largest value, if the image's integers are wider than a byte.
    :param more_frames: The file has further pages or frames, which are not read.
    """

    planes: np.ndarray
    peak: int = 0
    more_frames: bool = False


class MaskError(ValueError):
    """A mask does not hold one class id for each pixel of its image."""


def to_pixels(image: Any, form: Format, mask: Any = None) -> Converted:
    """Crop and resize a file, PIL image, array or tensor."""
    if isinstance(image, Masked):
        image, mask = image.image, image.mask
    if isinstance(image, Path):
        with _open(image) as opened:
            if mask is None:  # JPEGs can decode at 1/8 scale.
                opened.draft(None, (4 * form.size[1], 4 * form.size[0]))
            # The second frame of a camera's MPO file is a preview of the first.
            frames = getattr(opened, "is_animated", False) and opened.format != "MPO"
            converted = to_pixels(ImageOps.exif_transpose(opened), form, mask)
            return replace(converted, more_frames=frames)
    image, peak = _in_bytes(image, form)
    fitted = _fitted(image, form, Image.Resampling[form.resize.upper()])
    planes = fitted.reshape(*form.size, form.channels).transpose(2, 0, 1)
    if mask is not None:
        ids = Image.fromarray(_class_ids(mask, (image.height, image.width)))
        fitted = _fitted(ids, form, Image.Resampling.NEAREST)
        planes = np.concatenate([planes, fitted[None]])
    return Converted(planes, peak)


def upright(image: Any, form: Format) -> Image.Image:
    """Give a file, PIL image, array or tensor as 8-bit RGB or grey, at its own size."""
    if isinstance(image, Path):
        with _open(image) as opened:
            return upright(ImageOps.exif_transpose(opened), form)
    return _in_bytes(image, form)[0]


def _in_bytes(image: Any, form: Format) -> tuple[Image.Image, int]:
    peak = 0
    # Pillow would clip its integer and float modes at 255, not scale them.
    if not isinstance(image, Image.Image) or image.mode[0] in "IF":
        array, peak = _to_bytes(_channels_last(np.asarray(image)), form.bits)
        image = Image.fromarray(np.ascontiguousarray(array))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB" if form.channels == 3 else "L"), peak


def _fitted(image: Image.Image, form: Format, method: Image.Resampling) -> np.ndarray:
    size, border = form.size[::-1], (1 - form.crop_fraction) / 2
    if form.crop:
        return np.asarray(ImageOps.fit(image, size, method, border))
    left, top = border * image.width, border * image.height
    box = (left, top, image.width - left, image.height - top)
    return np.asarray(image.resize(size, method, box))


def check_pixels(shape: tuple[int, ...]) -> None:
    """Refuse an image that is too large to decode, from its header."""
    if math.prod(sorted(shape)[-2:]) > MAX_PIXELS:
        raise ValueError(_TOO_LARGE)


def _open(path: Path) -> Image.Image:
    try:
        opened = Image.open(path)
    except Image.DecompressionBombError as error:  # Pillow's own, higher limit.
        raise ValueError(_TOO_LARGE) from error
    if math.prod(opened.size) > MAX_PIXELS:
        opened.close()
        raise ValueError(_TOO_LARGE)
    return opened


def _channels_last(array: np.ndarray) -> np.ndarray:
    check_pixels(array.shape)
    shape = array.shape
    if array.ndim == 3 and shape[2] not in _CHANNELS:
        array = array.transpose(1, 2, 0)
    if not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNELS)):
        raise ValueError(f"the shape {shape} is not that of an image")
    return array[:, :, 0] if array.ndim == 3 and array.shape[2] == 1 else array


def _to_bytes(array: np.ndarray, bits: int) -> tuple[np.ndarray, int]:
    if array.dtype == np.uint8:
        return array, 0
    if array.dtype.kind not in "biuf":
        raise ValueError(f"its values are {array.dtype}, not numbers")
    top = 65535 if array.dtype.kind in "iu" else 1
    low, high = float(array.min()), float(array.max())
    if not (low > -1e-3 and high < top + 1e-3):  # Also true for NaN.
        raise ValueError(f"its values run from {low:g} to {high:g}, not 0 to {top}")
    if top == 1:
        return np.rint(array * 255.0).astype(np.uint8), 0
    shifted = array.astype(np.uint16) >> (bits - 8)
    return np.minimum(shifted, 255).astype(np.uint8), int(high)


def _class_ids(mask: Any, shape: tuple[int, int]) -> np.ndarray:
    if isinstance(mask, Path):
        with _open(mask) as opened:
            if opened.format == "JPEG":
                raise MaskError(
                    "its mask is a JPEG, whose compression alters class ids"
                )
            return _class_ids(ImageOps.exif_transpose(opened), shape)
    ids = np.asarray(mask)  # A palette image gives its indices.
    if ids.shape not in (shape, (1, *shape), (*shape, 1)):
        raise MaskError(f"its mask has the shape {ids.shape}, not {shape}")
    if ids.dtype.kind not in "biuf" or not (
        ids.min() >= 0 and ids.max() <= IGNORED and (ids.astype(np.uint8) == ids).all()
    ):
        raise MaskError(f"its mask holds more than whole numbers from 0 to {IGNORED}")
    return ids.reshape(shape).astype(np.uint8)
