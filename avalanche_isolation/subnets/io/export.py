"""Plain modules that need neither this package nor Avalanche."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx, nn

from avalanche_isolation.subnets.batches import Inputs, as_arguments
from avalanche_isolation.subnets.modules import clone
from avalanche_isolation.subnets.store.copies import (
    build_copy,
    flattened,
    shared_weights,
)
from avalanche_isolation.subnets.store.tasks import TaskStore


@torch.no_grad()
def export_subnetwork(store: TaskStore, index: int) -> nn.Module:
    """A copy of the user's module that shares no tensor with the store."""
    store.get(index)
    return flattened(clone(build_copy(store, index, shared_weights(store, index))))


class _Routed(nn.Module):
    """Runs every task on the batch, so that no shape depends on the data."""

    def __init__(
        self,
        store: TaskStore,
        among: list[int],
        scorer: nn.Module | None,
        padding: float,
    ):
        super().__init__()
        device = next(iter({**store.initial, **store.ledger.values}.values())).device
        self.router = scorer and clone(scorer).to(device)
        self.tasks = nn.ModuleList(export_subnetwork(store, i) for i in among)
        head, self.calling = store.layout.head, store.layout.calling
        self.widths = [head.width_for(store.get(i).classes) for i in among]
        self.padding = padding

    def forward(self, x: Inputs) -> Tensor:
        calling, joined = self.calling, None
        ordered, named = as_arguments(x, calling.inputs, calling.arguments)
        chosen: Any = None if self.router is None else self.router(x).argmax(1)
        for place, (task, width) in enumerate(
            zip(self.tasks, self.widths, strict=True)
        ):
            own = task(*ordered, **named)
            own = calling.main_output(own)
            if missing := max(self.widths) - width:
                own = torch.column_stack([own])  # One output may come as a vector.
                own = nn.functional.pad(
                    own.transpose(1, -1), (0, missing), value=self.padding
                )
                own = own.transpose(1, -1)
            own = own.movedim(0, -1)  # So that ``chosen`` broadcasts, at any rank.
            joined = (
                own if joined is None else torch.where(chosen == place, own, joined)
            )
        assert joined is not None
        return joined.movedim(-1, 0).contiguous()


class _Tracer(fx.Tracer):
    """Inlines our code and leaves the user's modules whole."""

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return module_qualified_name.startswith("tasks.")


def export_routed(
    store: TaskStore, among: list[int], scorer: nn.Module | None, padding: float
) -> nn.Module:
    """A graph of torch operations that routes among copies of the user's module.

    :param scorer: Gives each sample a score for each of the subnetworks ``among``,
        if there are several.
    :param padding: Fills the outputs that a narrower task lacks.
    """
    routed = _Routed(store, among, scorer, padding)
    graph = _Tracer().trace(routed)
    graph._tracer_cls = None  # Or unpickling would import this package for it.
    return fx.GraphModule(routed, graph, "RoutedTasks").eval()
