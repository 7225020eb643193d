"""Turning one image, however it is kept, into square 8-bit pixels."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

MAX_PIXELS = 80_000_000
_TOO_LARGE = f"the image is past the limit of {MAX_PIXELS:,} pixels"
_CHANNELS = (1, 3, 4)


def to_pixels(image: Any, size: int, channels: int) -> np.ndarray:
    """Resize the central square of a file, PIL image, array or tensor.

    :return: ``uint8`` of shape ``(channels, size, size)``.
    """
    if isinstance(image, Path):
        with _open(image) as opened:
            check_pixels(opened.size)
            opened.draft(None, (4 * size, 4 * size))  # JPEGs can decode at 1/8 scale.
            return to_pixels(ImageOps.exif_transpose(opened), size, channels)
    if not isinstance(image, Image.Image):
        image = _from_array(np.asarray(image))
    elif image.mode[0] in "IF":  # Pillow would clip these modes at 255, not scale.
        deep = np.asarray(image)
        image = _from_array(deep if image.mode == "F" else deep.astype(np.uint16))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("RGB" if channels == 3 else "L")
    image = ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC)
    return np.asarray(image).reshape(size, size, channels).transpose(2, 0, 1)


def check_pixels(shape: tuple[int, ...]) -> None:
    """Refuse an image that is too large to decode, from its header."""
    if math.prod(sorted(shape)[-2:]) > MAX_PIXELS:
        raise ValueError(_TOO_LARGE)


def _open(path: Path) -> Image.Image:
    try:
        return Image.open(path)
    except Image.DecompressionBombError as error:  # Pillow's own, higher limit.
        raise ValueError(_TOO_LARGE) from error


def _from_array(array: np.ndarray) -> Image.Image:
    check_pixels(array.shape)
    shape = array.shape
    if array.ndim == 3 and shape[2] not in _CHANNELS:
        array = array.transpose(1, 2, 0)
    if not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNELS)):
        raise ValueError(f"the shape {shape} is not that of an image")
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    return Image.fromarray(np.ascontiguousarray(_to_bytes(array)))


def _to_bytes(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    if array.dtype == np.uint16:
        return (array >> 8).astype(np.uint8)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"its values are {array.dtype}, not numbers")
    top = 255 if array.dtype.kind in "iu" else 1
    low, high = float(array.min()), float(array.max())
    if not (low > -1e-3 and high < top + 1e-3):  # Also true for NaN.
        raise ValueError(f"its values run from {low:g} to {high:g}, not 0 to {top}")
    return np.rint(array * (255 / top)).astype(np.uint8)
