"""Everything that finished tasks have left. A bank never changes.

Finishing or forgetting a task makes a new bank, which replaces the old one in one
assignment. So an interruption or another thread sees all of a change or none of it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_isolation._errors import refusal
from avalanche_isolation.subnets.layout import Layout
from avalanche_isolation.subnets.ledger import FREE, Ledger, unpack
from avalanche_isolation.subnets.modules import clone, named_tensors
from avalanche_isolation.subnets.routing import Route


@dataclass(frozen=True)
class Sharing:
    """How much the tasks share beyond the ledger.

    :param one_view: Every task sees all owned weights, with the first task's norms
        and biases. Old outputs then change, as in AdaptCL and PackNet*.
    :param head: The head is a shared layer like any other.
    :param batch_statistics: Norms use each batch's statistics, in evaluation too.
    """

    one_view: bool = False
    head: bool = False
    batch_statistics: bool = False


@dataclass(frozen=True)
class Subnetwork:
    """What one training experience left.

    :param masks: The packed entries of the ledger that it sees, owned or reused.
    :param private: Its tensors outside the ledger, where they differ from the initial
        ones. A resized head holds one row for each of ``classes``.
    :param factors: Low-rank scales on reused entries, for the layers that have them.
    :param owned: How many entries it owns in each layer.
    :param reused: How many older entries it sees.
    """

    label: int
    classes: tuple[int, ...]
    masks: Mapping[str, Tensor]
    private: Mapping[str, Tensor]
    factors: Mapping[str, tuple[Tensor, Tensor]]
    owned: Mapping[str, int]
    reused: int
    route: Route | None = None
    class_names: Mapping[int, str] | None = None


@dataclass(frozen=True)
class Bank:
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
    ) -> Bank:
        """Start an empty bank from the module's present values."""
        tensors = named_tensors(module)
        return cls(
            layout,
            sharing,
            skeleton_of(module),
            Ledger.open({name: tensors[name] for name in layout.shared}),
            {n: tensors[n].detach().clone() for n in layout.private + layout.frozen},
            seed,
        )

    @property
    def used(self) -> int:
        """Shared weights that are owned, plus private copies of shared layers."""
        copies = sum(
            subnetwork.private[name].numel()
            for subnetwork in self.subnetworks.values()
            for name in subnetwork.private.keys() & self.ledger.values.keys()
        )
        return self.ledger.owned + copies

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

    def keep_ratios(self, index: int) -> dict[str, float]:
        """The share of each shared layer that a subnetwork sees."""
        masks = self.subnetworks[index].masks
        return {
            name: float(unpack(masks[name], like).float().mean())
            if name in masks
            else 1
            for name, like in self.ledger.values.items()
        }

    def without(self, index: int) -> Bank:
        """Drop a subnetwork, and free every entry that no other one sees."""
        self.get(index)
        if self.sharing.one_view:
            raise refusal(
                f"subnetwork {index}",
                "this model answers every task with all of its weights",
                "train with a method that has a view for each task: RoutedAdaptCL",
            )
        others = {i: s for i, s in self.subnetworks.items() if i != index}
        unseen = {}
        for name, owner in self.ledger.owners.items():
            seen = torch.zeros((owner.numel() + 7) // 8, dtype=torch.uint8)
            for other in others.values():
                seen |= other.masks.get(name, 0)
            unseen[name] = (owner != FREE) & ~unpack(seen, owner)
        ledger = self.ledger.release(unseen, self.seed, index)
        return replace(self, ledger=ledger, subnetworks=others)

    def converted(self, convert: Callable[[Tensor], Tensor]) -> Bank:
        """Apply what ``Module.to`` does to a tensor; ``self`` if nothing changes."""

        def each(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {name: convert(tensor) for name, tensor in tensors.items()}

        values = each(self.ledger.values)
        if all(values[name] is old for name, old in self.ledger.values.items()):
            return self
        subnetworks = {
            index: replace(
                old,
                private=each(old.private),
                factors={
                    n: (convert(u), convert(v)) for n, (u, v) in old.factors.items()
                },
            )
            for index, old in self.subnetworks.items()
        }
        ledger = replace(self.ledger, values=values, owners=each(self.ledger.owners))
        initial = each(self.initial)
        return replace(self, ledger=ledger, initial=initial, subnetworks=subnetworks)


def skeleton_of(module: nn.Module) -> nn.Module:
    """An eval-mode copy of ``module`` that holds no numbers."""
    empty = {n: t.detach().new_empty(0) for n, t in named_tensors(module).items()}
    return clone(module, empty).eval()
