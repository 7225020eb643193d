"""What every router does, and how its features and its scorer are put together."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from avalanche_isolation._errors import refusal
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.precision import full_precision
from avalanche_isolation.subnets.store.copies import build_copy, shared_weights
from avalanche_isolation.subnets.store.tasks import TaskStore

#: What a task stores: the ``kind`` of its inputs, and the router's fit as ``blocks``.
#: Until a second task has chosen between them, the first also has a ``cheaper`` one.
#: For blending it may have a ``shortlist``, and its ``trust`` in its subnetwork.
Route = Mapping[str, Any]

_FIT_SAMPLES = 6000  # It bounds the time and memory that a route takes to fit.
_CHUNK = 16  # Feature maps of this many images stay in the processor's cache.
_OUTLIER = 1e3  # A sample this much larger than the median would ruin any variance.


@dataclass(frozen=True)
class Network:
    """The user's network, as a router may read it."""

    _store: TaskStore

    @property
    def structure(self) -> nn.Module:
        """Its layers, without their numbers."""
        return self._store.skeleton

    @property
    def size(self) -> int:
        """The number of its shared and frozen weights."""
        store = self._store
        frozen = sum(store.initial[name].numel() for name in store.layout.frozen)
        return store.ledger.size + frozen

    @property
    def is_base(self) -> bool:
        """Whether no task ever changes its weights."""
        return self._store.sharing.independent

    @property
    def head(self) -> str | None:
        """The path of the layer that turns its features into the output."""
        return next(iter(self._store.layout.head.paths), None)

    def base(self) -> tuple[nn.Module, batches.Calling]:
        """A copy in evaluation mode with the base's weights, and how to call it."""
        weights = shared_weights(self._store, None)
        return build_copy(self._store, None, weights), self._store.layout.calling


class Reading(NamedTuple):
    """What a router makes of a batch.

    :param tasks: Log scores, as samples by routes.
    :param classes: If the router knows classes, the log score of each route's each
        class, side by side. Their exponentials add up to those of ``tasks``.
    """

    tasks: Tensor
    classes: Tensor | None = None


class Router:
    """Scores each sample for each task; the task with the highest score answers.

    A new one needs :meth:`features`, :meth:`fit` and :meth:`scorer`. Its features must
    never change and must not depend on a sample's batch. Give it as ``router=``.
    """

    @property
    def name(self) -> str:
        """What a file calls this router, so that it is opened with the same one."""
        return vars(type(self)).get("_stored_name", type(self).__name__)

    def describe(self, x: Inputs, network: Network) -> Any:
        """The kind of inputs that the first task has, as plain data."""
        return None

    def accepts(self, kind: Any, x: Inputs) -> bool:
        """Whether :meth:`features` of this kind can take the batch ``x``."""
        return True

    def joins(self, kind: Any) -> bool:
        """Whether its class scores are added to every answer that has no task label.

        :meta private:
        """
        return False

    def cheaper(self, kind: Any, network: Network) -> Any:
        """A kind whose routes are smaller and faster, or ``None``.

        A model changes to it if its first two tasks have different labels, and it tells
        them apart.
        """
        return None

    def samples(self, kind: Any) -> int:
        """About how many of an experience's samples :meth:`fit` gets."""
        return _FIT_SAMPLES

    def features(self, kind: Any, network: Network) -> nn.Module:
        """A module from a batch of inputs to a list of tensors, each samples by D."""
        raise NotImplementedError

    def fit(self, features: Sequence[Tensor], classes: Tensor | None, kind: Any) -> Any:
        """What a task stores of its samples' features, as plain data and tensors.

        :param classes: Each sample's class, if the objective has classes.
        """
        raise NotImplementedError

    def scorer(self, fits: Sequence[Any]) -> nn.Module:
        """A module from features to scores, as samples by ``fits``."""
        raise NotImplementedError

    def reader(self, routes: Sequence[Route], network: Network) -> Reader:
        """Put :meth:`features` and :meth:`scorer` together. It needs no override."""
        features = self.features(routes[0]["kind"], network)
        return Reader(features, self.scorer([route["blocks"] for route in routes]))


