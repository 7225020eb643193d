"""The three ways in which the tasks of a model share its network."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from avalanche_isolation.subnets.layout import Layout
from avalanche_isolation.subnets.store.ledger import BASE, FREE, Ledger
from avalanche_isolation.subnets.store.subnetwork import Subnetwork
from avalanche_isolation.subnets.weights import apply_bits, compose

T = TypeVar("T")


class Sharing:
    """What tasks share. The methods here are those of :class:`OwnViews`.

    :cvar independent: No task depends on another, or on its place in the stream.
    :cvar exact: A finished task never changes, so it can also be forgotten.
    :cvar shared_head: One head serves all tasks, so one network answers everything.
    :cvar batch_statistics: Norms use each batch's statistics, in evaluation too.
    """

    independent = False
    exact = True
    shared_head = False
    batch_statistics = False

    def trainable(self, layers: Mapping[str, T]) -> Mapping[str, T]:
        """Those of the shared layers in which a task can train and own weights."""
        return layers

    def unowned(self, like: Tensor) -> Tensor:
        """The owners of a shared tensor before the first task."""
        return torch.full_like(like, FREE, dtype=torch.int16)

    def fixed(self, layout: Layout, first: bool) -> list[str]:
        """The private tensors that the first task, or a later one, must not change."""
        return []

    def norms_of(self, own: Subnetwork, first: Subnetwork) -> Subnetwork:
        """The subnetwork whose norms and biases ``own`` answers with."""
        return own

    def compact(self, tensor: Tensor) -> Tensor:
        """A copy of a private tensor, as a finished task keeps it."""
        return tensor.detach().clone()

    def weight(
        self, ledger: Ledger, name: str, index: int, own: Subnetwork, out: Tensor | None
    ) -> Tensor:
        """A shared tensor as subnetwork ``index`` sees it. It may be the ledger's own.

        :param out: Memory that may be used for the result.
        """
        weight = self._visible(ledger, name, own, out)
        if name not in own.changes:
            return weight
        if self.independent:
            for change in own.changes[name]:
                weight = change.applied(weight, out)
            return weight
        changes = [change.unpack(weight) for change in own.changes[name]]
        # Task weights act on the reused part alone, as they did in training.
        owned = weight * ((ledger.owners[name] == index) | (name in own.private))
        return compose(weight - owned, changes) + owned

    def _visible(
        self, ledger: Ledger, name: str, own: Subnetwork, out: Tensor | None
    ) -> Tensor:
        if name in own.private:
            return own.private[name]
        values = ledger.values[name]
        return apply_bits(values, own.masks[name], out) if name in own.masks else values

    def stored(self) -> dict[str, bool]:
        """What a file says of it."""
        keys = "one_view", "head", "batch_statistics", "base", "norms"
        return dict.fromkeys(keys, False)

    @staticmethod
    def from_stored(saved: Mapping[str, Any]) -> Sharing:
        """Undo :meth:`stored`."""
        if saved["one_view"]:
            return OneView(
                shared_head=saved["head"], batch_statistics=saved["batch_statistics"]
            )
        return SharedBase(norms=saved["norms"]) if saved.get("base") else OwnViews()


@dataclass(frozen=True)
class OwnViews(Sharing):
    """Each task sees its own choice of the weights, and has its own norms and head."""


@dataclass(frozen=True, kw_only=True)
class OneView(Sharing):
    """Every task sees all owned weights, with the first task's norms and biases.

    Old outputs then change, as in AdaptCL and PackNet*.
    """

    shared_head: bool = False
    batch_statistics: bool = False
    exact = False

    def fixed(self, layout: Layout, first: bool) -> list[str]:
        names = layout.private if self.shared_head else _outside_head(layout)
        return [] if first else list(names)

    def norms_of(self, own: Subnetwork, first: Subnetwork) -> Subnetwork:
        return first

    def _visible(
        self, ledger: Ledger, name: str, own: Subnetwork, out: Tensor | None
    ) -> Tensor:
        return ledger.values[name] * (ledger.owners[name] != FREE)

    def stored(self) -> dict[str, bool]:
        own = {"head": self.shared_head, "batch_statistics": self.batch_statistics}
        return super().stored() | own | {"one_view": True}


@dataclass(frozen=True, kw_only=True)
class SharedBase(Sharing):
    """No shared weight is ever trained. Each task has only its own changes to them.

    :param norms: Norms, biases and all else outside the head stay as they began.
    """

    norms: bool = False
    independent = True

    def trainable(self, layers: Mapping[str, T]) -> Mapping[str, T]:
        return {}

    def unowned(self, like: Tensor) -> Tensor:
        # The owners never change, so one number serves all entries.
        return like.new_full((), BASE, dtype=torch.int16).expand_as(like)

    def fixed(self, layout: Layout, first: bool) -> list[str]:
        return list(_outside_head(layout)) if self.norms else []

    def compact(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        exact = tensor.is_floating_point() and (tensor.half() == tensor).all()
        return tensor.to(torch.float16 if exact else tensor.dtype, copy=True)

    def stored(self) -> dict[str, bool]:
        return super().stored() | {"base": True, "norms": self.norms}


def _outside_head(layout: Layout) -> Sequence[str]:
    return [name for name in layout.private if not layout.head.holds(name)]
