"""Adding the router's score for each class to the subnetworks' own answers.

A subnetwork has seen only its own classes, and the router's statistics are coarse.
Where the router is in doubt, a few likely subnetworks run, and each class gets both
scores.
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

# At most three subnetworks run, and none that trails by odds of over 20 to 1.
_SHORTLIST, _LARGEST_LAG = 3, 3.0


class Blend(nn.Module):
    """Joins the answers of some subnetworks, in operations that can be exported.

    :param classes: The class ids of each subnetwork.
    :param known: Those of which its route has statistics.
    :param labels: Its task label. Only subnetworks of one label share their class ids.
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
    ):
        super().__init__()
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
        self.register_buffer("lacking", torch.bincount(self.ids) == 0)

    def rivals(self, scores: Tensor) -> Tensor:
        """``scores``, without the subnetworks that lack the best one's label."""
        kept = self.same_label.index_select(0, scores.argmax(1))
        return scores.masked_fill(~kept, -math.inf)

    def in_doubt(self, scores: Tensor) -> Tensor:
        """The samples for which no subnetwork answers alone."""
        return (scores > scores.amax(1, keepdim=True) - SURE).sum(1) > 1

    def shortlist(self, scores: Tensor) -> Tensor:
        """Which subnetworks run on each sample."""
        best = scores.topk(min(_SHORTLIST, len(self.sizes))).values
        return (scores >= best[:, -1:]) & (scores >= best[:, :1] - _LARGEST_LAG)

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
                within = torch.where(listed[:, place, None], own, within)
            out = scores[:, place, None] == -math.inf
            pairs.append((parts[place] + within).masked_fill(out, -math.inf))
        return pairs

    def by_class(self, pairs: Sequence[Tensor]) -> Tensor:
        """Log probabilities by class id. Subnetworks that share a class add theirs."""
        probabilities = torch.cat(list(pairs), 1).softmax(1)
        zeros = (0 * probabilities[:, :1]).repeat(1, self.union[-1] + 1)
        total = zeros.scatter_add(1, self.ids.expand_as(probabilities), probabilities)
        return (total + 1e-12).log().masked_fill(self.lacking, ABSENT)
