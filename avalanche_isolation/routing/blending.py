"""Adding the router's score for each class to the subnetworks' own answers.

A subnetwork has seen only its own classes, and the router's statistics are coarse.
So the likeliest subnetworks run, and each class gets both scores. A subnetwork on a
frozen base needs no such help, and gets it only where the router is in doubt.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from avalanche_isolation.subnets.heads import ABSENT

#: A subnetwork answers alone if its log score leads by this: odds of 1,000 to 1.
SURE = 7.0

#: The most subnetworks that run, and the most by which one's log score may trail. A
#: route stores them. On validation images, the longer list of a route that has none
#: doubles the time, and gains about 0.2 points.
SHORTLIST, LONGER_LIST = (2, 0.5), (3, 3.0)
_LEAST_ERROR = 0.01  # A few hundred samples cannot show a smaller one.
_LEAST_PROBABILITY = 1e-30  # Keeps a logarithm and its gradient finite.


def trust_in(error: float, routers_error: float) -> float:
    """The weight of a subnetwork's answer. A poor one would spoil a good router's.

    :param error: On its own training samples, so only a clear deficit lowers it.
    :param routers_error: On samples that it has not seen.
    """
    return min((routers_error + _LEAST_ERROR) / (error + _LEAST_ERROR), 1.0) ** 2


class Blend(nn.Module):
    """Joins the answers of some subnetworks, in operations that can be exported.

    :param classes: The class ids of each subnetwork.
    :param known: Those of which its route has statistics.
    :param labels: Its task label. Only subnetworks of one label share their class ids.
    :param trust: The weight of each one's answer, from :func:`trust_in`. With it, none
        answers alone, however sure the router is.
    """

    same_label: Tensor
    columns: Tensor
    shares: Tensor
    ids: Tensor
    lacking: Tensor

    def __init__(
        self,
        classes: Sequence[Sequence[int]],
        known: Sequence[Sequence[int]],
        labels: Sequence[int],
        trust: Sequence[float] | None = None,
        shortlist: tuple[int, float] = SHORTLIST,
    ):
        super().__init__()
        self.most, self.lag = shortlist
        self.always, self.trust = bool(trust), list(trust or [1.0] * len(classes))
        self.classes = [list(own) for own in classes]
        self.sizes = [len(own) for own in classes]
        self.union = tuple(sorted({c for own in classes for c in own}))
        pairs = [(place, c) for place, own in enumerate(known) for c in own]
        found = dict(zip(pairs, itertools.count()))
        # A class that is too rare for the route gets its task's mean likelihood.
        columns = [
            found.get((place, c), len(pairs) + place)
            for place, own in enumerate(classes)
            for c in own
        ]
        self.register_buffer("columns", torch.tensor(columns))
        self.register_buffer("shares", torch.tensor(self.sizes).log())
        ids = torch.tensor(labels)
        self.register_buffer("same_label", ids[:, None] == ids)
        self.register_buffer("ids", torch.tensor([c for own in classes for c in own]))
        has = torch.zeros(len(classes), self.union[-1] + 1)
        for place, own in enumerate(self.classes):
            has[place, own] = 1
        self.register_buffer("lacking", self.same_label.to(has) @ has == 0)

    def rivals(self, scores: Tensor) -> Tensor:
        """``scores``, without the subnetworks that lack the best one's label."""
        kept = self.same_label.index_select(0, scores.argmax(1))
        return scores.masked_fill(~kept, -math.inf)

    def in_doubt(self, scores: Tensor) -> Tensor:
        """The samples for which no subnetwork answers alone."""
        near = (scores > scores.amax(1, keepdim=True) - SURE).sum(1)
        return near > (0 if self.always else 1)

    def shortlist(self, scores: Tensor) -> Tensor:
        """Which subnetworks run on each sample."""
        best = scores.topk(min(self.most, len(self.sizes))).values
        return (scores >= best[:, -1:]) & (scores >= best[:, :1] - self.lag)

    def pairs(
        self, scores: Tensor, class_scores: Tensor, logits: Sequence[Tensor | None]
    ) -> list[Tensor]:
        """The log score of each subnetwork's classes, up to a constant for each sample.

        :param logits: Each subnetwork's output, if it is on any sample's shortlist.
        """
        listed, pairs = self.shortlist(scores), []
        known = torch.cat([class_scores, scores - self.shares], 1)
        parts = (
            known.index_select(1, self.columns).clamp(min=-1e30).split(self.sizes, 1)
        )
        for place, output in enumerate(logits):
            within = parts[place].log_softmax(1)  # It stands in where nothing ran.
            if output is not None:
                own = output[:, self.classes[place]].float().log_softmax(1)
                own = self.trust[place] * own + (1 - self.trust[place]) * within
                within = torch.where(listed[:, place, None], own, within)
            out = scores[:, place, None] == -math.inf
            pairs.append((parts[place] + within).masked_fill(out, -math.inf))
        return pairs

    def by_class(self, scores: Tensor, pairs: Sequence[Tensor]) -> Tensor:
        """Log probabilities by class id. Subnetworks that share a class add theirs."""
        probabilities = torch.cat(list(pairs), 1).softmax(1)
        zeros = (0 * probabilities[:, :1]).repeat(1, self.union[-1] + 1)
        total = zeros.scatter_add(1, self.ids.expand_as(probabilities), probabilities)
        lacking = self.lacking.index_select(0, scores.argmax(1))
        return (total + _LEAST_PROBABILITY).log().masked_fill(lacking, ABSENT)
