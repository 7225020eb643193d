"""Fitting an experience's route, and warning when it cannot be told from another."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avalanche_isolation._errors import refusal
from avalanche_isolation.engine.ranks import Ranks
from avalanche_isolation.routing.base import (
    Network,
    Route,
    Router,
    features_of,
    usable_rows,
    working_device,
)
from avalanche_isolation.routing.blending import SHORTLIST, trust_in
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.active.setup import Batch, Batches, TrainingSetup
from avalanche_isolation.subnets.active.task import ActiveTask
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.objectives import Objective
from avalanche_isolation.subnets.precision import all_finite, full_precision
from avalanche_isolation.subnets.store.tasks import TaskStore

_LEAST_CHECKED, _MOST_CHECKED = 16, 256  # A quarter of the samples, within these.
_RIVALS = 16  # Only the newest are checked, so that a task's time does not grow.
_CONFUSED = 0.3  # Two equal distributions each take about half of the samples.
# A cheaper router must give the first task at most this share of the second's samples,
# which it takes so many of both to show.
_TOLERATED, _LEAST_TO_CHOOSE = 0.01, 256
_ENOUGH_OF_A_CLASS = 16  # For its mean, past the samples that a route reads anyway.
_WORSE = 0.7  # A rival below this share of the task's score answers differently.


class RouteSamples(NamedTuple):
    """The features and classes that a route was fitted to, on the CPU."""

    features: list[Tensor]
    classes: Tensor | None

    def rows(self, rows: Tensor | slice) -> RouteSamples:
        """Some of the samples."""
        classes = None if self.classes is None else self.classes[rows]
        return RouteSamples([block[rows] for block in self.features], classes)


def enough(data: Iterable[Batch], count: int) -> Iterator[Batch]:
    """Enough batches for ``count`` samples, or all of them."""
    for x, y in data:
        yield x, y
        if (count := count - len(y)) <= 0:
            break


def _of_rare_classes(
    data: Iterable[Batch], objective: Objective, expected: Sequence[int], seen: Any
) -> Iterator[Batch]:
    """The inputs and classes that are needed until every class has enough samples."""
    counts = torch.cat(seen).bincount(minlength=max(expected) + 1)
    later, ids = iter(data), list(expected)
    while counts[ids].min() < _ENOUGH_OF_A_CLASS and (batch := next(later, None)):
        own: Any = objective.classes(batch[1])
        if len(rows := (counts[own] < _ENOUGH_OF_A_CLASS).nonzero()[:, 0]):
            counts += own[rows].bincount(minlength=len(counts))
            yield batches.select(batch[0], rows), own[rows]


def input_kind(router: Router, store: TaskStore, x: Inputs) -> Any:
    """The kind of the earlier tasks' inputs, or else that of ``x``."""
    routes = (s.route for s in store.subnetworks.values() if s.route is not None)
    route = next(routes, None)
    return router.describe(x, Network(store)) if route is None else route["kind"]


def _fitted(router: Router, kind: Any, samples: RouteSamples) -> Route:
    with full_precision(torch.device("cpu")):
        fit = router.fit(*samples, kind)
    blocks = batches.map_tensors(Tensor.cpu, fit)
    return {"kind": kind, "blocks": blocks, "shortlist": list(SHORTLIST)}


def fit_route(
    router: Router,
    store: TaskStore,
    data: Iterable[Batch],
    objective: Objective,
    kind: Any = None,
    expected: Sequence[int] = (),
) -> tuple[Route, RouteSamples]:
    """Fit a route to one experience, without the samples that would ruin it.

    :param expected: Its classes. The data is read on for those that are still rare.
    """
    first = next(later := iter(data))
    kind, parts, classes = kind or input_kind(router, store, first[0]), [], []
    features = router.features(kind, Network(store)).eval()
    features.to(working_device(first[1].device, features))
    for x, y in enough(itertools.chain([first], later), router.samples(kind)):
        parts.append(features_of(features, x))
        classes.append(objective.classes(y))
    if expected and classes[0] is not None:
        for x, own in _of_rare_classes(later, objective, expected, classes):
            parts.append(features_of(features, x))
            classes.append(own)
    blocks = [torch.cat(block).cpu() for block in zip(*parts, strict=True)]
    known = None if classes[0] is None else torch.cat(classes).cpu()  # type: ignore[arg-type]
    samples = RouteSamples(blocks, known).rows(usable_rows(blocks))
    route = _fitted(router, kind, samples) if len(samples.features[0]) else None
    if route is None or not all_finite(batches.tensors_in(route)):
        reason = "the inputs' features are NaN, infinite or huge"
        raise refusal("router", reason, "scale the inputs, or give router=False")
    return route, samples


