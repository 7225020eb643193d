"""Everything that finished tasks have left. A store never changes.

Finishing or forgetting a task makes a new store, which replaces the old one in one
assignment. So an interruption or another thread sees all of a change or none of it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_isolation._errors import refusal
from avalanche_isolation.subnets.layout import Layout
from avalanche_isolation.subnets.modules import clone, named_tensors
from avalanche_isolation.subnets.store.ledger import FREE, Ledger
from avalanche_isolation.subnets.store.sharing import Sharing
from avalanche_isolation.subnets.store.subnetwork import Subnetwork
from avalanche_isolation.subnets.weights import unpack_bits


@dataclass(frozen=True)
class TaskStore:
    """The ledger, the subnetworks and the module that their copies are made from.

    :param skeleton: A copy of the user's module whose tensors are empty.
    :param initial: The private and frozen tensors as they were before training.
    :param next_id: The id of the next subnetwork. Ids are never used twice.
    :param seed: What heads, searches and redrawn weights derive their seeds from.
    """

    layout: Layout
    sharing: Sharing
    skeleton: nn.Module
    ledger: Ledger
    initial: Mapping[str, Tensor]
    seed: int
    subnetworks: Mapping[int, Subnetwork] = field(default_factory=dict)
    next_id: int = 0
    preprocessing: Mapping[str, Any] | None = None

    @classmethod
    def open(
        cls, module: nn.Module, layout: Layout, sharing: Sharing, seed: int
    ) -> TaskStore:
        """Start an empty store from the module's present values."""
        tensors = named_tensors(module)
        return cls(
            layout,
            sharing,
            skeleton_of(module),
            Ledger.open(
                {name: tensors[name] for name in layout.shared}, sharing.unowned
            ),
            {n: tensors[n].detach().clone() for n in layout.private + layout.frozen},
            seed,
        )

    @classmethod
    def of_base(cls, base: nn.Module, layout: Layout, sharing: Sharing) -> TaskStore:
        """An empty store that shares the tensors of a base which never changes."""
        given = {name: tensor.detach() for name, tensor in named_tensors(base).items()}
        values = {name: given[name] for name in layout.shared}
        owners = {name: sharing.unowned(value) for name, value in values.items()}
        ledger = Ledger(values, owners, dict.fromkeys(values, 0.0))
        initial = {name: given[name] for name in layout.private + layout.frozen}
        return cls(layout, sharing, skeleton_of(base), ledger, initial, seed=0)

    @property
    def next_seed(self) -> tuple[int, int]:
        """What the next task's random streams derive from.

        On a frozen base its place in the stream is left out, so that the order of the
        tasks changes nothing.
        """
        return self.seed, 0 if self.sharing.independent else self.next_id

    @property
    def used(self) -> int:
        """Shared weights that are owned, plus private copies of shared layers."""
        copies = sum(
            subnetwork.private[name].numel()
            for subnetwork in self.subnetworks.values()
            for name in subnetwork.private.keys() & self.ledger.values.keys()
        )
        return self.ledger.owned + copies

    @cached_property
    def labels(self) -> dict[int, list[int]]:
        """The ids of the subnetworks that have each task label."""
        found: dict[int, list[int]] = {}
        for index, subnetwork in self.subnetworks.items():
            found.setdefault(subnetwork.label, []).append(index)
        return found

    def get(self, index: int) -> Subnetwork:
        """The subnetwork with this id."""
        if index not in self.subnetworks:
            known = list(self.subnetworks)
            raise refusal(
                f"subnetwork {index!r}",
                "the model has no such subnetwork",
                f"give one of {known}" if known else "train an experience first",
            )
        return self.subnetworks[index]

    def added(self, subnetwork: Subnetwork, ledger: Ledger) -> TaskStore:
        """The store with one more subnetwork, and the ledger that holds its weights."""
        subnetworks = {**self.subnetworks, self.next_id: subnetwork}
        return replace(
            self, ledger=ledger, subnetworks=subnetworks, next_id=self.next_id + 1
        )

    def with_subnetwork(self, index: int, subnetwork: Subnetwork) -> TaskStore:
        """The store with another subnetwork of the same weights under an id."""
        return replace(self, subnetworks={**self.subnetworks, index: subnetwork})

    def keep_ratios(self, index: int) -> dict[str, float]:
        """The share of each shared layer that a subnetwork sees."""
        masks = self.subnetworks[index].masks
        return {
            name: float(unpack_bits(masks[name], like).float().mean())
            if name in masks
            else 1
            for name, like in self.ledger.values.items()
        }

    def without(self, index: int) -> TaskStore:
        """Drop a subnetwork, and free every entry that no other one sees."""
        self.get(index)
        if not self.sharing.exact:
            raise refusal(
                f"subnetwork {index}",
                "this model answers every task with all of its weights",
                "train with a method that has a view for each task: RoutedAdaptCL",
            )
        others = {i: s for i, s in self.subnetworks.items() if i != index}
        unseen = {}
        for name, owner in self.sharing.trainable(self.ledger.owners).items():
            seen = torch.zeros((owner.numel() + 7) // 8, dtype=torch.uint8)
            for other in others.values():
                seen |= other.masks.get(name, 0)
            unseen[name] = (owner != FREE) & ~unpack_bits(seen, owner)
        ledger = self.ledger.release(unseen, self.seed, index)
        return replace(self, ledger=ledger, subnetworks=others)

    def converted(self, convert: Callable[[Tensor], Tensor]) -> TaskStore:
        """Apply what ``Module.to`` does to a tensor; ``self`` if nothing changes."""

        def each(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {name: convert(tensor) for name, tensor in tensors.items()}

        values, initial = each(self.ledger.values), each(self.initial)
        before = {**self.ledger.values, **self.initial}
        if all(new is before[name] for name, new in (values | initial).items()):
            return self
        subnetworks = {
            index: replace(old, private=each(old.private))
            for index, old in self.subnetworks.items()
        }
        ledger = replace(self.ledger, values=values, owners=each(self.ledger.owners))
        return replace(self, ledger=ledger, initial=initial, subnetworks=subnetworks)


def skeleton_of(module: nn.Module) -> nn.Module:
    """An eval-mode copy of ``module`` that holds no numbers."""
    empty = {n: t.detach().new_empty(0) for n, t in named_tensors(module).items()}
    return clone(module, empty).eval()
