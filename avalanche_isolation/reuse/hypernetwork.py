"""GrowBrain's reuse (Jin et al., ICCV 2023), in a compact form of our own."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from avalanche_isolation.reuse.base import ReuseAll
from avalanche_isolation.subnets.layers import Gate, Layer, scale_of
from avalanche_isolation.subnets.trial import Trial

_RANK = 7
_WIDTH = 32
_SPARSITY = 1e-3
_OPEN = 1.5  # Gates start near sigmoid(1.5 ** 2), which is 0.9.


class _Hypernetwork(Gate):
    """A transformer over one token for each layer and rank, decoded into factors."""

    def __init__(self, layers: Mapping[str, Layer]):
        super().__init__()
        self.rows = {name: len(layer.values) for name, layer in layers.items()}
        self.tokens = nn.Parameter(torch.randn(1, len(layers) * _RANK, _WIDTH))
        self.encoder = nn.TransformerEncoderLayer(
            _WIDTH, 4, 2 * _WIDTH, dropout=0.0, batch_first=True
        )
        self.decoders = nn.ModuleList(
            nn.Linear(_WIDTH, len(a.values) + a.values[0].numel(), bias=False)
            for a in layers.values()
        )
        self.register_buffer("offset", torch.eye(_RANK, 1) * _OPEN)
        self.to(next(iter(layers.values())).values.flatten())
        self.optimizer = torch.optim.Adam(self.parameters(), lr=3e-3)
        self._factors: dict[str, tuple[Tensor, Tensor]] = {}

    def _generate(self) -> dict[str, tuple[Tensor, Tensor]]:
        factors = {}
        with torch.autocast(self.tokens.device.type, enabled=False):
            codes = self.encoder(self.tokens)[0].split(_RANK)
            for (name, rows), code, decoder in zip(
                self.rows.items(), codes, self.decoders, strict=True
            ):
                both = 0.3 * decoder(code) + self.get_buffer("offset")
                factors[name] = both[:, :rows].T, both[:, rows:]
        return factors

    def forward(
        self, layer: Layer, reused: Tensor, keep: Tensor
    ) -> tuple[Tensor, Tensor]:
        if layer.name not in self.rows:
            return reused, keep
        if layer.name not in self._factors:  # One generation serves one pass.
            self._factors = self._generate()
        return reused * scale_of(self._factors.pop(layer.name), reused), keep

    def penalty(self) -> Tensor:
        gates = [torch.sigmoid(u @ v).mean() for u, v in self._generate().values()]
        return _SPARSITY * torch.stack(gates).sum()

    def settle(self, layers: Mapping[str, Layer]) -> None:
        for name, (u, v) in self._generate().items():
            layers[name].set_reuse(layers[name].reuse, (u.contiguous(), v.contiguous()))


class GeneratedGates(ReuseAll):
    """Scales all frozen weights by rank-7 sigmoid gates from a small transformer.

    Each task trains a hypernetwork of its own, under a penalty on the mean gate. Only
    the factors that it generated are stored.
    """

    def gate(self, trial: Trial) -> Gate | None:
        layers = {name: layer for name, layer in trial.layers.items() if layer.reuses}
        return _Hypernetwork(layers) if layers else None