def fit_new_route(
    router: Router,
    store: TaskStore,
    data: Batches,
    objective: Objective,
    classes: Sequence[int],
) -> tuple[Route, RouteSamples]:
    """Fit a route. A first task also fits a cheaper one, while it has its samples."""
    route, samples = fit_route(router, store, data(), objective, None, classes)
    chooses = not store.subnetworks and len(samples.features[0]) >= _LEAST_TO_CHOOSE
    if chooses and (kind := router.cheaper(route["kind"], Network(store))):
        cheaper, _ = fit_route(router, store, data(), objective, kind, classes)
        route = {**route, "cheaper": cheaper}
    return route, samples


@torch.no_grad()
def with_trust(
    router: Router, store: TaskStore, score: Callable[[int], float]
) -> TaskStore:
    """The store in which the newest route knows how far to trust its subnetwork.

    :param score: Gives a subnetwork's accuracy on the newest one's samples.
    """
    own = store.subnetworks[index := max(store.subnetworks)]
    route = own.route
    if not (route and router.joins(route["kind"]) and "error" in route["blocks"]):
        return store
    trust = trust_in(1 - score(index), route["blocks"]["error"])
    return store.with_subnetwork(index, replace(own, route={**route, "trust": trust}))


def choose_first_route(
    router: Router, task: ActiveTask, setup: TrainingSetup, ranks: Ranks
) -> TaskStore:
    """The store in which the first task keeps one route, chosen on ``task``'s data.

    Tasks of one label cannot answer without the router, so they keep the better one.
    """
    store = task.store
    (index, first), *others = store.subnetworks.items()
    route = dict(first.route or {})
    if (cheaper := route.pop("cheaper", None)) is None:
        return store
    if not others and task.label != first.label:
        data, objective = setup.plain(), setup.objective
        _, samples = fit_route(router, store, data, objective, cheaper["kind"])
        shown = len(samples.features[0]) >= _LEAST_TO_CHOOSE
        apart = shown and bool(_taken(router, store, [cheaper], samples) <= _TOLERATED)
        route = cheaper if ranks.agreed(apart) else route
    return store.with_subnetwork(index, replace(first, route=route))


@torch.no_grad()
def _taken(
    router: Router, store: TaskStore, rivals: Sequence[Any], samples: RouteSamples
) -> Tensor:
    """The share of a task's unseen samples that each of the routes ``rivals`` takes."""
    count = min(_MOST_CHECKED, len(samples.features[0]) // 4)
    unbiased = _fitted(router, rivals[0]["kind"], samples.rows(slice(count, None)))
    with full_precision(torch.device("cpu")):
        reader = router.reader([*rivals, unbiased], Network(store))
        scores = reader.score(samples.rows(slice(count)).features).tasks
    return (scores[:, :-1] > scores[:, -1:]).float().mean(0)


@torch.no_grad()
def warn_if_confused(
    router: Router,
    store: TaskStore,
    samples: RouteSamples,
    score: Callable[[int], float],
) -> None:
    """Warn if an older subnetwork takes many of the newest one's samples, and is worse.

    A task that merely comes back is no fault.

    :param score: Gives a subnetwork's score on the newest one's samples.
    """
    *older, index = list(store.subnetworks)[-_RIVALS - 1 :]
    if not older or len(samples.features[0]) // 4 < _LEAST_CHECKED:
        return
    shares = _taken(router, store, [store.get(i).route for i in older], samples)
    rival, share = older[int(shares.argmax())], float(shares.max())
    if share >= _CONFUSED and score(rival) < _WORSE * score(index):
        warnings.warn(
            f"The inputs of subnetwork {index} look like those of subnetwork {rival}, "
            f"which would take {share:.0%} of them and answers them differently. "
            "Routing cannot tell the two apart: predict with task labels.",
            stacklevel=2,
        )