def working_device(
    device: torch.device, features: nn.Module | None = None
) -> torch.device:
    """Where a router runs. MPS cannot pool an image whose size does not divide."""
    pools = device.type == "mps" and not getattr(features, "is_network", False)
    return torch.device("cpu") if pools else device


@torch.no_grad()
def features_of(features: Callable[[Inputs], list[Tensor]], x: Inputs) -> list[Tensor]:
    """Apply a router's ``features`` to a batch of any size, in full precision."""
    network, count = getattr(features, "is_network", False), batches.count(x)
    device = working_device(batches.main_input(x).device, features)  # type: ignore[arg-type]
    x, size = batches.map_tensors(lambda t: t.to(device), x), max(count, 1)
    size = _CHUNK if device.type == "cpu" and not network else size
    chunks = (batches.select(x, slice(i, i + size)) for i in range(0, count or 1, size))
    with full_precision(device):
        return [torch.cat(parts) for parts in zip(*map(features, chunks), strict=True)]


def usable_rows(features: Sequence[Tensor]) -> Tensor:
    """The samples whose features are finite and of an ordinary size."""
    sizes = torch.cat(list(features), 1).abs().amax(1).nan_to_num(math.inf, math.inf)
    return sizes <= _OUTLIER * sizes.median().clamp(1, 1e12)


def finite_scores(scores: Tensor) -> Tensor:
    """A route that gives no finite score for a sample never takes it."""
    return scores.nan_to_num(-math.inf, -math.inf, -math.inf)


class Reader(nn.Module):
    """Scores a batch of inputs under some routes.

    :ivar classes: The class ids of each route, if its readings have classes.
    :ivar joins: Whether no subnetwork answers without its scores of the classes.
    :ivar reads_head: Whether its features come with the input of the base's head.
    """

    classes: list[list[int]] | None = None
    joins = reads_head = False

    def __init__(self, features: nn.Module, scorer: nn.Module):
        super().__init__()
        self.features, self.scorer = features.eval(), scorer.eval()

    def score(self, features: Sequence[Tensor]) -> Reading:
        """The reading of features that are known already."""
        return Reading(finite_scores(self.scorer(features)))

    def encode(self, x: Inputs) -> tuple[list[Tensor], Tensor | None]:
        """The features and any input of the head, in operations that can be traced."""
        return self.features(x), None

    @torch.no_grad()
    def encode_all(self, chunks: Iterable[Inputs]) -> tuple[list[Tensor], Any]:
        """Like :meth:`encode`, for the chunks of a batch, in full precision."""
        rows = []
        for x in chunks:
            with full_precision(batches.main_input(x).device):
                features, head_input = (
                    self.encode(x)
                    if self.reads_head
                    else (features_of(self.features, x), None)
                )
            rows.append([*features, head_input] if self.reads_head else features)
        blocks = [torch.cat(block) for block in zip(*rows, strict=True)]
        return (blocks[:-1], blocks[-1]) if self.reads_head else (blocks, None)

    def _read(self, x: Inputs) -> Reading:
        return self.score(features_of(self.features, x))

    @torch.no_grad()
    def read(self, x: Inputs) -> Reading:
        """Score a batch, in full precision and without gradients."""
        device = batches.main_input(x).device
        with full_precision(working_device(device, self.features)):
            return batches.map_tensors(lambda t: t.to(device), self._read(x))

    def familiarity(
        self, features: Sequence[Tensor], rate: float | None = None
    ) -> Tensor:
        """How usual each sample is for each route: 1 is typical, below 0 unknown.

        :param rate: The share of a route's own samples that is to fall below 0.
        """
        reason = "the model's router cannot tell unknown inputs"
        raise refusal("familiarity", reason, "train the tasks with router=True")
