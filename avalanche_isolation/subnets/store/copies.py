"""Eval-mode copies of the user's module, each holding one finished subnetwork."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from avalanche_isolation.subnets.heads import absent_mask
from avalanche_isolation.subnets.modules import clone, running_norms
from avalanche_isolation.subnets.store.ledger import FREE
from avalanche_isolation.subnets.store.tasks import TaskStore
from avalanche_isolation.subnets.weights import (
    apply_bits,
    compose,
    with_direction,
)


def shared_weight(
    store: TaskStore, index: int, name: str, out: Tensor | None = None
) -> Tensor:
    """A shared tensor as a subnetwork sees it. It may be the store's own tensor.

    :param out: Memory that may be used for the result.
    """
    subnetwork = store.subnetworks[index]
    weight, owner = store.ledger.values[name], store.ledger.owners[name]
    if store.sharing.one_view:
        weight = weight * (owner != FREE)
    elif name in subnetwork.private:
        weight = subnetwork.private[name]
    elif name in subnetwork.masks:
        weight = apply_bits(weight, subnetwork.masks[name], out)
    if name in subnetwork.changes:
        changes = [change.unpack(weight) for change in subnetwork.changes[name]]
        if store.sharing.base:
            weight = compose(weight, changes)
        else:  # Task weights act on the frozen part alone, as they did in training.
            own = weight * ((owner == index) | (name in subnetwork.private))
            weight = compose(weight - own, changes) + own
    return with_direction(name, weight)


def shared_weights(store: TaskStore, index: int | None) -> dict[str, Tensor]:
    """All shared tensors of a subnetwork, or the initial ones for ``None``."""
    if index is None:
        return dict(store.ledger.values)
    return {name: shared_weight(store, index, name) for name in store.ledger.values}


def private_state(store: TaskStore, index: int | None) -> dict[str, Tensor]:
    """The private tensors of a subnetwork, or the initial ones for ``None``."""
    state = {name: store.initial[name] for name in store.layout.private}
    if index is not None:
        own, head = store.subnetworks[index], store.layout.head
        body = next(iter(store.subnetworks.values())) if store.sharing.one_view else own
        for name in state:
            source = own if name in own.private else body
            if name in source.private:
                tensor = source.private[name].to(state[name].dtype)
                state[name] = head.restored(name, tensor, own.classes)
    return state


def answered_classes(store: TaskStore, index: int) -> tuple[int, ...]:
    """The head's outputs that count when a subnetwork answers."""
    if store.sharing.head:
        return tuple(sorted({c for s in store.subnetworks.values() for c in s.classes}))
    return store.subnetworks[index].classes


@torch.inference_mode(False)
@torch.no_grad()
def build_copy(
    store: TaskStore,
    index: int | None,
    shared: Mapping[str, Tensor],
    *,
    trained_head: bool = True,
    alone: bool = False,
) -> nn.Module:
    """Build the module of a subnetwork, or the untrained network for ``None``.

    It holds ``shared`` and the store's frozen parameters themselves, and copies of
    everything else.

    :param alone: It is for single samples, which have no batch statistics.
    """
    layout, head = store.layout, store.layout.head
    state = private_state(store, index)
    classes: Sequence[int] | None = None
    if index is None or not trained_head:
        state |= {name: store.initial[name] for name in state if head.holds(name)}
    else:
        classes = answered_classes(store, index)
    tensors = {name: tensor.clone() for name, tensor in state.items()}
    tensors |= {name: store.initial[name] for name in layout.frozen}
    copy = clone(store.skeleton, {**tensors, **shared})
    width = head.width if classes is None else head.width_for(classes)
    head.note_width(copy, width)
    like = next(copy.parameters())
    if classes and (absent := absent_mask(classes, width, like)) is not None:
        head.silence(copy, absent, layout.calling)
    if store.sharing.batch_statistics and not alone:
        for norm in cast(list[Any], running_norms(copy)):
            norm.track_running_stats = False
            norm.running_mean = norm.running_var = None
    return copy


def flattened(module: nn.Module) -> nn.Module:
    """Put each recurrent layer's weights into one block, as cuDNN wants them."""
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters()
    return module
