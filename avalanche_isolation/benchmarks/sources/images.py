"""Turning one image, however it is kept, into 8-bit pixels of one size."""

from __future__ import annotations

import io
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

IGNORED = 255
MAX_PIXELS = 170_000_000  # Just below what Pillow itself refuses.
#: Photos of 4:3 and 3:2 are cropped, as backbones expect. A wider image would lose more
#: than three eighths of itself.
MAX_ASPECT = 1.6
_TOO_LARGE = f"the image is past the limit of {MAX_PIXELS:,} pixels"
_CHANNELS = (1, 3, 4)
# A JPEG is decoded at no less than so many times the wanted size. That is quicker than
# its full size, and leaves the filter enough pixels to average.
_DRAFT_MARGIN = 4
_ROUNDING = 1e-3  # How far past its range a computed float may lie.
_Bytes = bytes | bytearray | memoryview


@dataclass(frozen=True)
class Format:
    """How images are resized and stored.

    :param size: The height and the width.
    :param masks: Each image is followed by a plane of class ids.
    :param bits: How many bits are in use where integers are wider than a byte.
    :param resize: The name of one of Pillow's filters.
    :param crop: Take the centre of an image of another shape, and do not stretch it.
    :param crop_fraction: The share of each side that is kept, before that.
    :param resize_to: Instead of that, do as the backbones' libraries do: resize the
        image to this height and width, or to cover them if ``crop``, and then cut
        whole pixels off its sides.
    :param crop_rounding: Then, how half a pixel of margin is rounded: ``"down"``, or
        to ``"even"``.
    :param max_aspect: An image is stretched whole if its shape is further from that of
        ``size`` than by this factor.
    :param channel_order: ``"RGB"`` or ``"BGR"``.
    """

    size: tuple[int, int]
    channels: int
    masks: bool = False
    bits: int = 8
    resize: str = "bicubic"
    crop: bool = True
    crop_fraction: float = 1.0
    resize_to: tuple[int, int] | None = None
    crop_rounding: str = "down"
    max_aspect: float | None = None
    channel_order: str = "RGB"

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels + self.masks, *self.size

    def stretches(self, aspect: Any) -> Any:
        """Whether images of this width over height are too wide or tall to crop."""
        limit = self.max_aspect if self.crop and self.max_aspect else math.inf
        ratio = aspect * self.size[0] / self.size[1]
        return (ratio > limit) | (1 / ratio > limit)


class Masked(NamedTuple):
    """An image and its segmentation mask, each a file, PIL image or array."""

    image: Any
    mask: Any


@dataclass(frozen=True)
class Converted:
    """One image's pixels, and what converting it revealed.

    :param planes: ``uint8`` of shape ``(channels, height, width)``. A mask is one
        more plane, so that it is stored and augmented with its image.
    :param aspect: The original's width over its height.
    :param peak: The largest value, if the image's integers are wider than a byte.
    :param more_frames: The file has further pages or frames, which are not read.
    """

    planes: np.ndarray
    aspect: float
    peak: int = 0
    more_frames: bool = False


class MaskError(ValueError):
    """A mask does not hold one class id for each pixel of its image."""


def to_pixels(image: Any, form: Format) -> Converted:
    """Crop and resize a path, bytes, an open file, a PIL image, array or tensor."""
    image, mask = image if isinstance(image, Masked) else (image, None)
    if not _is_encoded(image):
        return _converted(image, form, mask)
    with _open(image) as opened:
        sides = None
        if mask is None and opened.format in ("JPEG", "MPO"):  # Decode them smaller.
            sides = opened.size[:: -1 if _orientation(opened) > 4 else 1]
            opened.draft(
                None, (_DRAFT_MARGIN * form.size[1], _DRAFT_MARGIN * form.size[0])
            )
        # The second frame of a camera's MPO file is a preview of the first.
        frames = getattr(opened, "is_animated", False) and opened.format != "MPO"
        return replace(_converted(opened, form, mask, sides), more_frames=frames)


def upright(image: Any, form: Format) -> Image.Image:
    """Give what :func:`to_pixels` takes as 8-bit RGB or grey, at its own size."""
    if _is_encoded(image):
        with _open(image) as opened:
            return upright(opened, form)
    return _in_bytes(image, form)[0]


def _converted(image: Any, form: Format, mask: Any, sides: Any = None) -> Converted:
    """Fit an image, whose width and height were ``sides`` if it is decoded smaller."""
    image, peak = _in_bytes(image, form)
    sides = sides or image.size
    fitted = _fitted(image, sides, form, Image.Resampling[form.resize.upper()])
    planes = fitted.reshape(*form.size, form.channels).transpose(2, 0, 1)
    planes = planes[::-1] if form.channel_order == "BGR" else planes
    if mask is not None:
        ids = Image.fromarray(_class_ids(mask, (image.height, image.width)))
        fitted = _fitted(ids, sides, form, Image.Resampling.NEAREST)
        planes = np.concatenate([planes, fitted[None]])
    return Converted(planes, sides[0] / sides[1], peak)


