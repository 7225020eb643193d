"""PackNet (Mallya and Lazebnik, CVPR 2018) on this package's core."""

from avalanche_isolation.reuse import ReuseAll
from avalanche_isolation.training.methods.fixed_rate import AtFixedRate


class IsolatedPackNet(AtFixedRate):
    """PackNet in which each task has its own norms, biases and head.

    A task reuses every frozen weight, and prunes the share ``rate`` of the free ones.
    The last ``post_prune_epochs`` of ``train_epochs`` follow the pruning.
    """

    _reuse = ReuseAll
