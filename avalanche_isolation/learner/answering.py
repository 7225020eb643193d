"""A model folder's tasks by name, ready to answer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from avalanche_isolation._errors import refusal
from avalanche_isolation.engine.predictor import Predictions, Predictor, TaskChoice
from avalanche_isolation.routing import ClassStatistics
from avalanche_isolation.subnets.batches import Inputs


class Answerer:
    """Some tasks of a model, with the names of them and of their classes.

    :param subnetworks: The ids of each task's subnetworks in ``predictor``.
    :ivar classes: The name of each output of each task.
    :ivar knows_unknown: Whether the router can tell inputs that are unlike every task.
    """

    def __init__(
        self,
        predictor: Predictor,
        subnetworks: Mapping[str, Sequence[int]],
        device: str = "cpu",
    ):
        store = predictor.store.converted(lambda tensor: tensor.to(device))
        self.predictor, self.subnetworks = predictor.with_store(store), subnetworks
        self.names, ids = list(subnetworks), list(subnetworks.values())
        named = [[store.get(index).class_names or {} for index in own] for own in ids]
        self.classes = [
            dict(sorted(c for p in own for c in p.items())) for own in named
        ]
        if store.sharing.shared_head:
            ids = [predictor.among()] * len(ids)
        self.choice = TaskChoice(ids, self.classes).to(device)
        self.routes = predictor.routes
        self.knows_unknown = self.routes and isinstance(
            predictor.router, ClassStatistics
        )

    def check_routes(self) -> None:
        """Refuse to choose among several subnetworks without a router."""
        if len(self.choice.among) > 1 and not self.routes:
            reason = "it was trained without a router, so it cannot choose a task"
            raise refusal("model", reason, "pass task=")

    def __call__(self, x: Inputs, unknown: bool = False) -> Predictions:
        """Answer a batch of any size.

        :param unknown: Also give each sample's familiarity, if the router can tell.
        """
        self.check_routes()
        return self.predictor.predict(x, self.choice, unknown and self.knows_unknown)
