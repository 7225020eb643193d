"""Helpful or Harmful (Jin and Kim, ECCV 2022)."""

from avalanche_isolation.reuse.fisher_vote import FisherVote
from avalanche_isolation.training.methods.fixed_rate import AtFixedRate


class H2(AtFixedRate):
    """Helpful or Harmful: a task reuses frozen weights of high Fisher information.

    The options are those of :class:`IsolatedPackNet`.
    """

    _reuse = FisherVote
