"""A classifier on a frozen base that grows: one feature space, and statistics.

Its head, its route, its probabilities and its test for unknown inputs are computed
from a :class:`Growth`, and new samples only add to that. So many small steps give what
one large step would, and neither size nor speed depends on their number.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from avalanche_isolation._errors import refusal
from avalanche_isolation.engine.predictor import Predictor
from avalanche_isolation.reuse import class_head
from avalanche_isolation.routing import ClassStatistics
from avalanche_isolation.routing.base import Network, Route, features_of
from avalanche_isolation.routing.cosines import UsualCosines, left_out_cosines
from avalanche_isolation.routing.moments import Moments
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.head_search import find_head
from avalanche_isolation.subnets.layout import analyse
from avalanche_isolation.subnets.objectives import Classification
from avalanche_isolation.subnets.precision import all_finite, full_precision
from avalanche_isolation.subnets.randomness import seeded
from avalanche_isolation.subnets.store.copies import build_copy, shared_weights
from avalanche_isolation.subnets.store.sharing import SharedBase
from avalanche_isolation.subnets.store.subnetwork import Subnetwork
from avalanche_isolation.subnets.store.tasks import TaskStore

_ROUTE_RANKS = 0, 64  # A route pools its classes, and keeps half as many axes.
# A head gets surer as it grows, so older losses fade by this power.
_LOSS_FADING = 3


class Features(NamedTuple):
    """Some samples as a growing classifier sees them, on the CPU.

    :param head: What its head receives, scaled to a length of 1.
    :param lengths: What that length was.
    :param route: The router's features, if they are others.
    """

    head: Tensor
    lengths: Tensor
    route: Tensor | None

    def rows(self, rows: Tensor) -> Features:
        """Some of the samples."""
        return batches.map_tensors(lambda tensor: tensor[rows], self)

    @property
    def routed(self) -> Tensor:
        """What the router reads."""
        return self.head if self.route is None else self.route


class Tested(NamedTuple):
    """Answers of heads that had not seen the samples.

    :param rows: The samples that were tested.
    :param labels: The class that each got, and ``probabilities`` how sure that was.
    """

    rows: Tensor
    labels: Tensor
    probabilities: Tensor


def frozen_base(network: nn.Module, x: Inputs) -> Predictor:
    """A network as a base without tasks, which shares its tensors.

    :param x: Two samples or more.
    """
    head, calling = find_head(network, x, None)
    store = TaskStore.of_base(
        network, analyse(network, head, calling), SharedBase(norms=True)
    )
    return Predictor(store, ClassStatistics(), Classification())


def can_grow(store: TaskStore) -> bool:
    """Whether the network's output comes from one linear layer."""
    return store.layout.head.linear_layer(store.skeleton) is not None


@torch.no_grad()
def read_features(
    predictor: Predictor, index: int | None, kind: Any, data: Iterable[Inputs]
) -> Features:
    """Pass batches through a subnetwork, or through the plain base for ``None``.

    :param kind: That of the subnetwork's route, or ``None`` without a router.
    """
    store, received, routed = predictor.store, list[Tensor](), list[Tensor]()
    module = build_copy(store, index, shared_weights(store, index))
    layer = module.get_submodule(store.layout.head.paths[0])
    layer.register_forward_pre_hook(lambda _, x: received.append(x[0].float().cpu()))
    masked, reader = index is not None and bool(store.get(index).changes), None
    if kind and predictor.router and (masked or not ClassStatistics.reads_head(kind)):
        reader = predictor.router.features(kind, Network(store)).eval()
    device = next(module.parameters()).device
    for x in (batches.move(batch, device) for batch in data):
        with full_precision(device):
            batches.call(module, x, store.layout.calling.arguments)
        if reader is not None:
            routed.append(features_of(reader.to(device), x)[0].cpu())
    if not all_finite([head := torch.cat(received), *routed]):
        reason = "the network's features are NaN or infinite for some of them"
        raise refusal("inputs", reason, "check its weights and the inputs' scale")
    route = torch.cat(routed) if routed else None
    return Features(F.normalize(head), head.norm(dim=1), route)


