"""Fixed features of an input, from which the router tells experiences apart.

Nothing here is learned, so no later task can change an earlier task's features.
The filters come from NumPy's legacy generator, whose stream never changes. Saved
routes depend on these definitions: changing one needs a new format version.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.batches import Inputs, Key

_FILTERS = 16  # Random 3x3 filters for an image. Every second one has a mean of 0.
_GRID = 4  # Their responses are averaged over so many rows and columns of cells.
_DIMENSIONS = 256  # The most features of a vector, and the bins of token ids.
_SPANS = 8  # A signal is averaged over so many stretches of time.
_MOST_CHANNELS = _LEAST_SIDE = 4  # Any other batch of four dimensions is no image.
_TOKEN_STEP, _LAP_STEP = 40_503, 97  # Odd multipliers, which scatter ids over the bins.
_FIRST_LAYERS = (nn.Embedding, nn.Conv1d, nn.Linear, nn.RNNBase)


@dataclass(frozen=True)
class InputKind:
    """What the features need to know of the input.

    :param name: ``image``, ``vector``, ``sequence`` (time first), ``signal`` (channels
        first), ``steps`` (a padded sequence) or ``words`` (padded token ids). Files of
        format version 1 also have ``tokens``, in which padding counts.
    :param size: The channels, the numbers in a vector or a step, or the padding's id.
    :param key: The part of a tuple or dict that is read.
    :param mask: The part that is 0 at padding, if there is one.
    """

    name: str
    size: int
    key: Key = None
    mask: Key = None

    @classmethod
    def of(cls, batch: Inputs, network: nn.Module) -> InputKind:
        """Describe a batch. The network's first layer tells which axis is time."""
        key, x = batches.input_key(batch), batches.main_input(batch)
        masks = ("attention_mask", "mask") if isinstance(batch, Mapping) else ()
        mask = next(
            (m for m in masks if m in batch and batch[m].shape == x.shape[:2]), None
        )
        layers = (m for m in network.modules() if isinstance(m, _FIRST_LAYERS))
        first: Any = next(layers, None)
        if _is_image(x):
            return cls("image", x.shape[1], key)
        if not x.is_floating_point():
            return cls("words", getattr(first, "padding_idx", None) or 0, key, mask)
        if isinstance(first, nn.Conv1d) and first.in_channels == _channels(x):
            return cls("signal", first.in_channels, key)
        if x.dim() == 3:
            return cls("sequence" if key is None else "steps", x.shape[2], key, mask)
        return cls("vector", x.shape[1:].numel(), key)

    def to_dict(self) -> dict[str, Any]:
        """What a route stores."""
        return {
            "name": self.name,
            "size": self.size,
            "key": self.key,
            "mask": self.mask,
        }

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> InputKind:
        """Undo :meth:`to_dict`. Format version 1 has no ``key`` or ``mask``."""
        return cls(saved["name"], saved["size"], saved.get("key"), saved.get("mask"))

    def accepts(self, batch: Inputs) -> bool:
        """Whether a batch is of this kind. Lengths and image sizes may differ."""
        x = batches.main_input(batch)
        is_image = self.name == "image"
        if batches.input_key(batch) != self.key or _is_image(x) != is_image:
            return False
        if self.name in ("words", "tokens"):
            has_mask = self.mask is None or self.mask in batch
            return has_mask and not x.is_floating_point()
        step = x.shape[2] if x.dim() == 3 else None
        sizes = {"image": x.shape[1:2].numel(), "signal": _channels(x)}
        sizes["vector"] = x.shape[1:].numel()
        return sizes.get(self.name, step) == self.size


def _is_image(x: Tensor) -> bool:
    return (
        x.dim() == 4
        and x.shape[1] <= _MOST_CHANNELS
        and min(x.shape[2:]) >= _LEAST_SIDE
    )


def _channels(x: Tensor) -> int:
    return {2: 1, 3: x.shape[1:2].numel()}.get(x.dim(), 0)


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
        cells = F.adaptive_avg_pool2d(
            F.conv2d(x, self.shapes, padding=1).relu_(), _GRID
        )
        energy = F.conv2d(x, self.textures, stride=(2, 1)).abs_()
        # Logarithms of sizes, each with a floor, and halved again for a square.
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


class _SignalFeatures(nn.Module):
    """Means over eight spans and the spread of each channel, for any length."""

    def __init__(self, size: int):
        super().__init__()
        self.vector, self.size = _VectorFeatures((_SPANS + 1) * size), size

    def forward(self, x: Tensor) -> list[Tensor]:
        x = x.float().flatten(1).unflatten(1, (self.size, -1))
        spread = x.std(2, correction=0, keepdim=True)
        return self.vector(torch.cat([F.adaptive_avg_pool1d(x, _SPANS), spread], 2))


class _SequenceFeatures(_SignalFeatures):
    """The same, where time comes before the channels."""

    def forward(self, x: Tensor) -> list[Tensor]:
        return super().forward(x.transpose(1, 2))


class _StepFeatures(nn.Module):
    """The mean and the spread of each number, over the steps that are not all zero."""

    def __init__(self, size: int):
        super().__init__()
        self.vector = _VectorFeatures(2 * size)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> list[Tensor]:
        real = (x != 0).any(2) if mask is None else mask != 0
        shares = F.normalize(real.float(), p=1.0).unsqueeze(2)
        mean = (x * shares).sum(1, keepdim=True)
        spread = ((x - mean).square() * shares).sum(1, keepdim=True).sqrt()
        return self.vector(torch.cat([mean, spread], 2))


def token_counts(
    x: Tensor,
    mask: Tensor | None,
    padding: int | None,
    bins: int = _DIMENSIONS,
    step: int = _TOKEN_STEP,
) -> Tensor:
    """How often each bin of hashed token ids occurs, without any ``padding``."""
    tokens = x.long().unsqueeze(1).flatten(1)
    places = (tokens * step + tokens // bins * _LAP_STEP) % bins
    real = torch.ones_like(places, dtype=torch.float32)
    if padding is not None:
        real = real * (tokens != padding if mask is None else mask != 0)
    return (0 * real[:, :1]).repeat(1, bins).scatter_add(1, places, real)


class _TokenFeatures(nn.Module):
    """The root of each token's frequency, with token ids hashed into bins."""

    def __init__(self, padding: int | None):
        super().__init__()
        self.padding = padding

    def forward(self, x: Tensor, mask: Tensor | None = None) -> list[Tensor]:
        return [F.normalize(token_counts(x, mask, self.padding), p=1.0).sqrt()]


class Features(nn.Module):
    """Turns a batch into a list of feature blocks, each samples by D."""

    def __init__(self, kind: InputKind):
        super().__init__()
        self.key, self.mask = kind.key, kind.mask
        self.of = {
            "image": _ImageFeatures,
            "vector": _VectorFeatures,
            "sequence": _SequenceFeatures,
            "signal": _SignalFeatures,
            "steps": _StepFeatures,
            "words": _TokenFeatures,
            "tokens": lambda _: _TokenFeatures(None),
        }[kind.name](kind.size)

    def forward(self, batch: Inputs) -> list[Tensor]:
        # The network may fill in missing values itself.
        x = (batch if self.key is None else batch[self.key]).nan_to_num(0, 0, 0)
        return self.of(x) if self.mask is None else self.of(x, batch[self.mask])
