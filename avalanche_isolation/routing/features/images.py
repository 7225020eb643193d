"""An image's features: a cheap summary, and patches that can tell its class."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

#: Larger images are averaged down to this side.
LARGEST_SIDE = 32

_SUMMARY_FILTERS = 16  # Random 3x3 filters. Every second one has a mean of 0.
_SUMMARY_CELLS = 4  # Their responses are averaged over so many rows and columns.
# The edges of the summary's histograms. They are shares of an image's own range, so
# any normalisation will do, and lie closest at the ends, where datasets differ most.
_BRIGHTNESSES = (0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 0.99)
_SATURATIONS = (0.01, 0.03, 0.075, 0.15, 0.3, 0.5)
_EDGE_WEIGHT = 0.3  # It brings an edge's log roughness to the scale of the others.
_SIDE, _CELLS = 5, 3  # A patch's side, and the rows and columns of pooled cells.
_PATCHES_A_FILTER, _ROUNDS = 100, 6  # The samples and the rounds of k-means.
_FLAT = 0.05  # The variance below which a patch's contrast is no longer raised.
_WHITENING_FLOOR = 0.07  # Added to each variance, so that noise is not magnified.
_THRESHOLD = 0.8  # A weaker response counts as 0.
# A disc: the range of its log radius, how far its edge may lie from the patch's centre
# in sides, the width of that edge in pixels, and its colour against its brightness.
_LOG_RADII, _REACH, _BLUR, _COLOURFULNESS = (-0.3, 3), 0.6, 1.5, 0.3


def fixed_normal(*shape: int) -> Tensor:
    """Normal random numbers that are the same in every release."""
    return torch.from_numpy(np.random.RandomState(0).randn(*shape)).float()


class ImageSummary(nn.Module):
    """Two blocks: where things lie, and the image's texture and tones."""

    shapes: Tensor
    textures: Tensor
    levels: Tensor
    saturations: Tensor

    def __init__(self, channels: int):
        super().__init__()
        shapes = fixed_normal(_SUMMARY_FILTERS, channels, 3, 3)
        shapes[::2] -= shapes[::2].mean((1, 2, 3), keepdim=True)
        basis = F.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))
        colours = basis if channels == 3 else torch.eye(channels)
        textures = torch.einsum("ac,bh,dw->abdchw", colours, basis, basis)
        self.register_buffer("shapes", F.normalize(shapes.flatten(1)).view_as(shapes))
        self.register_buffer("textures", textures.flatten(0, 2).contiguous())
        self.register_buffer("levels", torch.tensor(_BRIGHTNESSES).view(-1, 1, 1))
        self.register_buffer("saturations", torch.tensor(_SATURATIONS).view(-1, 1, 1))

    def _tones(self, x: Tensor) -> list[Tensor]:
        """Histograms of brightness and saturation, and the look of the four edges."""
        rows = x[:, :, ::2]
        low, high = rows.amin(1, keepdim=True), rows.amax(1, keepdim=True)
        darkest = low.amin((2, 3), keepdim=True)
        span = high.amax((2, 3), keepdim=True) - darkest
        grey = x.mean(1, keepdim=True)
        counts = [
            (grey[:, :, ::2] - (darkest + span * self.levels)).sign_().relu_(),
            (high - low - span * self.saturations).sign_().relu_(),
        ]
        found = [count.mean((2, 3)).sqrt().asin() for count in counts]
        for edge in grey[:, :, 0], grey[:, :, -1], grey[..., 0], grey[..., -1]:
            roughness = (edge.diff().abs().mean(2) + 4e-3).log()
            found += [edge.mean(2), _EDGE_WEIGHT * roughness]
        return found

    def forward(self, x: Tensor) -> list[Tensor]:
        x = x.float()
        tones = self._tones(x)
        x = x.clone(memory_format=torch.channels_last)
        responses = F.conv2d(x, self.shapes, padding=1).relu_()
        cells = F.adaptive_avg_pool2d(responses, _SUMMARY_CELLS)
        energy = F.conv2d(x, self.textures, stride=(2, 1)).abs_()
        # Logarithms of sizes, each with a floor, and halved again for a square.
        texture = [
            0.5 * (cells.mean((2, 3)) + 1e-3).log(),
            0.5 * (energy.mean((2, 3)) + 1e-3).log(),
            0.25 * (energy.square().mean((2, 3)) + 1e-6).log(),
            0.5 * (energy + 4e-3).log_().mean((2, 3)),
        ]
        return [cells.sqrt().flatten(1), torch.cat([*texture, *tones], 1)]


