"""The fixed features in which class statistics are kept, for each kind of input."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from avalanche_isolation.routing.features import Features, InputKind, token_counts
from avalanche_isolation.routing.patches import PatchFeatures
from avalanche_isolation.subnets.batches import Inputs

_BINS_A_UNIT = 16  # Bins of token ids, for each unit of the router's size.
_WINDOW, _BANDS = 256, 32  # A signal's spectrum: the steps in a window, and the bands.
_FREQUENCIES = (
    -1.8,
    -0.02,
)  # The bands' range, in powers of ten of the highest possible.
_RADIANS = 6  # A band's Gaussian envelope has this spread, so about one period.
_SPECTRUM_SCALE = 0.1  # Multiplies the log energies.


class _Words(nn.Module):
    """Which tokens occur, with their ids hashed into bins."""

    def __init__(self, bins: int, padding: int):
        super().__init__()
        self.bins, self.padding = bins, padding

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        counts = token_counts(x, mask, self.padding, self.bins, step=1)
        return F.normalize(counts.sqrt())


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

    def forward(self, x: Tensor) -> Tensor:
        x = x.float().unsqueeze(1).flatten(1, -2).mean(1, keepdim=True)
        bands = F.conv1d(x, self.waves, stride=_WINDOW // 8, padding=_WINDOW // 2)
        energy = (bands.square().unflatten(1, (2, -1)).sum(1) + 1e-8).log()
        return _SPECTRUM_SCALE * torch.cat(
            [energy.mean(2), energy.std(2, correction=0)], 1
        )


class InputFeatures(nn.Module):
    """Patches of an image, the words of a text, or the numbers of anything else.

    :param size: The filters for an image, or a sixteenth of the bins for words.
    :param side: The smaller side of an image.
    :param mirror: Whether an image and its mirror image get the same features.
    """

    def __init__(self, kind: InputKind, size: int, side: int, mirror: bool = False):
        super().__init__()
        self.key, self.mask = kind.key, kind.mask
        self.own: nn.Module | None = None
        self.numbers = None if kind.name in ("image", "words") else Features(kind)
        if kind.name == "image":
            self.own = PatchFeatures(size, kind.size, side, mirror)
        elif kind.name == "words":
            self.own = _Words(_BINS_A_UNIT * size, kind.size)
        elif kind.name == "signal":
            self.own = _Spectrum()

    def forward(self, batch: Inputs) -> Tensor:
        parts = [] if self.numbers is None else self.numbers(batch)
        if self.own is not None:
            x = (batch if self.key is None else batch[self.key]).nan_to_num(0, 0, 0)
            masked = self.mask is not None and self.numbers is None
            parts.append(self.own(x, batch[self.mask]) if masked else self.own(x))
        return torch.cat(parts, 1)