@dataclass(frozen=True)
class Growth:
    """All that a growing classifier keeps of its samples.

    :param head: The moments of its head's features, and ``route`` those of the router's
        if they are others.
    :param length: The mean length of what the head receives.
    :param losses: Of the samples that were left out, for each scale of the outputs.
    :param usual: How near those were to the route's classes.
    :param temperature: That of the route, if it could be measured.
    :param tested: Each class's right answers and samples, in the newest step's test.
    """

    head: Moments
    route: Moments | None
    length: float
    losses: Tensor
    usual: UsualCosines
    temperature: float | None = None
    tested: Mapping[int, tuple[int, int]] = field(default_factory=dict)

    @classmethod
    def empty(cls, like: Features) -> Growth:
        """A classifier of such features that has seen no sample."""
        none, classes = torch.zeros(0), torch.zeros(0, dtype=torch.long)
        route = None if like.route is None else Moments.of(like.route[:0], classes)
        losses, usual = torch.zeros_like(class_head.SCALES), UsualCosines(none, none)
        return cls(Moments.of(like.head[:0], classes), route, 1.0, losses, usual)

    @property
    def routed(self) -> Moments:
        """The moments of what the router reads."""
        return self.head if self.route is None else self.route

    def added(
        self,
        features: Features,
        classes: Tensor,
        eligible: Tensor | None = None,
        test_all: bool = False,
    ) -> tuple[Growth, Tested]:
        """Learn samples, after testing on them by cross-validation.

        :param eligible: Those that may be tested, since no mask was trained on them.
        :param test_all: Do not stop once the estimates are good enough.
        """
        if eligible is None:
            eligible = torch.ones_like(classes, dtype=torch.bool)

        def head_with(rows: Any) -> Moments:
            new = Moments.of(features.head[rows], classes[rows])
            return class_head.compacted(self.head + new)

        with full_precision(torch.device("cpu")):
            head, route = head_with(slice(None)), self.route
            if route is not None:
                route += Moments.of(features.routed, classes)
                route = route.compact(*_ROUTE_RANKS)
            folds = class_head.folds(classes, eligible, test_all)
            rows, outputs = class_head.cross_validated(
                features.head, classes, folds, head_with, head.classes
            )
            cosines = left_out_cosines(route or head, features.routed, classes)
            temperature = self._temperature(features.routed, classes)
        # Evidence fades as the classifier that it was measured on is outgrown.
        fading = self.head.count / head.count
        places = torch.searchsorted(head.classes, classes[rows])
        losses = fading**_LOSS_FADING * self.losses + class_head.scale_losses(
            outputs, places
        )
        length = fading * self.length + (1 - fading) * float(features.lengths.mean())
        usual = self.usual.added(cosines, fading)
        sure, said = (outputs * class_head.best_scale(losses)).softmax(1).max(1)
        totals = Counter(classes[rows].tolist())
        right = Counter(classes[rows][said == places].tolist())
        tested = {label: (right[label], totals[label]) for label in sorted(totals)}
        grown = Growth(head, route, length, losses, usual, temperature, tested)
        return grown, Tested(rows, head.classes[said], sure)

    def _temperature(self, features: Tensor, classes: Tensor) -> float | None:
        seen, held = self._but_a_fold(features, classes)
        with seeded("route"):
            found = ClassStatistics.temperature(seen, features[held], classes[held])
        return found or self.temperature

    def _but_a_fold(self, features: Tensor, classes: Tensor) -> tuple[Moments, Tensor]:
        """The route's moments with most of some samples, and the others."""
        held = next(class_head.folds(classes, classes >= 0))
        return self.routed + Moments.of(features[~held], classes[~held]), held

    def unseen_route(
        self, features: Features, classes: Tensor, kind: Any
    ) -> tuple[Route | None, Tensor]:
        """A route with most of some samples, and the features of the others."""
        seen, held = self._but_a_fold(features.routed, classes)
        if not seen.count:
            return None, features.routed[:0]
        with seeded("route"):
            route = ClassStatistics.route_of(kind, seen, self.usual, self.temperature)
        return route, features.routed[held]

    def without_route(self) -> Growth:
        """The statistics of the head alone."""
        return replace(self, route=None)

    def without(self, features: Features, classes: Tensor) -> Growth:
        """Take out samples that were learned with these classes."""
        head = self.head - Moments.of(features.head, classes)
        route = self.route and self.route - Moments.of(features.routed, classes)
        grown = replace(self, head=head, route=route)
        return grown if head.count else Growth.empty(features)

    def renumbered(self, ids: Mapping[int, int]) -> Growth:
        """Give the classes other ids. Equal ids join, and a class without one goes."""
        head, route = (
            self.head.renumbered(ids),
            self.route and self.route.renumbered(ids),
        )
        return replace(self, head=head, route=route, tested={})._compacted()

    def joined(self, other: Growth) -> Growth:
        """The classifier of both one's samples, which must differ."""
        head = self.head + other.head
        share = self.head.count / head.count
        return Growth(
            head,
            self.route and self.route + other.routed,
            share * self.length + (1 - share) * other.length,
            self.losses + other.losses,
            self.usual.joined(other.usual),
            self.temperature or other.temperature,
        )._compacted()

    def _compacted(self) -> Growth:
        route = self.route and self.route.compact(*_ROUTE_RANKS)
        return replace(self, head=class_head.compacted(self.head), route=route)

    def stored(self) -> dict[str, Any]:
        """As plain data and tensors."""
        return {
            "head": self.head.stored(),
            "route": self.route and self.route.stored(),
            "length": self.length,
            "losses": self.losses,
            "usual": {"values": self.usual.values, "weights": self.usual.weights},
            "temperature": self.temperature,
            "tested": dict(self.tested),
        }

    @classmethod
    def from_stored(cls, saved: Mapping[str, Any]) -> Growth:
        """Undo :meth:`stored`."""
        return cls(
            Moments.from_stored(saved["head"]),
            saved["route"] and Moments.from_stored(saved["route"]),
            saved["length"],
            saved["losses"],
            UsualCosines(saved["usual"]["values"], saved["usual"]["weights"]),
            saved["temperature"],
            saved["tested"],
        )


