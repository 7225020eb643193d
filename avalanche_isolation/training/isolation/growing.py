"""Adding an experience to the subnetwork that has its task label."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch

from avalanche_isolation._errors import refusal
from avalanche_isolation.engine import growth
from avalanche_isolation.routing import ClassStatistics
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.randomness import seeded
from avalanche_isolation.training.isolation.epochs import EpochDriver
from avalanche_isolation.training.stock.experiences import labels_of


class GrowthDriver(EpochDriver):
    """Trains a label's first experience as usual. Later ones only add statistics."""

    grows = True

    def start(self) -> None:
        predictor = self.loop.engine.finished
        store, router = predictor.store, predictor.router
        if not (self.objective.exclusive_classes and growth.can_grow(store)):
            reason = (
                "it needs one class for each sample, and a head of one linear layer"
            )
            raise refusal("grow", reason, "leave it out")
        if not isinstance(router, ClassStatistics | None) or (
            router is not None and router.source == "inputs"
        ):
            reason = "it needs a router that reads the base, or none"
            raise refusal("grow", reason, "give router=True or router=False")
        own = store.labels.get(labels_of(self.strategy.experience)[0], [])
        self._index = next((i for i in reversed(own) if store.get(i).growth), None)
        if self._index is None:
            super().start()
        else:
            self.strategy.stop_training()

    def end_experience(self) -> None:
        engine, split, index = self.loop.engine, self.split, self._index
        parts = [split.own]  # The samples of the last part may test the head.
        if index is None:
            super().end_experience()
            index = max(engine.store.subnetworks)
            if engine.store.get(index).changes and len(split.own) > 1:
                parts = [split.own_rest, split.held_out]
        own, targets, eligible = engine.store.get(index), [], []

        def inputs() -> Iterator[Inputs]:
            for rows in parts:
                for x, y in self._plain_samples(split.subset(rows))():
                    targets.append(self.objective.classes(y).cpu())  # type: ignore[union-attr]
                    eligible.extend([rows is parts[-1]] * len(y))
                    yield x

        kind = own.route and own.route["kind"]
        with seeded("growth"):
            features = growth.read_features(engine.finished, index, kind, inputs())
        before = growth.Growth.empty(features)
        before = growth.Growth.from_stored(own.growth) if own.growth else before
        after, _ = before.added(features, torch.cat(targets), torch.tensor(eligible))
        names = {**(own.class_names or {}), **(self.class_names or {})} or None
        own = growth.grown(engine.store, replace(own, class_names=names), after, kind)
        engine.commit(engine.store.with_subnetwork(index, own))
