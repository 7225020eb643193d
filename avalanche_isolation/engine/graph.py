"""Routing, running and blending as one graph, whose shapes depend on no data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from avalanche_isolation.engine.predictor import Predictor
from avalanche_isolation.subnets.batches import Inputs, as_arguments
from avalanche_isolation.subnets.modules import clone
from avalanche_isolation.subnets.store.copies import export_subnetwork, head_alone


class RoutedGraph(nn.Module):
    """Runs every subnetwork on the whole batch, and keeps the chosen one's output.

    It shares no tensor with the predictor.

    :param routed: Run the router even if there is only one subnetwork.
    """

    def __init__(
        self, predictor: Predictor, among: Sequence[int], routed: bool = False
    ):
        super().__init__()
        store, reader, blend = predictor.store, None, None
        device = next(iter({**store.initial, **store.ledger.values}.values())).device
        if routed or predictor.reads(among):
            reader, blend = predictor.reader(among, device)
        self.router: Any = reader and clone(reader).to(device)
        self.blend: Any = blend and clone(blend)
        shortcut = reader is not None and reader.reads_head
        heads = [head_alone(store, index) if shortcut else None for index in among]
        self.only_head = [head is not None for head in heads]
        self.tasks = nn.ModuleList(
            export_subnetwork(store, index) if head is None else head
            for index, head in zip(among, heads, strict=True)
        )
        head, self.calling = store.layout.head, store.layout.calling
        self.widths = [head.width_for(store.get(index).classes) for index in among]
        self.padding = predictor.objective.padding

    def _padded(self, own: Tensor, width: int) -> Tensor:
        if missing := max(self.widths) - width:
            axis = self.calling.axis
            own = torch.column_stack([own]).transpose(axis, -1)  # It may be a vector.
            own = nn.functional.pad(own, (0, missing), value=self.padding)
            return own.transpose(axis, -1)
        return own

    def answer(self, x: Inputs) -> tuple[Tensor, Any, Any]:
        """The output; and the router's scores and features, if it ran."""
        calling = self.calling
        features, head_input = self.router.encode(x) if self.router else (None, None)
        ordered, named = as_arguments(x, calling.inputs, calling.arguments)
        outputs = [
            task(head_input) if alone else calling.main_output(task(*ordered, **named))
            for task, alone in zip(self.tasks, self.only_head, strict=True)
        ]
        joined, *others = map(self._padded, outputs, self.widths)
        if self.router is None:
            return joined, None, None
        scores, evidence = self.router.score(features)
        chosen, joined = scores.argmax(1), joined.movedim(0, -1)  # So it broadcasts.
        for place, own in enumerate(others, 1):
            joined = torch.where(chosen == place, own.movedim(0, -1), joined)
        joined = joined.movedim(-1, 0).contiguous()
        if (blend := self.blend) is not None:
            rivals = blend.rivals(scores)
            blended = blend.by_class(rivals, blend.pairs(rivals, evidence, outputs))
            blended = self._padded(blended, blend.union[-1] + 1).type_as(joined)
            joined = torch.where(blend.in_doubt(rivals)[:, None], blended, joined)
        return joined, scores, features

    def forward(self, x: Inputs) -> Tensor:
        return self.answer(x)[0]

    def traced(self) -> fx.GraphModule:
        """The graph as torch operations, which need nothing of this package."""
        graph = _Tracer().trace(self)
        graph._tracer_cls = None  # Or unpickling would import this package for it.
        return fx.GraphModule(self, graph, "RoutedTasks").eval()


class _Tracer(fx.Tracer):
    """Inlines our code and leaves the user's modules whole."""

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        name = module_qualified_name
        return name.startswith("tasks.") or name.endswith(".frozen")
