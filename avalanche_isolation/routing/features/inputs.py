"""Features of numbers, signals and tokens, and those that each kind of input gets."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from avalanche_isolation.routing.features import images
from avalanche_isolation.routing.features.kinds import InputKind
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.prompts import without_answers

_DIMENSIONS = 256  # The most features of a vector, and a summary's bins of token ids.
_SPANS = 8  # A signal is averaged over so many stretches of time.
_TOKEN_STEP, _LAP_STEP = 40_503, 97  # Odd multipliers, which scatter ids over the bins.
_BINS_A_UNIT = 16  # The class features' bins of token ids, for each unit of their size.
_WINDOW, _BANDS = 256, 32  # A signal's spectrum: the steps in a window, and the bands.
_FREQUENCIES = -1.8, -0.02  # The bands' range, in powers of ten of the highest one.
_RADIANS = 6  # A band's Gaussian envelope has this spread, so about one period.
_SPECTRUM_SCALE = 0.1  # It brings the log energies to the scale of a signal's means.


class _Vector(nn.Module):
    """The numbers themselves, or a random projection of many."""

    projection: Tensor

    def __init__(self, size: int):
        super().__init__()
        # Each number goes to one feature with a random weight, so that the
        # projection takes no more memory than one input.
        self.width = min(size, _DIMENSIONS)
        self.padding = -size % self.width
        weights = images.fixed_normal(size) if size > _DIMENSIONS else torch.ones(size)
        self.register_buffer("projection", weights)

    def forward(self, x: Tensor) -> list[Tensor]:
        weighted = x.float().unsqueeze(1).flatten(1) * self.projection
        return [
            F.pad(weighted, (0, self.padding)).unflatten(1, (-1, self.width)).sum(1)
        ]


class _Signal(nn.Module):
    """Means over eight spans and the spread of each channel, for any length."""

    def __init__(self, channels: int, time_first: bool = False):
        super().__init__()
        self.channels, self.time_first = channels, time_first
        self.vector = _Vector((_SPANS + 1) * channels)

    def forward(self, x: Tensor) -> list[Tensor]:
        x = x.transpose(1, 2) if self.time_first else x
        x = x.float().flatten(1).unflatten(1, (self.channels, -1))
        spread = x.std(2, correction=0, keepdim=True)
        return self.vector(torch.cat([F.adaptive_avg_pool1d(x, _SPANS), spread], 2))


class _Spectrum(nn.Module):
    """The mean and the spread over time of the log energy in bands of frequency."""

    waves: Tensor

    def __init__(self) -> None:
        super().__init__()
        time = torch.arange(_WINDOW) - (_WINDOW - 1) / 2
        speeds = math.pi * torch.logspace(*_FREQUENCIES, _BANDS)[:, None]
        envelopes = (-0.5 * (time * speeds / _RADIANS).square()).exp()
        envelopes = F.normalize(envelopes * torch.hann_window(_WINDOW, False), p=1.0)
        waves = [envelopes * (time * speeds).cos(), envelopes * (time * speeds).sin()]
        self.register_buffer("waves", torch.cat(waves)[:, None])

    def forward(self, x: Tensor) -> list[Tensor]:
        x = x.float().unsqueeze(1).flatten(1, -2).mean(1, keepdim=True)
        bands = F.conv1d(x, self.waves, stride=_WINDOW // 8, padding=_WINDOW // 2)
        energy = (bands.square().unflatten(1, (2, -1)).sum(1) + 1e-8).log()
        mean, spread = energy.mean(2), energy.std(2, correction=0)
        return [_SPECTRUM_SCALE * mean, _SPECTRUM_SCALE * spread]


class _Steps(nn.Module):
    """The mean and the spread of each number, over the steps that are not all zero."""

    def __init__(self, size: int):
        super().__init__()
        self.vector = _Vector(2 * size)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> list[Tensor]:
        real = (x != 0).any(2) if mask is None else mask != 0
        shares = F.normalize(real.float(), p=1.0).unsqueeze(2)
        mean = (x * shares).sum(1, keepdim=True)
        spread = ((x - mean).square() * shares).sum(1, keepdim=True).sqrt()
        return self.vector(torch.cat([mean, spread], 2))


class _Tokens(nn.Module):
    """The root of each token's frequency without any ``padding``, in hashed bins.

    :param bins: Their number in the class features. A summary leaves it out.
    """

    def __init__(self, padding: int | None, bins: int | None = None):
        super().__init__()
        self.padding, self.is_summary = padding, bins is None
        self.bins, self.step = (bins, 1) if bins else (_DIMENSIONS, _TOKEN_STEP)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> list[Tensor]:
        tokens = x.long().unsqueeze(1).flatten(1)
        places = (tokens * self.step + tokens // self.bins * _LAP_STEP) % self.bins
        real = torch.ones_like(places, dtype=torch.float32)
        if self.padding is not None:
            real = real * (tokens != self.padding if mask is None else mask != 0)
        counts = (0 * real[:, :1]).repeat(1, self.bins).scatter_add(1, places, real)
        if self.is_summary:  # The same but for rounding, which stored routes keep.
            return [F.normalize(counts, p=1.0).sqrt()]
        return [F.normalize(counts.sqrt())]


def _summary(kind: InputKind) -> nn.Module:
    return {
        "image": images.ImageSummary,
        "vector": _Vector,
        "sequence": lambda size: _Signal(size, time_first=True),
        "signal": _Signal,
        "steps": _Steps,
        "words": _Tokens,
        "tokens": lambda _: _Tokens(None),
    }[kind.name](kind.size)


class SummaryFeatures(nn.Module):
    """A cheap summary of each input, as a list of blocks that are samples by D.

    :param side: The smaller side of an image. A large one is made small first.
    """

    is_network = False

    def __init__(self, kind: InputKind, side: int = 0):
        super().__init__()
        self.kind, self.shrinks = kind, side > images.LARGEST_SIDE
        self.parts = nn.ModuleList([_summary(kind)]).float()  # Whatever the default is.

    def forward(self, batch: Inputs) -> list[Tensor]:
        batch = without_answers(batch)
        x = batch if self.kind.key is None else batch[self.kind.key]
        x = F.adaptive_avg_pool2d(x, images.LARGEST_SIDE) if self.shrinks else x
        x = x.nan_to_num(0, 0, 0)  # The network may fill in missing values itself.
        masks = () if self.kind.mask is None else (batch[self.kind.mask],)
        return [block for part in self.parts for block in part(x, *masks)]


class ClassFeatures(nn.Module):
    """Patches of an image, the words of a text, or the numbers of anything else.

    :param size: The filters for an image, or a sixteenth of the bins for words.
    :param side: The smaller side of an image.
    :param mirror: Whether an image and its mirror image get the same features.
    """

    def __init__(self, kind: InputKind, size: int, side: int, mirror: bool = False):
        super().__init__()
        self.blocks = SummaryFeatures(kind)
        parts = self.blocks.parts
        if kind.name == "image":
            parts[0] = images.PatchFeatures(size, kind.size, side, mirror)
        elif kind.name == "words":
            parts[0] = _Tokens(kind.size, _BINS_A_UNIT * size)
        elif kind.name == "signal":
            parts.append(_Spectrum().float())

    def forward(self, batch: Inputs) -> Tensor:
        return torch.cat(self.blocks(batch), 1)
