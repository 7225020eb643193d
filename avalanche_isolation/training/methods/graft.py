"""Graft: a pretrained network stays as it is, and each task keeps a small change."""

from __future__ import annotations

from avalanche_isolation.allocation import FrozenBase
from avalanche_isolation.reuse import Grafting
from avalanche_isolation.subnets.active.trial import TargetModules
from avalanche_isolation.training.isolation.growing import GrowthDriver
from avalanche_isolation.training.isolation.plugin import IsolationPlugin
from avalanche_isolation.training.isolation.strategy import IsolatingStrategy


class GraftPlugin(IsolationPlugin):
    """:class:`Graft` as a plugin, with the same options."""

    def __init__(
        self,
        *,
        budget: float = 0.015,
        target_modules: TargetModules = None,
        grow: bool = False,
    ):
        reuse = Grafting(budget, target_modules)
        super().__init__(reuse=reuse, allocation=FrozenBase(norms=True))
        if grow:
            self._epoch_driver = GrowthDriver


class Graft(IsolatingStrategy, plugin=GraftPlugin):
    """Each task learns a head, and which few weights of a pretrained network to hide.

    The network's weights, norms and biases never change. A task depends only on them,
    on its own data and on the seed, so the order of the tasks changes nothing.

    Graft sets its own learning rates and does not step ``optimizer``. ``train_epochs``
    is an upper limit, because a tenth of the samples is held out to choose the best
    epoch. The head is first fitted without training the network, and a task that this
    already solves is not trained at all.

    :param budget: The share of the weights that the hardest task may hide. Each costs
        about a byte. With 0, a task is only a closed-form head. For a task that
        generates, it is a share of at most 16 million weights.
    :param target_modules: The only layers whose weights are scored, as for
        :class:`~avalanche_isolation.training.LoRA`. Each score takes four bytes in
        training, and ``budget`` is then a share of these layers.
    :param grow: Keep one subnetwork for each task label. A later experience of a label
        takes one forward pass and adds to its class statistics, so many small ones give
        about what a large one would. That changes the label's answers, and the
        experience cannot be forgotten alone.
    """
