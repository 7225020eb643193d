"""Fixed features of an input, from which the router tells experiences apart.

Nothing here is learned, so no later task can change an earlier task's features.
The filters come from NumPy's legacy generator, whose stream never changes. Saved
routes depend on these definitions: changing one needs a new format version.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

_FILTERS = 16
_DIMENSIONS = 256


@dataclass(frozen=True)
class InputKind:
    """What the features need to know of the input.

    :param name: ``image``, ``sequence``, ``tokens`` or ``vector``.
    :param size: The channels of an image, or the numbers in a vector or a step.
    """

    name: str
    size: int

    @classmethod
    def of(cls, x: Tensor) -> InputKind:
        """Describe a batch."""
        if x.dim() == 4 and x.shape[1] <= 4 and min(x.shape[2:]) >= 4:
            return cls("image", x.shape[1])
        if not x.is_floating_point():
            return cls("tokens", 0)
        if x.dim() == 3:
            return cls("sequence", x.shape[2])
        return cls("vector", x.shape[1:].numel())


def _normal(*shape: int) -> Tensor:
    return torch.from_numpy(np.random.RandomState(0).randn(*shape)).float()


class _ImageFeatures(nn.Module):
    """Two blocks: where things lie, and the image's texture and tones."""

    shapes: Tensor
    textures: Tensor
    levels: Tensor
    saturations: Tensor

    def __init__(self, channels: int):
        super().__init__()
        shapes = _normal(_FILTERS, channels, 3, 3)
        shapes[::2] -= shapes[::2].mean((1, 2, 3), keepdim=True)
        basis = F.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))
        colours = basis if channels == 3 else torch.eye(channels)
        textures = torch.einsum("ac,bh,dw->abdchw", colours, basis, basis)
        self.register_buffer("shapes", F.normalize(shapes.flatten(1)).view_as(shapes))
        self.register_buffer("textures", textures.flatten(0, 2).contiguous())
        # Both are parts of an image's own range, so any normalisation will do.
        levels = torch.tensor([0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 0.99])
        saturations = torch.tensor([0.01, 0.03, 0.075, 0.15, 0.3, 0.5])
        self.register_buffer("levels", levels.view(-1, 1, 1))
        self.register_buffer("saturations", saturations.view(-1, 1, 1))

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
            found += [edge.mean(2), 0.3 * (edge.diff().abs().mean(2) + 4e-3).log()]
        return found

    def forward(self, x: Tensor) -> list[Tensor]:
        x = x.float()
        tones = self._tones(x)
        x = x.clone(memory_format=torch.channels_last)
        cells = F.adaptive_avg_pool2d(F.conv2d(x, self.shapes, padding=1).relu_(), 4)
        energy = F.conv2d(x, self.textures, stride=(2, 1)).abs_()
        texture = [
            0.5 * (cells.mean((2, 3)) + 1e-3).log(),
            0.5 * (energy.mean((2, 3)) + 1e-3).log(),
            0.25 * (energy.square().mean((2, 3)) + 1e-6).log(),
            0.5 * (energy + 4e-3).log_().mean((2, 3)),
        ]
        return [cells.sqrt().flatten(1), torch.cat([*texture, *tones], 1)]


class _VectorFeatures(nn.Module):
    """The numbers themselves, or a random projection of many."""

    projection: Tensor

    def __init__(self, size: int):
        super().__init__()
        # Each number goes to one feature with a random weight, so that the
        # projection takes no more memory than one input.
        self.width = min(size, _DIMENSIONS)
        self.padding = -size % self.width
        weights = _normal(size) if size > _DIMENSIONS else torch.ones(size)
        self.register_buffer("projection", weights)

    def forward(self, x: Tensor) -> list[Tensor]:
        x = F.pad(
            x.float().unsqueeze(1).flatten(1) * self.projection, (0, self.padding)
        )
        return [x.unflatten(1, (-1, self.width)).sum(1)]


class _SequenceFeatures(nn.Module):
    """Means over eight spans and the spread of each number, for any length."""

    def __init__(self, size: int):
        super().__init__()
        self.vector = _VectorFeatures(9 * size)

    def forward(self, x: Tensor) -> list[Tensor]:
        x = x.float().transpose(1, 2)
        spread = x.std(2, correction=0, keepdim=True)
        return self.vector(torch.cat([F.adaptive_avg_pool1d(x, 8), spread], 2))


class _TokenFeatures(nn.Module):
    """The root of each token's frequency, with token ids hashed into bins."""

    def forward(self, x: Tensor) -> list[Tensor]:
        tokens = x.long().unsqueeze(1).flatten(1)
        bins = (tokens * 40_503 + tokens // _DIMENSIONS * 97) % _DIMENSIONS
        ones = torch.ones_like(bins, dtype=torch.float32)
        counts = (0 * ones[:, :1]).repeat(1, _DIMENSIONS).scatter_add(1, bins, ones)
        return [F.normalize(counts, p=1.0).sqrt()]


def make_features(kind: InputKind) -> nn.Module:
    """A module from a batch to a list of feature blocks, each N by D."""
    if kind.name == "tokens":
        return _TokenFeatures()
    makers = {"image": _ImageFeatures, "sequence": _SequenceFeatures}
    return makers.get(kind.name, _VectorFeatures)(kind.size)
