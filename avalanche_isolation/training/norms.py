"""Measuring BatchNorm's running statistics again when an experience ends."""

from __future__ import annotations

import torch
from avalanche.core import SupervisedPlugin
from avalanche.training.templates import SupervisedTemplate

from avalanche_isolation.subnets.modules import averaging, running_norms
from avalanche_isolation.subnets.randomness import seeded

_BATCHES = 16


class NormCalibrationPlugin(SupervisedPlugin):
    """Measures running statistics on 16 training batches, under the final weights.

    The isolation methods do this for each task. After a short experience the running
    statistics still lag the weights, so a baseline without it scores far too low.
    Norms that the model keeps in evaluation mode stay as they are.
    """

    def after_training_exp(
        self, strategy: SupervisedTemplate, **kwargs: object
    ) -> None:
        norms, count = running_norms(strategy.model), 0
        with seeded("norms", strategy.clock.train_exp_counter), torch.no_grad():
            for batch in strategy.dataloader if norms else ():
                strategy.mbatch = batch
                strategy._unpack_minibatch()
                if len(strategy.mb_y) > 1:
                    count += 1
                    with averaging(norms, count):
                        strategy.forward()
                if count == _BATCHES:
                    break