def _is_encoded(image: Any) -> bool:
    return isinstance(image, Path | _Bytes) or hasattr(image, "read")


def _orientation(image: Image.Image) -> int:
    """The EXIF orientation: 1 is upright, and from 5 to 8 the sides are swapped."""
    found = image.getexif().get(ExifTags.Base.Orientation)
    return found if isinstance(found, int) and 1 <= found <= 8 else 1


def _turned(image: Any) -> Any:
    """A PIL image as its EXIF orientation shows it. Anything else stays as it is."""
    if not isinstance(image, Image.Image):
        return image
    check_pixels(image.size)
    image.load()  # This turns a TIFF already.
    return ImageOps.exif_transpose(image) if _orientation(image) > 1 else image


def _in_bytes(image: Any, form: Format) -> tuple[Image.Image, int]:
    image, peak = _turned(image), 0
    # Pillow would clip its integer and float modes at 255, not scale them.
    if not isinstance(image, Image.Image) or image.mode[0] in "IF":
        array, peak = _to_bytes(_channels_last(np.asarray(image)), form.bits)
        image = Image.fromarray(np.ascontiguousarray(array))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB" if form.channels == 3 else "L"), peak


def _fitted(
    image: Image.Image, sides: tuple[int, int], form: Format, method: Image.Resampling
) -> np.ndarray:
    size, border = form.size[::-1], (1 - form.crop_fraction) / 2
    if form.stretches(sides[0] / sides[1]):
        return np.asarray(image.resize(size, method))
    if form.resize_to is not None:
        resized = form.resize_to[::-1]
        resized = _covering(sides, resized) if form.crop else resized
        whole: Any = round if form.crop_rounding == "even" else math.floor
        left, top = (whole((a - b) / 2) for a, b in zip(resized, size, strict=True))
        box = (left, top, left + size[0], top + size[1])
        return np.asarray(image.resize(resized, method).crop(box))
    if form.crop:
        return np.asarray(ImageOps.fit(image, size, method, border))
    left, top = border * image.width, border * image.height
    box = (left, top, image.width - left, image.height - top)
    return np.asarray(image.resize(size, method, box))


def _covering(sides: tuple[int, int], least: tuple[int, int]) -> tuple[int, int]:
    """Scale ``sides`` to cover ``least``, rounded as timm and transformers do."""
    if least[0] == least[1]:
        return least[0] * sides[0] // min(sides), least[0] * sides[1] // min(sides)
    ratio = min(sides[0] / least[0], sides[1] / least[1])
    return round(sides[0] / ratio), round(sides[1] / ratio)


def check_pixels(shape: tuple[int, ...]) -> None:
    """Refuse an image that is too large to decode, from its header."""
    if math.prod(sorted(shape)[-2:]) > MAX_PIXELS:
        raise ValueError(_TOO_LARGE)


def _open(file: Any) -> Image.Image:
    try:
        in_memory = isinstance(file, _Bytes)
        opened = Image.open(io.BytesIO(file) if in_memory else file)
    except Image.DecompressionBombError as error:  # Pillow's own, higher limit.
        raise ValueError(_TOO_LARGE) from error
    if math.prod(opened.size) > MAX_PIXELS:
        with opened:  # Which closes only a file that Pillow opened.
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
    if not (low > -_ROUNDING and high < top + _ROUNDING):  # Also true for NaN.
        raise ValueError(f"its values run from {low:g} to {high:g}, not 0 to {top}")
    if top == 1:
        return np.rint(array * 255.0).astype(np.uint8), 0
    shifted = array.astype(np.uint16) >> (bits - 8)
    return np.minimum(shifted, 255).astype(np.uint8), int(high)


def _class_ids(mask: Any, shape: tuple[int, int]) -> np.ndarray:
    if _is_encoded(mask):
        with _open(mask) as opened:
            if opened.format == "JPEG":
                raise MaskError("its mask is a JPEG, which alters class ids")
            return _class_ids(opened, shape)
    ids = np.asarray(_turned(mask))  # A palette image gives its indices.
    if ids.shape not in (shape, (1, *shape), (*shape, 1)):
        raise MaskError(f"its mask has the shape {ids.shape}, not {shape}")
    if ids.dtype.kind not in "biuf" or not (
        ids.min() >= 0 and ids.max() <= IGNORED and (ids.astype(np.uint8) == ids).all()
    ):
        raise MaskError(f"its mask holds more than whole numbers from 0 to {IGNORED}")
    return ids.reshape(shape).astype(np.uint8)