def _discs(count: int, channels: int) -> np.ndarray:
    """Patches of three translucent discs on a plain ground, one in each row."""
    random = np.random.RandomState(0)  # Its stream never changes.
    axis = np.arange(_SIDE) - (_SIDE - 1) / 2
    each = (count, 1, 1, 1)

    def colour() -> np.ndarray:
        brightness, tint = random.randn(*each), random.randn(count, channels, 1, 1)
        return brightness + _COLOURFULNESS * tint

    patches = colour() * np.ones((_SIDE, _SIDE))
    for _ in range(3):
        radius = np.exp(random.uniform(*_LOG_RADII, each))
        angle = random.uniform(0, 2 * np.pi, each)
        away = radius + _SIDE * random.uniform(-_REACH, _REACH, each)
        distance = np.hypot(
            axis - away * np.cos(angle), axis[:, None] - away * np.sin(angle)
        )
        cover = np.clip((radius - distance) / _BLUR + 0.5, 0, 1) * random.rand(*each)
        patches += cover * (colour() - patches)
    return patches.reshape(count, -1)


@lru_cache(maxsize=8)
def _filters(count: int, channels: int) -> np.ndarray:
    patches = _discs(_PATCHES_A_FILTER * count, channels)
    patches -= patches.mean(1, keepdims=True)
    patches /= np.sqrt(np.square(patches).mean(1, keepdims=True) + _FLAT)
    variances, axes = np.linalg.eigh(patches.T @ patches / len(patches))
    whitening = axes / np.sqrt(variances + _WHITENING_FLOOR) @ axes.T
    patches = patches @ whitening
    centres = patches[:count].copy()
    for _ in range(_ROUNDS):
        matches = patches @ (centres / np.linalg.norm(centres, axis=1)[:, None]).T
        best = np.abs(matches).argmax(1)
        centres *= 1e-3  # Not 0, so that a centre without patches stays.
        np.add.at(centres, best, patches * matches[np.arange(len(best)), best, None])
    filters = centres / np.linalg.norm(centres, axis=1)[:, None] @ whitening
    filters -= filters.mean(1, keepdims=True)
    return filters.reshape(count, channels, _SIDE, _SIDE)


class PatchFeatures(nn.Module):
    """Each filter's response of either sign, past a threshold, pooled to 3x3.

    As in Coates, Lee and Ng (2011), k-means on whitened patches gives the filters. Here
    the patches are drawn, as overlapping discs, so no dataset leaves a trace in them.

    :param side: The side that images are brought to.
    :param mirror: Average the features of each image and its mirror image.
    """

    filters: Tensor

    def __init__(self, filters: int, channels: int, side: int, mirror: bool = False):
        super().__init__()
        self.mirror = mirror
        self.side = min(max(side, _SIDE + _CELLS - 1), LARGEST_SIDE)
        positions = self.side - _SIDE + 1
        self.stride = positions // _CELLS
        self.window = positions - (_CELLS - 1) * self.stride
        weights = torch.from_numpy(_filters(filters, channels)).float()
        self.register_buffer("filters", weights)

    def _pooled(self, responses: Tensor) -> Tensor:
        return F.avg_pool2d(responses.relu_(), self.window, self.stride).flatten(1)

    def forward(self, x: Tensor) -> list[Tensor]:
        features = self._features(x)
        return [(features + self._features(x.flip(3))) / 2 if self.mirror else features]

    def _features(self, x: Tensor) -> Tensor:
        x = F.adaptive_avg_pool2d(x.float(), self.side)
        x = x - x.mean((1, 2, 3), keepdim=True)  # So any normalisation will do.
        x = x / (x.square().mean((1, 2, 3), keepdim=True).sqrt() + 1e-6)
        mean = F.avg_pool2d(x.mean(1, keepdim=True), _SIDE, 1)
        power = F.avg_pool2d(x.square().mean(1, keepdim=True), _SIDE, 1)
        gain = ((power - mean.square()).clamp(min=0) + _FLAT).rsqrt()
        responses = F.conv2d(x.clone(memory_format=torch.channels_last), self.filters)
        responses = responses.mul_(gain).sub_(_THRESHOLD)
        negative = self._pooled(-2 * _THRESHOLD - responses)
        return torch.cat([self._pooled(responses), negative], 1).sqrt()
