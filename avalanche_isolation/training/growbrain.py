"""GrowBrain (Jin et al., ICCV 2023), in a compact form of our own."""

from avalanche_isolation.reuse.hypernetwork import GeneratedGates
from avalanche_isolation.training.isolation.fixed_rate import AtFixedRate


class GrowBrain(AtFixedRate):
    """Frozen weights under gates from a hypernetwork, and pruning at ``rate``."""

    _reuse = GeneratedGates
