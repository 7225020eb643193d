"""The task in training, which uses the user's module as scratch space."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from avalanche_isolation.subnets import heads
from avalanche_isolation.subnets.bank import Bank, Subnetwork
from avalanche_isolation.subnets.layers import Gate, Layer
from avalanche_isolation.subnets.layout import slots
from avalanche_isolation.subnets.ledger import pack
from avalanche_isolation.subnets.modules import (
    averaging,
    clone,
    in_mode,
    named_tensors,
    overwrite,
    running_norms,
)
from avalanche_isolation.subnets.pruning import prune
from avalanche_isolation.subnets.randomness import seeded
from avalanche_isolation.subnets.views import private_state

# A sparse layer's outputs vary far less than a norm's running statistics assume at the
# start, and again after pruning. So those restart then, as a mean of the first batches.
_YOUNG_BATCHES = 10


class Draft:
    """A subnetwork that is not finished. It reads the bank and never writes it.

    Creating one resets ``module`` to the initial values and sizes its head. The head
    gets new parameters if its width changes.
    """

    def __init__(
        self, module: nn.Module, bank: Bank, label: int, classes: Sequence[int]
    ):
        self.module = module
        self.bank = bank
        self.index = bank.next_id
        self.label = label
        self.own_classes = tuple(sorted(classes))
        older = bank.subnetworks.values() if bank.sharing.head else ()
        self.classes = tuple(sorted({*classes, *(c for s in older for c in s.classes)}))
        self.gates = nn.ModuleList()
        self._places = slots(module)
        self._norms = running_norms(module)
        self._batches = 0
        self._reset()
        self.layers = {
            name: Layer(
                name, module.get_parameter(name), values, bank.ledger.owners[name]
            )
            for name, values in bank.ledger.values.items()
        }

    @property
    def head(self) -> nn.Module:
        """The module's output layer."""
        return self.module.get_submodule(self.bank.layout.head)

    @property
    def active_gates(self) -> list[Gate]:
        """The gates that have not settled yet."""
        return [gate for gate in self.gates if isinstance(gate, Gate)]

    def _reset(self) -> None:
        bank, layout = self.bank, self.bank.layout
        state = {**bank.ledger.values, **bank.initial}
        # Under one view, norms and biases stay as the first task left them.
        self._fixed: dict[str, Tensor] = {}
        if bank.sharing.one_view and bank.subnetworks:
            first = private_state(bank, min(bank.subnetworks)).items()
            self._fixed = {n: t.clone() for n, t in first if n not in layout.resized}
        if layout.resized:
            width = self.classes[-1] + 1
            with seeded(bank.seed, self.index, "head"):
                heads.resize_head(self.head, width)
            if len(bank.initial[layout.resized[0]]) != width:
                state = {n: t for n, t in state.items() if n not in layout.resized}
        self.masked = len(self.classes) < heads.head_width(self.head)
        overwrite(self.module, state | self._fixed)

    def copy(self) -> Draft:
        """A draft with the same state on a module of its own; gates are shared."""
        twin = copy.copy(self)
        twin.module = clone(self.module)
        twin._norms = running_norms(twin.module)
        twin.layers = {name: copy.copy(layer) for name, layer in self.layers.items()}
        for name, layer in twin.layers.items():
            layer.parameter = twin.module.get_parameter(name)
        return twin

    def _terms(self, layer: Layer) -> tuple[Tensor, Tensor]:
        terms = layer.reused, layer.gate
        for gate in self.gates:
            terms = gate(layer, *terms)
        return terms

    def weights(self) -> dict[str, Tensor]:
        """The shared tensors as the task sees them now."""
        layers = self.layers.items()
        return {name: layer.compose(*self._terms(layer)) for name, layer in layers}

    def __call__(
        self, x: Tensor, weights: Mapping[str, Tensor] | None = None
    ) -> Tensor:
        """The task's logits, in the module's present mode."""
        layout = self.bank.layout
        state = {**(self.weights() if weights is None else weights), **self._fixed}
        swaps = {place: t for name, t in state.items() for place in self._places[name]}
        if self.masked:
            bias = heads.masked_bias(self.head, self.classes)
            fixed = f"{layout.head}.bias" in self._fixed
            swaps[f"{layout.head}.bias"] = bias.detach() if fixed else bias
        by_batch = self.bank.sharing.batch_statistics
        # One sample has no statistics, so it is normalised by the running ones.
        by_running = len(x) == 1 or (bool(self._fixed) and not by_batch)
        updates = self.module.training and not by_running
        self._batches += updates
        young = updates and self._batches <= _YOUNG_BATCHES
        with (
            in_mode(self._norms if by_batch or by_running else [], not by_running),
            averaging(self._norms if young else [], self._batches),
        ):
            arguments = (x, *layout.arguments)
            logits = functional_call(self.module, swaps, arguments, tie_weights=False)
        # The module may have scaled the bias that marks absent classes for the loss.
        return (
            logits.masked_fill(bias < heads.ABSENT / 2, heads.ABSENT)
            if self.masked
            else logits
        )

    def prune(self, rate: float, budget: float) -> None:
        """Prune each layer's free weights by magnitude, within the budget."""
        prune(self.layers, rate, self.room(budget))
        self._batches = 0

    @torch.no_grad()
    def calibrate(self, batches: Iterable[Tensor]) -> None:
        """Measure the norms' running statistics again, under the final weights.

        Running ones lag a few steps. A channel that pruning has emptied has no
        variance, so it would magnify even that lag of its bias several hundred times.
        """
        if self._norms and not self._fixed:
            weights = self.weights()
            for count, x in enumerate(batches, 1):
                self._batches = _YOUNG_BATCHES  # Only the mean below applies.
                with averaging(self._norms, count):
                    self(x, weights)

    def add_gate(self, gate: Gate | None) -> None:
        """Let ``gate`` act on every later call, until :meth:`settle`."""
        if gate is not None:
            with torch.no_grad():
                gate.start(self.layers)
            self.gates = nn.ModuleList([*self.gates, gate])

    def settle(self) -> None:
        """Turn what the gates have learned into fixed masks."""
        with torch.no_grad():
            for gate in self.active_gates:
                gate.settle(self.layers)
        self.gates = nn.ModuleList()

    @torch.no_grad()
    def keep_ratios(self) -> dict[str, float]:
        """The share of each layer that the task sees."""
        ratios = {}
        for name, layer in self.layers.items():
            reused, keep = self._terms(layer)
            ratios[name] = float(((reused != 0) | (keep != 0)).float().mean())
        return ratios

    def room(self, budget: float) -> int:
        """How many of the ledger's entries the task may still come to own."""
        copies = sum(a.keep.numel() for a in self.layers.values() if a.private)
        allowed = int(budget * self.bank.ledger.size + 1e-6)
        return max(allowed - self.bank.used - copies, 0)

    def _private_state(self) -> dict[str, Tensor]:
        bank, tensors = self.bank, named_tensors(self.module)
        state = {n: a.parameter for n, a in self.layers.items() if a.private}
        for name in bank.layout.private:
            if name in bank.layout.resized:
                state[name] = tensors[name][list(self.classes)]
            elif not (self._fixed or torch.equal(tensors[name], bank.initial[name])):
                state[name] = tensors[name]
        return {name: tensor.detach().clone() for name, tensor in state.items()}

    @torch.no_grad()
    def finished(self, **extras: Any) -> Bank:
        """The bank with this task in it. Gates must have settled.

        :param extras: Further fields of the :class:`Subnetwork`.
        """
        bank = self.bank
        layers = {n: layer for n, layer in self.layers.items() if not layer.private}
        subnetwork = Subnetwork(
            label=self.label,
            classes=self.own_classes,
            masks={n: pack(a.keep | a.reuse) for n, a in layers.items()},
            private=self._private_state(),
            factors={n: a.factors for n, a in layers.items() if a.factors is not None},
            owned={n: int(a.keep.sum()) for n, a in layers.items()},
            reused=sum(int(a.reuse.sum()) for a in layers.values()),
            **extras,
        )
        ledger = bank.ledger.claim(
            {name: layer.keep for name, layer in layers.items()},
            {name: layer.parameter for name, layer in layers.items()},
            self.index,
        )
        subnetworks = {**bank.subnetworks, self.index: subnetwork}
        return replace(
            bank, ledger=ledger, subnetworks=subnetworks, next_id=self.index + 1
        )
