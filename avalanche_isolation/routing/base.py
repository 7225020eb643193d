"""What every router does, and how its parts are put together."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.devices import full_precision

#: What a task stores: the ``kind`` of its inputs, and the router's fit as ``blocks``.
Route = Mapping[str, Any]

_CHUNK = 16  # Feature maps of this many images stay in the processor's cache.
_OUTLIER = 1e3  # A sample this much larger than the median would ruin any variance.


class Router:
    """Scores each sample for each task; the task with the highest score answers.

    A new one needs :meth:`features`, :meth:`fit` and :meth:`scorer`. Its features must
    never change and must not depend on a sample's batch. Give it as ``router=``.
    """

    def describe(self, x: Inputs, network: nn.Module) -> Any:
        """The kind of inputs that the first task has, as plain data."""
        return None

    def accepts(self, kind: Any, x: Inputs) -> bool:
        """Whether :meth:`features` of this kind can take the batch ``x``."""
        return True

    def features(self, kind: Any) -> nn.Module:
        """A module from a batch of inputs to a list of tensors, each samples by D."""
        raise NotImplementedError

    def fit(self, features: Sequence[Tensor], classes: Tensor | None) -> Any:
        """What a task stores of its samples' features, as plain data and tensors.

        :param classes: Each sample's class, if the objective has classes.
        """
        raise NotImplementedError

    def scorer(self, fits: Sequence[Any]) -> nn.Module:
        """A module from features to scores, as samples by ``fits``."""
        raise NotImplementedError


def working_device(device: torch.device) -> torch.device:
    """Where a router runs. MPS cannot pool an image whose size does not divide."""
    return torch.device("cpu") if device.type == "mps" else device


@torch.no_grad()
def features_of(features: nn.Module, x: Inputs) -> list[Tensor]:
    """Apply a router's ``features`` to a batch of any size, in full precision."""
    device, count = working_device(batches.main_input(x).device), batches.count(x)
    x, size = batches.map_tensors(lambda t: t.to(device), x), max(count, 1)
    size = _CHUNK if device.type == "cpu" else size
    chunks = (batches.select(x, slice(i, i + size)) for i in range(0, count or 1, size))
    with full_precision(device):
        return [torch.cat(parts) for parts in zip(*map(features, chunks), strict=True)]


def usable_rows(features: Sequence[Tensor]) -> Tensor:
    """The samples whose features are finite and of an ordinary size."""
    sizes = torch.cat(list(features), 1).abs().amax(1).nan_to_num(math.inf, math.inf)
    return sizes <= _OUTLIER * sizes.median().clamp(1, 1e12)


class Scorer(nn.Module):
    """Scores a batch of inputs under each of some routes, as samples by routes."""

    def __init__(self, router: Router, routes: Sequence[Route]):
        super().__init__()
        self.features = router.features(routes[0]["kind"]).eval()
        self.scorer = router.scorer([route["blocks"] for route in routes]).eval()

    def score(self, features: Sequence[Tensor]) -> Tensor:
        """A route that gives no finite score for a sample never takes it."""
        return self.scorer(features).nan_to_num(-math.inf, -math.inf, -math.inf)

    def forward(self, x: Inputs) -> Tensor:
        return self.score(self.features(x))

    @torch.no_grad()
    def scores(self, x: Inputs) -> Tensor:
        """Like ``forward``, but in full precision and without gradients."""
        features = features_of(self.features, x)
        with full_precision(features[0].device):
            return self.score(features).to(batches.main_input(x).device)
