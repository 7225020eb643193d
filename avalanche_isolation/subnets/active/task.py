"""The task in training, which uses the user's module as scratch space."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.optim import Optimizer

from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.active.deferred import DeferredWeight
from avalanche_isolation.subnets.active.layers import Layer, unexpanded
from avalanche_isolation.subnets.active.pruning import prune
from avalanche_isolation.subnets.active.recomputing import hold_during_backward
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.heads import ABSENT, absent_mask
from avalanche_isolation.subnets.layout import is_transposed, layer_of
from avalanche_isolation.subnets.modules import (
    averaging,
    clone,
    in_mode,
    named_tensors,
    overwrite,
    running_norms,
    slots,
)
from avalanche_isolation.subnets.randomness import seeded
from avalanche_isolation.subnets.store.copies import private_state
from avalanche_isolation.subnets.store.subnetwork import Subnetwork
from avalanche_isolation.subnets.store.tasks import TaskStore
from avalanche_isolation.subnets.weights import compose, pack_bits

# A sparse layer's outputs vary far less than a norm's running statistics assume at the
# start, and again after pruning. So those restart then, as a mean of the first batches.
_YOUNG_BATCHES = 10


def _is_plain_base(layer: Layer, reused: Tensor, keep: Tensor) -> bool:
    """Whether it is a linear layer or a convolution of nothing but frozen weights."""
    known = issubclass(layer.kind, nn.Linear | nn.modules.conv._ConvNd)
    return (
        (known or is_transposed(layer.kind))
        and layer.name.rpartition(".")[2] == "weight"
        and (reused is layer.values and keep is layer.gate and layer.keeps_none)
    )


class ActiveTask:
    """A subnetwork that is not finished. It reads the store and never writes it.

    Creating one resets ``module`` to the initial values and sizes its head. The head
    gets new parameters if its width changes.

    :ivar own_classes: The head's outputs that the experience needs.
    :ivar classes: Those that count in its loss: under a shared head, older ones too.
    :ivar gates: The gates that have not settled yet.
    """

    def __init__(
        self, module: nn.Module, store: TaskStore, label: int, classes: Sequence[int]
    ):
        self.module = module
        self.store = store
        self.index = store.next_id
        self.label = label
        self.own_classes = tuple(sorted(classes))
        older = store.subnetworks.values() if store.sharing.shared_head else ()
        self.classes = tuple(sorted({*classes, *(c for s in older for c in s.classes)}))
        self.gates: Any = nn.ModuleList()
        self._places = slots(module)
        self._norms = running_norms(module)
        self.batches_seen = 0
        self._reset()
        self.layers = {
            name: Layer(
                name,
                module.get_parameter(name),
                values,
                store.ledger.owners[name],
                type(layer_of(module, name)),
            )
            for name, values in store.ledger.values.items()
        }

    def _reset(self) -> None:
        store, head = self.store, self.store.layout.head
        state = {**store.sharing.trainable(store.ledger.values), **store.initial}
        fixed = store.sharing.fixed(store.layout, first=not store.subnetworks)
        first = private_state(store, min(store.subnetworks, default=None))
        self._fixed = {name: first[name].clone() for name in fixed}
        width = head.width_for(self.classes)
        with seeded(*store.next_seed, "head"):
            head.resize(self.module, width, store.initial)
        if width != head.width:
            state = {name: t for name, t in state.items() if name not in head.axes}
        self._absent = absent_mask(self.classes, width, next(self.module.parameters()))
        overwrite(self.module, state | self._fixed)

    @torch.no_grad()
    def set_classes(
        self, classes: Sequence[int], optimizers: Iterable[Optimizer]
    ) -> None:
        """Change the task's classes in mid-training. Those that stay keep their rows.

        :param optimizers: They get the head's new parameters, if its width changes.
        """
        store, head = self.store, self.store.layout.head
        width, old = head.width_for(classes), named_tensors(self.module)
        if width != head.width_for(self.classes):
            with seeded(*store.next_seed, "head", width):
                head.resize(self.module, width, store.initial)
            new = named_tensors(self.module)
            for name, axis in head.axes.items():
                kept = min(width, old[name].shape[axis])
                new[name].narrow(axis, 0, kept).copy_(old[name].narrow(axis, 0, kept))
            swaps = {old[name]: new[name] for name in head.axes}
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["params"][:] = [swaps.get(p, p) for p in group["params"]]
                for parameter in swaps:
                    optimizer.state.pop(parameter, None)
        self.classes = self.own_classes = tuple(classes)
        self._absent = absent_mask(classes, width, next(self.module.parameters()))

    @torch.no_grad()
    def preview(self, **extras: Any) -> TaskStore:
        """The store with a dense copy of the task as it stands. It is never saved."""
        weights = {name: w.detach().clone() for name, w in self.weights().items()}
        private = self._private_state() | weights
        copy = Subnetwork(
            self.label, self.own_classes, {}, private, {}, {}, 0, **extras
        )
        return self.store.added(copy, self.store.ledger)

    def copy(self) -> ActiveTask:
        """A task with the same state on a module of its own; gates are shared."""
        twin = copy.copy(self)
        twin.module = clone(self.module)
        twin._norms = running_norms(twin.module)
        twin.layers = {name: copy.copy(layer) for name, layer in self.layers.items()}
        for name, layer in twin.layers.items():
            layer.parameter = twin.module.get_parameter(name)
        return twin

    def terms(self) -> Iterator[tuple[Layer, Tensor, Tensor]]:
        """Each layer, with ``reused`` and ``keep`` as the gates' masks leave them."""
        for layer in self.layers.values():
            terms = layer.reused, layer.gate
            for gate in self.gates:
                terms = gate(layer, *terms)
            yield layer, *terms

    def weights(self, deferred: bool = False) -> dict[str, Tensor]:
        """The shared tensors as the task sees them now.

        :param deferred: They are only for the network to compute with, so task weights
            need not be composed yet.
        """
        changing = [gate.task_weights() for gate in self.gates]
        weights: dict[str, Tensor] = {}
        for layer, reused, keep in self.terms():
            changes = [each[layer.name] for each in changing if layer.name in each]
            if deferred and len(changes) == 1 and _is_plain_base(layer, reused, keep):
                weights[layer.name] = DeferredWeight.of(reused, *changes)
                continue
            if changes:
                reused = compose(reused.expand_as(layer.values), changes)
            weights[layer.name] = layer.compose(reused, keep)
        return weights

    def __call__(self, x: Inputs, weights: Mapping[str, Tensor] | None = None) -> Any:
        """The network's whole output, in the module's present mode."""
        # A user's autocast around all of training would go on using stale weights.
        torch.clear_autocast_cache()
        layout = self.store.layout
        weights = self.weights(deferred=True) if weights is None else weights
        state = {**weights, **self._fixed}
        swaps = {place: t for name, t in state.items() for place in self._places[name]}
        if self._absent is not None:
            biases = layout.head.silenced_biases(self.module, self._absent)
            swaps |= {
                n: b.detach() if n in self._fixed else b for n, b in biases.items()
            }
        by_batch = self.store.sharing.batch_statistics
        # One sample has no statistics, so it is normalised by the running ones.
        by_running = batches.count(x) == 1 or (bool(self._fixed) and not by_batch)
        updates = self.module.training and not by_running
        self.batches_seen += updates
        young = updates and self.batches_seen <= _YOUNG_BATCHES
        keys = batches.unpacked_keys(self.module, x)
        arguments = batches.as_arguments(x, keys, layout.calling.arguments)
        switched = self._norms if by_batch or by_running else []
        with (
            in_mode(switched, not by_running),
            averaging(self._norms if young else [], self.batches_seen),
        ):
            output = functional_call(self.module, swaps, *arguments, tie_weights=False)
        if self.store.sharing.independent:
            modes = dict.fromkeys(switched, not by_running)
            hold_during_backward(output, self.module, swaps, modes)
        if self._absent is None:
            return output
        logits = batches.main_output(output)
        later = logits.dim() - 1 - layout.calling.axis % logits.dim()
        absent = self._absent.view(-1, *[1] * later)
        return batches.with_main_output(output, logits.masked_fill(absent, ABSENT))

    @torch.no_grad()
    def evaluate(
        self, x: Inputs, weights: Mapping[str, Tensor] | None = None
    ) -> Tensor:
        """The main output in evaluation mode."""
        with in_mode(list(self.module.modules()), False):
            return batches.main_output(self(x, weights))

    def prune(self, wanted: Mapping[str, int], budget: float) -> None:
        """Prune each layer's free weights to ``wanted``, within the budget."""
        prune(self.layers, wanted, self.room(budget))
        self.batches_seen = 0

    @torch.no_grad()
    def calibrate(self, inputs: Iterable[Inputs]) -> None:
        """Measure the norms' running statistics again, under the final weights.

        Running ones lag a few steps. A channel that pruning has emptied has no
        variance, so it would magnify even that lag of its bias several hundred times.
        """
        if self._norms and not self._fixed:
            weights = self.weights()
            for count, x in enumerate(inputs, 1):
                self.batches_seen = _YOUNG_BATCHES  # Only the mean below applies.
                with averaging(self._norms, count):
                    self(x, weights)

    @torch.no_grad()
    def keep_ratios(self) -> dict[str, float]:
        """The share of each layer that the task sees."""
        seen = {
            a.name: ((r != 0) | (unexpanded(k) != 0)).float().mean()
            for a, r, k in self.terms()
        }
        ratios = torch.stack(list(seen.values())).tolist() if seen else []
        return dict(zip(seen, ratios, strict=True))

    def room(self, budget: float) -> int:
        """How many of the ledger's entries the task may still come to own."""
        copies = sum(a.keep.numel() for a in self.layers.values() if a.private)
        allowed = int(budget * self.store.ledger.size + 1e-6)
        return max(allowed - self.store.used - copies, 0)

    def _private_state(self) -> dict[str, Tensor]:
        store, tensors = self.store, named_tensors(self.module)
        head = store.layout.head
        state = {n: a.parameter for n, a in self.layers.items() if a.private}
        for name in store.layout.private:
            if name not in self._fixed and (
                head.holds(name) or not torch.equal(tensors[name], store.initial[name])
            ):
                state[name] = head.stored(name, tensors[name], self.classes)
        return {name: store.sharing.compact(t) for name, t in state.items()}

    @torch.no_grad()
    def finished(
        self, preprocessing: Mapping[str, Any] | None = None, **extras: Any
    ) -> TaskStore:
        """The store with this task in it. Gates must have settled.

        :param extras: Further fields of the :class:`Subnetwork`.
        """
        layers = {n: layer for n, layer in self.layers.items() if not layer.private}
        owning = self.store.sharing.trainable(layers)
        seen = {
            name: unexpanded(a.keep) | unexpanded(a.reuse) for name, a in layers.items()
        }
        subnetwork = Subnetwork(
            label=self.label,
            classes=self.own_classes,
            masks={
                n: pack_bits(m.expand_as(layers[n].keep))
                for n, m in seen.items()
                if owning or not m.all()
            },
            private=self._private_state(),
            changes={n: a.changes for n, a in self.layers.items() if a.changes},
            owned={n: int(a.keep.count_nonzero()) for n, a in owning.items()},
            reused=sum(int(a.reuse.count_nonzero()) for a in layers.values()),
            **extras,
        )
        ledger = self.store.ledger.claim(
            {name: layer.keep for name, layer in owning.items()},
            {name: layer.parameter for name, layer in owning.items()},
            self.index,
        )
        store = self.store.added(subnetwork, ledger)
        # Older tasks must get their inputs as before. Only the bit depths add up.
        depths = {k: v for k, v in (preprocessing or {}).items() if k == "bit_depths"}
        first = store.preprocessing
        return replace(
            store, preprocessing={**first, **depths} if first else preprocessing
        )
