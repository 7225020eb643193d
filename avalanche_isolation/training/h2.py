"""Helpful or Harmful (Jin and Kim, ECCV 2022)."""

from avalanche_isolation.reuse.fisher_vote import FisherVote
from avalanche_isolation.training.isolation.fixed_rate import AtFixedRate


class H2(AtFixedRate):
    """Helpful or Harmful: reuse by a Fisher vote, prune at ``rate``."""

    _reuse = FisherVote
