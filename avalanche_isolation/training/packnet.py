"""PackNet (Mallya and Lazebnik, CVPR 2018) on this package's core."""

from avalanche_isolation.reuse import ReuseAll
from avalanche_isolation.training.isolation.fixed_rate import AtFixedRate


class IsolatedPackNet(AtFixedRate):
    """PackNet with private norms, biases and heads: reuse all, prune at ``rate``."""

    _reuse = ReuseAll
