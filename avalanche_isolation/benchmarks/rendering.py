"""Turning rows of a source's images into a batch of a network's inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import RandomState
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2.functional import rotate

from .._errors import refusal
from .preparation import Transform, normalised, stacked, transformed
from .sources.cache import Pixels, decode
from .sources.images import IGNORED, Format
from .sources.source import Split, digest

_SHIFT = 8  # An image moves by up to an eighth: the customary 4 of CIFAR's 32 pixels.
_MOST_DEGREES = 45  # Of the rotated MNIST in the AdaptCL paper.


@dataclass(frozen=True, eq=False)
class Originals:
    """Images that are read, transformed and resized whenever a batch needs them.

    :param images: The image of each row, or its position for ``fetch``.
    :param aspects: Each one's width over its height.
    """

    images: Sequence[Any]
    fetch: Callable[[int], Any] | None
    aspects: np.ndarray
    form: Format
    transform: Transform | None = None
    eval_transform: Transform | None = None

    def take(self, rows: Any) -> np.ndarray:
        """Read some rows as a batch."""
        return stacked([self._read(self.images[row]) for row in rows])

    def _read(self, image: Any) -> np.ndarray:
        image = self.fetch(image) if self.fetch else image
        try:
            return transformed(image, self.form, self.transform)
        except OSError as error:
            remedy = "leave the files as they are while the benchmark is in use"
            reason = f"it can no longer be read ({error})"
            raise refusal(str(image), reason, remedy) from error


@dataclass(frozen=True, eq=False)
class Renderer:
    """Turns rows of images into a network's inputs, ``scale * byte + offset``.

    :param permutation: Where each position takes its pixel from.
    :param angle: The degrees by which every image is turned anticlockwise.
    :param augment: ``True`` shifts each image at random; ``"flip"`` also mirrors.
    :param masks: The last plane of each image is its mask.
    :param altered: Which rows were too wide or tall to crop, and are stretched.
    """

    pixels: Pixels | Originals
    scale: np.ndarray
    offset: np.ndarray
    altered: np.ndarray
    permutation: np.ndarray | None = None
    angle: float = 0.0
    augment: bool | str = False
    masks: bool = False
    join = staticmethod(default_collate)

    def render(self, rows: Any) -> tuple[Tensor, Tensor | None]:
        """Gather, turn, augment, permute and normalise a batch, with any masks."""
        images = self.pixels.take(rows)
        if self.angle:
            planes = torch.from_numpy(images)
            images = rotate(planes, self.angle, InterpolationMode.BILINEAR).numpy()
        if self.augment:
            images = _augmented(images, self.augment == "flip", self.masks)
        if self.permutation is not None:
            flat = images.reshape(*images.shape[:2], -1)
            images = flat.take(self.permutation, axis=2).reshape(images.shape)
        masks = None
        if self.masks:
            masks = torch.from_numpy(images[:, -1].astype(np.int64, order="C"))
            images = images[:, :-1]
        return normalised(images, self.scale, self.offset), masks

    def plain(self) -> Renderer:
        """Return this renderer without augmentation."""
        pixels = self.pixels
        if isinstance(pixels, Originals):
            pixels = replace(pixels, transform=pixels.eval_transform)
        return replace(self, pixels=pixels, augment=False)


def rotated(pixels: Pixels, title: str) -> Pixels:
    """Turn each image by its own angle, the same for every seed and epoch."""
    count, channels, height, width = pixels.array.shape
    angles = RandomState(0).uniform(0, _MOST_DEGREES, count)

    def samples() -> Iterator[tuple[Image.Image, str]]:
        for planes, angle in zip(pixels.array, angles, strict=True):
            image = Image.fromarray(planes[0] if channels == 1 else np.dstack(planes))
            yield image.rotate(angle, Image.Resampling.BILINEAR), ""

    split = Split(samples, count, digest("rotated", pixels.path.name))
    return decode(split, title, Format((height, width), channels)).pixels


def _augmented(images: np.ndarray, flip: bool, masks: bool) -> Any:
    count, channels, height, width = images.shape
    down, across = max(height // _SHIFT, 1), max(width // _SHIFT, 1)
    draws = torch.rand(3, count, device="cpu").numpy()
    top = (draws[0] * (2 * down + 1)).astype(int)
    left = (draws[1] * (2 * across + 1)).astype(int)
    if flip:
        mirrored = draws[2] < 0.5
        images[mirrored] = images[mirrored, :, :, ::-1]
    shape = (count, channels, height + 2 * down, width + 2 * across)
    padded = np.zeros(shape, images.dtype)
    if masks:
        padded[:, -1] = IGNORED
    padded[:, :, down:-down, across:-across] = images
    windows = sliding_window_view(padded, (height, width), axis=(2, 3))
    return windows[np.arange(count), :, top, left]
