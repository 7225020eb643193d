"""Joint training: one network that sees the data of all experiences at once."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset

from avalanche_isolation._errors import refusal
from avalanche_isolation.benchmarks.loading import batch_loader
from avalanche_isolation.training import loaders
from avalanche_isolation.training.baselines.fine_tuning import FineTuning
from avalanche_isolation.training.baselines.heads import TaskHeads
from avalanche_isolation.training.stock.experiences import collating


class _Union(ConcatDataset[Any]):
    def __init__(self, datasets: list[Any]):
        super().__init__(datasets)
        self.collate_fn = datasets[0].collate_fn


class Joint(FineTuning, stored_name="Joint"):
    """Train on all the experiences given to :meth:`train` at once, in mixed batches.

    It is no continual learner: it shows what one network of this size can hold. An
    epoch passes over every experience, so it takes as many steps as the other methods.
    Avalanche's callbacks and metrics see one experience, the last.
    """

    experience: Any
    _experiences: tuple[Any, ...] = ()
    _needs_whole_tasks = True

    def train(self, experiences: Any, eval_streams: Any = None, **kwargs: Any) -> Any:
        many = isinstance(experiences, Iterable)
        self._experiences = tuple(experiences if many else [experiences])
        try:
            return super().train(self._experiences[-1:], eval_streams, **kwargs)
        finally:
            self._experiences = ()

    def model_adaptation(self, model: nn.Module | None = None) -> nn.Module:
        if self.is_training and isinstance(self.model, TaskHeads):
            last = self.experience
            try:
                for experience in self._experiences:
                    self.experience = experience
                    super().model_adaptation(model)
            finally:
                self.experience = last
            by_column = not self.objective.targets_are_class_ids
            if by_column and len(set(self.model.widths.values())) > 1:
                reason = "its tasks have unequal numbers of outputs"
                remedy = "use Independent, as such targets cannot share a batch"
                raise refusal("joint training", reason, remedy)
        return super().model_adaptation(model)

    def make_train_dataloader(self, **kwargs: Any) -> None:
        union = _Union([experience.dataset.train() for experience in self._experiences])
        options = {"shuffle": True, **loaders.loader_options(kwargs)}
        self.dataloader = batch_loader(union, batch_size=self.train_mb_size, **options)
        self._collate_options = collating(options)

    def _logits(self) -> Tensor:
        if not (self.is_training and isinstance(self.model, TaskHeads)):
            return super()._logits()
        # The body gets the whole batch, since all tasks share BatchNorm's statistics.
        outputs = self.model.forward_all_tasks(self.mb_x)
        tasks, labels = self._batch_tasks(), self.mb_task_id
        self._whole_output = None
        # Picking from all heads' outputs needs no wait for the device.
        count = len(labels)
        rows = torch.arange(len(tasks) * count, device=labels.device).view(-1, count)
        joined = self.objective.join([outputs[task] for task in tasks], list(rows))
        own = torch.stack([labels == task for task in tasks])
        return joined[(rows * own).sum(0)]
