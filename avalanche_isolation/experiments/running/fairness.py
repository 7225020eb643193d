"""Giving any strategy the treatment that this package's strategies give themselves."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.training import DER, ER_ACE, MER
from avalanche.training.plugins import AGEMPlugin, MIRPlugin, ReplayPlugin
from avalanche.training.storage_policy import (
    ExperienceBalancedBuffer,
    ReservoirSamplingBuffer,
)
from avalanche.training.templates import SupervisedTemplate
from torch.utils.data import ConcatDataset, default_collate

from avalanche_isolation.engine.trainer import CALIBRATION_BATCHES
from avalanche_isolation.models import IsolatedModel
from avalanche_isolation.training import NormCalibrationPlugin


class _FreshOptimizer(SupervisedPlugin):
    def before_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        strategy.optimizer.state.clear()


class _RecentNorms(NormCalibrationPlugin):
    """For online streams: measures on the newest batches whenever ``train`` returns."""

    def __init__(self) -> None:
        super().__init__()
        self._recent: deque[Any] = deque(maxlen=CALIBRATION_BATCHES)

    def after_training_iteration(
        self, strategy: SupervisedTemplate, **kwargs: Any
    ) -> None:
        self._recent.append(strategy.mbatch)

    def after_training(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._measure(strategy, self._recent)


class _NormsWithReplay(NormCalibrationPlugin):
    """Adds the replayed samples that training saw beside its loader's batches.

    Statistics of the last experience alone would cost the earlier ones accuracy.
    """

    def after_training_epoch(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        last = strategy.clock.train_exp_epochs + 1 == strategy.train_epochs
        if last and isinstance(strategy, DER):
            # It stores its logits before any plugin hears that the experience is over.
            self.after_training_exp(strategy, **kwargs)

    def after_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        loader, memories = strategy.dataloader, list(filter(len, _replayed(strategy)))
        mixed = _mixed(loader, ConcatDataset(memories)) if memories else loader
        self._measure(strategy, mixed)


def _replayed(strategy: SupervisedTemplate) -> Iterator[Any]:
    if isinstance(strategy, MER):
        yield strategy.buffer.storage_policy.buffer
    for holder in (strategy, *strategy.plugins):
        if isinstance(holder, DER | ER_ACE | MIRPlugin):
            yield holder.storage_policy.buffer
        elif isinstance(holder, AGEMPlugin):
            yield from holder.buffers


def _mixed(loader: Any, memory: ConcatDataset[Any]) -> Iterator[list[torch.Tensor]]:
    for batch in loader:
        drawn = torch.randint(len(memory), (len(batch[0]),)).tolist()
        old = default_collate([list(memory[index])[: len(batch)] for index in drawn])
        yield [torch.cat(pair) for pair in zip(batch, old, strict=True)]


def treat_equally(strategy: SupervisedTemplate, online: bool = False) -> None:
    """Start each experience without momentum, and end it by measuring BatchNorm.

    :param online: Instead, measure BatchNorm before each evaluation, and let replay
        sample evenly. Its default gives each experience an equal share, which is none
        on a long stream.
    """
    plugins = strategy.plugins
    for plugin in (p for p in plugins if online and isinstance(p, ReplayPlugin)):
        if isinstance(plugin.storage_policy, ExperienceBalancedBuffer):
            plugin.storage_policy = ReservoirSamplingBuffer(plugin.mem_size)
    if any(isinstance(module, IsolatedModel) for module in strategy.model.modules()):
        return
    plugins.insert(0, _RecentNorms() if online else _FreshOptimizer())
    if not online and not any(isinstance(p, NormCalibrationPlugin) for p in plugins):
        # First, so that teachers and Fisher estimates get the new statistics.
        plugins.insert(0, _NormsWithReplay())
