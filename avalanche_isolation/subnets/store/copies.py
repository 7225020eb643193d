"""Eval-mode copies of the user's module, each holding one finished subnetwork."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from avalanche_isolation.subnets.batches import Calling
from avalanche_isolation.subnets.heads import absent_mask
from avalanche_isolation.subnets.modules import clone, running_norms
from avalanche_isolation.subnets.store.tasks import TaskStore
from avalanche_isolation.subnets.weights import with_direction


def shared_weight(
    store: TaskStore, index: int, name: str, out: Tensor | None = None
) -> Tensor:
    """A shared tensor as a subnetwork sees it. It may be the store's own tensor.

    :param out: Memory that may be used for the result.
    """
    own = store.subnetworks[index]
    weight = store.sharing.weight(store.ledger, name, index, own, out)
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
        body = store.sharing.norms_of(own, next(iter(store.subnetworks.values())))
        for name in state:
            source = own if name in own.private else body
            if name in source.private:
                tensor = source.private[name].to(state[name].dtype)
                state[name] = head.restored(name, tensor, own.classes)
    return state


def answered_classes(store: TaskStore, index: int) -> tuple[int, ...]:
    """The head's outputs that count when a subnetwork answers."""
    if store.sharing.shared_head:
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


def export_subnetwork(store: TaskStore, index: int) -> nn.Module:
    """A copy of the user's module that shares no tensor with the store."""
    store.get(index)
    with torch.no_grad():
        return flattened(clone(build_copy(store, index, shared_weights(store, index))))


@torch.inference_mode(False)
@torch.no_grad()
def head_alone(store: TaskStore, index: int) -> nn.Module | None:
    """A copy of a subnetwork's head, if all the rest of it is the unchanged base."""
    own, head = store.subnetworks[index], store.layout.head
    plain = store.sharing.independent and head.direct and len(head.paths) == 1
    if not plain or own.changes or own.masks or {*own.private} != {*head.axes}:
        return None
    state, (path,) = private_state(store, index), head.paths
    tensors = {name[len(path) + 1 :]: state[name].clone() for name in head.axes}
    layer = clone(store.skeleton.get_submodule(path), tensors)
    width, like = head.width_for(own.classes), next(layer.parameters())
    if (absent := absent_mask(own.classes, width, like)) is not None:
        replace(head, paths=("",)).silence(layer, absent, Calling())
    return layer


def flattened(module: nn.Module) -> nn.Module:
    """Put each recurrent layer's weights into one block, as cuDNN wants them."""
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters()
    return module
