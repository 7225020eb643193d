"""GrowBrain (Jin et al., ICCV 2023), in a compact form of our own."""

from avalanche_isolation.reuse.hypernetwork import GeneratedGates
from avalanche_isolation.training.methods.fixed_rate import AtFixedRate


class GrowBrain(AtFixedRate):
    """GrowBrain: a hypernetwork learns how much of each frozen weight a task reuses.

    The options are those of :class:`IsolatedPackNet`.
    """

    _reuse = GeneratedGates
