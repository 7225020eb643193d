"""Plain modules that need neither this package nor Avalanche."""

from __future__ import annotations

import torch
from torch import Tensor, fx, nn

from avalanche_isolation.subnets.bank import Bank
from avalanche_isolation.subnets.heads import ABSENT, head_width
from avalanche_isolation.subnets.modules import clone
from avalanche_isolation.subnets.routing import Router
from avalanche_isolation.subnets.views import build_view


def export_subnetwork(bank: Bank, index: int) -> nn.Module:
    """A copy of the user's module that shares no tensor with the bank."""
    bank.get(index)
    return clone(build_view(bank, index))


class _Routed(nn.Module):
    """Runs every task on the batch, so that no shape depends on the data."""

    def __init__(self, bank: Bank):
        super().__init__()
        routes = [s.route for s in bank.subnetworks.values() if s.route is not None]
        self.router = Router(routes).to(next(iter(bank.ledger.values.values())).device)
        self.tasks = nn.ModuleList(export_subnetwork(bank, i) for i in bank.subnetworks)
        self.widths = [
            head_width(t.get_submodule(bank.layout.head)) for t in self.tasks
        ]
        self.arguments = bank.layout.arguments

    def forward(self, x: Tensor) -> Tensor:
        chosen = self.router(x).argmax(1, keepdim=True)
        logits = None
        for place, (task, width) in enumerate(
            zip(self.tasks, self.widths, strict=True)
        ):
            padding = (0, max(self.widths) - width)
            own = nn.functional.pad(task(x, *self.arguments), padding, value=ABSENT)
            logits = (
                own if logits is None else torch.where(chosen == place, own, logits)
            )
        assert logits is not None
        return logits


class _Tracer(fx.Tracer):
    """Inlines our code and leaves the user's modules whole."""

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return module_qualified_name.startswith("tasks.")


def export_routed(bank: Bank) -> nn.Module:
    """A graph of torch operations that routes among copies of the user's module."""
    routed = _Routed(bank)
    graph = _Tracer().trace(routed)
    graph._tracer_cls = None  # Or unpickling would import this package for it.
    return fx.GraphModule(routed, graph, "RoutedTasks").eval()
