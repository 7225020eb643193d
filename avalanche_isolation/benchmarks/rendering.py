"""Turning rows of a pixel file into a batch of a network's inputs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from .sources.cache import Pixels
from .sources.images import IGNORED


@dataclass(frozen=True, eq=False)
class Renderer:
    """Turns rows of a pixel file into a network's inputs, ``scale * byte + offset``.

    :param permutation: Where each position takes its pixel from.
    :param augment: ``True`` shifts each image at random; ``"flip"`` also mirrors.
    :param masks: The last plane of each image is its mask.
    """

    pixels: Pixels
    scale: float
    offset: float
    permutation: np.ndarray | None = None
    augment: bool | str = False
    masks: bool = False

    def render(self, rows: Any) -> tuple[Tensor, Tensor | None]:
        """Gather, augment, permute and normalise a batch, with any masks."""
        images = self.pixels.array.take(rows, axis=0)
        if self.augment:
            images = _augmented(images, self.augment == "flip", self.masks)
        if self.permutation is not None:
            flat = images.reshape(*images.shape[:2], -1)
            images = flat.take(self.permutation, axis=2).reshape(images.shape)
        masks = None
        if self.masks:
            masks = torch.from_numpy(images[:, -1].astype(np.int64, order="C"))
            images = images[:, :-1]
        inputs = images.astype(np.float32, order="C")
        inputs *= self.scale
        inputs += self.offset
        return torch.from_numpy(inputs), masks

    def plain(self) -> Renderer:
        """Return this renderer without augmentation."""
        return replace(self, augment=False)


def _augmented(images: np.ndarray, flip: bool, masks: bool) -> Any:
    count, channels, size, _ = images.shape
    margin = max(size // 8, 1)
    draws = torch.rand(3, count, device="cpu").numpy()
    top, left = (draws[:2] * (2 * margin + 1)).astype(int)
    if flip:
        mirrored = draws[2] < 0.5
        images[mirrored] = images[mirrored, :, :, ::-1]
    padded = np.zeros((count, channels, size + 2 * margin, size + 2 * margin), np.uint8)
    if masks:
        padded[:, -1] = IGNORED
    padded[:, :, margin:-margin, margin:-margin] = images
    windows = sliding_window_view(padded, (size, size), axis=(2, 3))
    return windows[np.arange(count), :, top, left]
