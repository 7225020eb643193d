"""Giving any strategy's BatchNorm the care that isolated tasks get."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from avalanche.benchmarks.scenarios.online import OnlineCLExperience
from avalanche.core import SupervisedPlugin
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from avalanche_isolation.engine.trainer import CALIBRATION_BATCHES
from avalanche_isolation.subnets.modules import averaging, running_norms
from avalanche_isolation.subnets.randomness import seeded


class NormCalibrationPlugin(SupervisedPlugin):
    """Measures running statistics on 16 training batches, under the final weights.

    The isolation methods do this for each task. After a short experience the running
    statistics still lag the weights, so a baseline without it scores far too low.
    Norms that the model keeps in evaluation mode stay as they are, and so do all on an
    online stream, whose experiences are too small to measure them.
    """

    def after_training_exp(
        self, strategy: SupervisedTemplate, **kwargs: object
    ) -> None:
        if not isinstance(strategy.experience, OnlineCLExperience):
            self._measure(strategy, strategy.dataloader)

    def _measure(self, strategy: SupervisedTemplate, batches: Iterable[Any]) -> None:
        norms, count = running_norms(strategy.model), 0
        with seeded("norms", strategy.clock.train_exp_counter), torch.no_grad():
            for batch in batches if norms else ():
                strategy.mbatch = batch
                strategy._unpack_minibatch()
                if len(strategy.mb_y) > 1:
                    count += 1
                    with averaging(norms, count):
                        strategy.forward()
                if count == CALIBRATION_BATCHES:
                    break


class SingleSamplePlugin(SupervisedPlugin):
    """Lets a batch of one sample train, where BatchNorm would raise an error.

    A norm that gets only one value for each channel uses its running statistics.
    """

    def __init__(self) -> None:
        super().__init__()
        self._hooks: list[RemovableHandle] = []
        self._switched: list[nn.Module] = []

    def before_training_iteration(
        self, strategy: SupervisedTemplate, **kwargs: object
    ) -> None:
        if len(strategy.mb_y) == 1:
            norms = running_norms(strategy.model)
            self._hooks += [n.register_forward_pre_hook(self._switch) for n in norms]

    def _switch(self, norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if norm.training and inputs[0].numel() == inputs[0].shape[1]:
            self._switched.append(norm.eval())

    def after_training_iteration(
        self, strategy: SupervisedTemplate, **kwargs: object
    ) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        while self._switched:
            self._switched.pop().train()
