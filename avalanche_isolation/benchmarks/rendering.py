"""Turning rows of a source's images into a batch of a network's inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2.functional import rotate

from .._errors import refusal
from .preparation import Transform, normalised, stacked, transformed
from .sources.cache import Pixels
from .sources.images import IGNORED, Format


@dataclass(frozen=True, eq=False)
class Originals:
    """Images that are read, transformed and resized whenever a batch needs them."""

    images: Sequence[Any]
    form: Format
    transform: Transform | None = None
    eval_transform: Transform | None = None

    def take(self, rows: Any) -> np.ndarray:
        """Read some rows as a batch."""
        return stacked([self._read(self.images[row]) for row in rows])

    def _read(self, image: Any) -> np.ndarray:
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


def _augmented(images: np.ndarray, flip: bool, masks: bool) -> Any:
    count, channels, height, width = images.shape
    down, across = max(height // 8, 1), max(width // 8, 1)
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
