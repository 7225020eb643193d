"""GrowBrain (Jin et al., ICCV 2023), in a compact form of our own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn

from avalanche_isolation.reuse.base import ReuseAll
from avalanche_isolation.subnets import Gate, Layer, Trial
from avalanche_isolation.subnets.precision import full_precision
from avalanche_isolation.subnets.weights import Factors
from avalanche_isolation.training.methods.packnet import IsolatedPackNet

_RANK = 7  # Of a layer's gate, as in the paper, and so the number of its tokens.
_WIDTH, _ATTENTION_HEADS, _LR = 32, 4, 3e-3  # Of the transformer.
_SPARSITY = 1e-3  # The weight of the penalty on the mean gate.
_DECODER_GAIN = 0.3  # It keeps the first factors close to the offset below.
_OPEN = 1.5  # Gates start near sigmoid(1.5 ** 2), which is 0.9.


class _Hypernetwork(Gate):
    """A transformer over one token for each layer and rank, decoded into factors."""

    stored_attributes: ClassVar = {}

    def __init__(self, layers: Mapping[str, Layer]):
        super().__init__()
        self.rows = {name: len(layer.values) for name, layer in layers.items()}
        self.tokens = nn.Parameter(torch.randn(1, len(layers) * _RANK, _WIDTH))
        self.encoder = nn.TransformerEncoderLayer(
            _WIDTH, _ATTENTION_HEADS, 2 * _WIDTH, dropout=0.0, batch_first=True
        )
        self.decoders = nn.ModuleList(
            nn.Linear(_WIDTH, len(a.values) + a.values[0].numel(), bias=False)
            for a in layers.values()
        )
        self.register_buffer("offset", torch.eye(_RANK, 1) * _OPEN)
        self.to(next(iter(layers.values())).values.flatten())
        self.optimizer = torch.optim.Adam(self.parameters(), lr=_LR)

    def task_weights(self) -> dict[str, Factors]:
        factors = {}
        with full_precision(self.tokens.device):
            codes = self.encoder(self.tokens)[0].split(_RANK)
            for (name, rows), code, decoder in zip(
                self.rows.items(), codes, self.decoders, strict=True
            ):
                both = _DECODER_GAIN * decoder(code) + self.get_buffer("offset")
                factors[name] = Factors(both[:, :rows].T, both[:, rows:])
        return factors

    def penalty(self) -> Tensor:
        gates = [torch.sigmoid(f.u @ f.v).mean() for f in self.task_weights().values()]
        return _SPARSITY * torch.stack(gates).sum()


class GeneratedGates(ReuseAll, stored_name="GeneratedGates"):
    """Scales all frozen weights by rank-7 sigmoid gates from a small transformer.

    Each task trains a hypernetwork of its own, under a penalty on the mean gate. Only
    the factors that it generated are stored.
    """

    def gate(self, trial: Trial) -> Gate | None:
        layers = {name: layer for name, layer in trial.layers.items() if layer.reuses}
        return _Hypernetwork(layers) if layers else None


class GrowBrain(IsolatedPackNet):
    """GrowBrain: a hypernetwork learns how much of each frozen weight a task reuses.

    This is a compact interpretation, and not a port. One transformer layer, over seven
    tokens for each shared tensor, generates rank-7 sigmoid gates under a penalty on
    their mean. Each task trains a hypernetwork of its own until pruning, and stores
    only the generated factors.

    The options are those of :class:`IsolatedPackNet`.
    """

    _reuse = GeneratedGates