def plain_subnetwork(store: TaskStore, label: int) -> Subnetwork:
    """A subnetwork that is the unchanged base, and has no head yet."""
    return Subnetwork(label, (), {}, {}, {}, {}, store.ledger.size)


def grown(store: TaskStore, own: Subnetwork, growth: Growth, kind: Any) -> Subnetwork:
    """A subnetwork with the head and the route that follow from ``growth``.

    :param kind: That of its route, or ``None`` without a router.
    """
    head, classes = store.layout.head, growth.head.classes
    with full_precision(torch.device("cpu")), seeded("route"):
        rows = class_head.fit_weights(growth.head) * class_head.best_scale(
            growth.losses
        )
        route = kind and ClassStatistics.route_of(
            kind, growth.routed, growth.usual, growth.temperature
        )
    biased, private = len(head.axes) > 1, {}
    fitted = class_head.in_layer(rows, growth.head.means.mean(0), growth.length, biased)
    for name in head.axes:
        like = store.initial[name]
        own_rows = fitted[0] if like.dim() == 2 else fitted[1]
        tensor = own_rows.new_zeros(int(classes[-1]) + 1, *own_rows.shape[1:])
        tensor = tensor.index_copy(0, classes, own_rows).to(like)
        private[name] = store.sharing.compact(
            head.stored(name, tensor, classes.tolist())
        )
    return replace(
        own,
        classes=tuple(classes.tolist()),
        private={**own.private, **private},
        route=route,
        growth=growth.stored(),
    )
