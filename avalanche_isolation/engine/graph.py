"""A graph that routes among tasks, and needs neither this package nor Avalanche."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx, nn

from avalanche_isolation.routing.base import Reader
from avalanche_isolation.routing.blending import Blend
from avalanche_isolation.subnets.batches import Inputs, as_arguments
from avalanche_isolation.subnets.io.export import export_subnetwork
from avalanche_isolation.subnets.modules import clone
from avalanche_isolation.subnets.store.tasks import TaskStore


class _Routed(nn.Module):
    """Runs every task on the batch, so that no shape depends on the data."""

    def __init__(
        self,
        store: TaskStore,
        among: list[int],
        padding: float,
        reader: Reader | None,
        blend: Blend | None,
    ):
        super().__init__()
        device = next(iter({**store.initial, **store.ledger.values}.values())).device
        self.router = reader and clone(reader).to(device)
        self.blend: Any = clone(blend) if blend and blend.shares_labels else None
        self.tasks = nn.ModuleList(export_subnetwork(store, i) for i in among)
        head, self.calling = store.layout.head, store.layout.calling
        self.widths = [head.width_for(store.get(i).classes) for i in among]
        self.padding = padding

    def _padded(self, own: Tensor, width: int) -> Tensor:
        if missing := max(self.widths) - width:
            own = torch.column_stack([own]).transpose(1, -1)  # It may be a vector.
            own = nn.functional.pad(own, (0, missing), value=self.padding)
            return own.transpose(1, -1)
        return own

    def forward(self, x: Inputs) -> Tensor:
        calling = self.calling
        ordered, named = as_arguments(x, calling.inputs, calling.arguments)
        outputs = [calling.main_output(task(*ordered, **named)) for task in self.tasks]
        joined, *others = map(self._padded, outputs, self.widths)
        if self.router is None:
            return joined
        scores, evidence = self.router(x)
        chosen, joined = scores.argmax(1), joined.movedim(0, -1)  # So it broadcasts.
        for place, own in enumerate(others, 1):
            joined = torch.where(chosen == place, own.movedim(0, -1), joined)
        joined = joined.movedim(-1, 0).contiguous()
        if self.blend is None:
            return joined
        scores = self.blend.rivals(scores)
        blended = self.blend.by_class(self.blend.pairs(scores, evidence, outputs))
        blended = self._padded(blended, self.blend.union[-1] + 1).type_as(joined)
        return torch.where(self.blend.in_doubt(scores)[:, None], blended, joined)


class _Tracer(fx.Tracer):
    """Inlines our code and leaves the user's modules whole."""

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        name = module_qualified_name
        return name.startswith("tasks.") or name.endswith(".frozen")


def export_routed(
    store: TaskStore,
    among: list[int],
    padding: float,
    reader: Reader | None = None,
    blend: Blend | None = None,
) -> nn.Module:
    """A graph of torch operations that routes among copies of the user's module.

    :param padding: Fills the outputs that a narrower task lacks.
    :param reader: Scores the subnetworks ``among``, if there are several.
    """
    routed = _Routed(store, among, padding, reader, blend)
    graph = _Tracer().trace(routed)
    graph._tracer_cls = None  # Or unpickling would import this package for it.
    return fx.GraphModule(routed, graph, "RoutedTasks").eval()
