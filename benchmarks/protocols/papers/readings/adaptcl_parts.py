"""AdaptCL's thresholds by row, with a switch for each idea of its released code."""

from avalanche_isolation import AdaptCL
from avalanche_isolation.allocation.thresholds import RowThresholds, ThresholdPolicy


class _SwitchedGate(RowThresholds):
    def __init__(self, trial, alpha, fixed_pace, zeroing, regrowth):
        super().__init__(trial, alpha)
        self.fixed_pace, self.zeroing, self.regrowth = fixed_pace, zeroing, regrowth

    def start(self, layers):
        for layer in layers.values():
            layer.feedback = self.regrowth
        super().start(layers)

    def margin(self, layer):
        margin = super().margin(layer)
        return margin.detach() if self.fixed_pace else margin

    def step(self, layers, step):
        for layer in layers.values() if self.zeroing else ():
            layer.parameter.mul_(self.margin(layer) >= 0)
        super().step(layers, step)


class _Switched(ThresholdPolicy):
    def __init__(self, alpha, *switches):
        super().__init__(alpha)
        self.switches = switches

    def gate(self, trial):
        return _SwitchedGate(trial, self.alpha, *self.switches)


class SwitchedAdaptCL(AdaptCL):
    """With every switch off, the thresholds learn and pruned weights are only masked.

    :param fixed_pace: The task's loss sends no gradient through the mask.
    :param zeroing: Pruned weights are overwritten by 0 at every step.
    :param regrowth: Pruned weights get the gradient that they would have if kept.
    """

    def __init__(
        self, *, alpha, fixed_pace=False, zeroing=False, regrowth=False, **options
    ):
        super().__init__(**options)
        plugin = next(p for p in self.plugins if hasattr(p, "allocation"))
        policy = _Switched(alpha, fixed_pace, zeroing, regrowth)
        policy.sharing, plugin.allocation = plugin.allocation.sharing, policy
