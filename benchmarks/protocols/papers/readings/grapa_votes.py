"""GRAPA's vote under other readings of when and where the stored gradient is taken."""

import torch

from avalanche_isolation import GRAPA
from avalanche_isolation.allocation import FixedRate
from avalanche_isolation.reuse import GradientVote, ReuseAll, ReuseNone
from avalanche_isolation.subnets import Gate


class _Sums(Gate):
    """Adds up the training gradients of each epoch before pruning."""

    def __init__(self):
        super().__init__()
        self.epochs = [{}]

    def step(self, layers, step):
        for name, layer in layers.items():
            self.epochs[-1][name] = self.epochs[-1].get(name, 0) + layer.parameter.grad

    def end_epoch(self, layers, trial):
        self.epochs.append({})


class DuringTraining(GradientVote):
    """Stores the gradient of some of the epochs before pruning."""

    def __init__(self, which):
        super().__init__()
        self.which = which

    def gate(self, trial):
        self.sums = _Sums()
        return self.sums

    def finish(self, trial):
        epochs = [sums for sums in self.sums.epochs if sums][self.which]
        self._gradients = {
            name: sum(sums[name] for sums in epochs).where(
                layer.keep & layer.free, self._stored_gradient(layer)
            )
            for name, layer in trial.layers.items()
        }


class WholeLayers(GradientVote):
    """Takes each cosine over the whole layer, and not over what the older task owns."""

    def _cosines(self, layer, gradient, owners):
        old = self._gradients[layer.name].flatten(1)
        return torch.cosine_similarity(old, gradient.flatten()[None], eps=1e-30)

    def finish(self, trial):
        self._gradients = {
            name: torch.cat([self._gradients.get(name, new[None][:0]), new[None]])
            for name, new in trial.gradients().items()
        }


_READINGS = {
    "when the task ends": GradientVote,
    "in the first epoch": lambda: DuringTraining(slice(1)),
    "just before pruning": lambda: DuringTraining(slice(-1, None)),
    "on whole layers": WholeLayers,
    "no vote: reuse all": ReuseAll,
    "no vote: reuse none": ReuseNone,
}


def grapa(*, gradient, **options):
    """GRAPA with one reading of its vote. A fixed rate keeps the search's noise out."""
    return GRAPA(reuse=_READINGS[gradient](), allocation=FixedRate(), **options)
