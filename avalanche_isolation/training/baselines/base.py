"""What all the baselines share: batches, the loss, checks and checkpoints."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from avalanche.benchmarks.scenarios.online import OnlineCLExperience
from avalanche.core import BasePlugin
from avalanche.models.utils import is_multi_task_module
from avalanche.training.supervised import Naive
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import Required

from avalanche_isolation._errors import raise_any, refusal
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.head_search import HeadPaths
from avalanche_isolation.subnets.heads import width_of
from avalanche_isolation.subnets.modules import running_norms
from avalanche_isolation.subnets.objectives import Objective, as_objective
from avalanche_isolation.subnets.precision import all_finite
from avalanche_isolation.training.baselines import checkpoints
from avalanche_isolation.training.baselines.heads import TaskHeads
from avalanche_isolation.training.baselines.per_task import PerTask
from avalanche_isolation.training.loop import BaseLoop
from avalanche_isolation.training.norms import NormCalibrationPlugin, SingleSamplePlugin
from avalanche_isolation.training.signatures import LoopOptions
from avalanche_isolation.training.stock import metrics
from avalanche_isolation.training.stock.experiences import (
    collating,
    labels_of,
    position,
    prepared_targets,
)


class BaselineOptions(LoopOptions, total=False):
    """The arguments of :class:`Baseline`, for ``Unpack``."""

    model: Required[nn.Module]
    optimizer: Required[Optimizer]
    head: HeadPaths
    objective: str | Objective | None
    train_epochs: int
    plugins: Sequence[Any] | None


class Baseline(BaseLoop, Naive):
    """Avalanche's ``Naive``, loading and optimizing as the isolation methods do.

    :param model: A plain network.
    :param optimizer: Any optimizer over the network's parameters.
    :param head: The path of the output layer, if it is not found by itself.
    :param objective: ``"classification"`` (the default), ``"multilabel"``,
        ``"regression"``, ``"segmentation"``, ``"generation"``, ``"tagging"``, or an
        :class:`~avalanche_isolation.subnets.Objective`.
    :param criterion: The loss; by default the objective's, such as cross-entropy.
    :param plugins: They run before the method's own. The list is not changed.
    """

    _needs_whole_tasks = False
    _stored_name = "Baseline"  # In files. A user's class is stored under its own name.

    def __init_subclass__(cls, stored_name: str | None = None, **kwargs: Any):
        super().__init_subclass__(**kwargs)
        cls._stored_name = stored_name or cls.__name__

    def __init__(
        self,
        *,
        model: nn.Module,
        optimizer: Optimizer,
        head: HeadPaths = None,
        objective: str | Objective | None = None,
        criterion: Any = None,
        plugins: Sequence[Any] | None = None,
        **kwargs: Any,
    ):
        objective = model.objective if isinstance(model, PerTask) else objective
        self.objective = as_objective(objective or "classification")
        raise_any(self.objective.network_problems(model))
        if self.objective.generates:  # Logits over a vocabulary are large.
            kwargs.setdefault("eval_mb_size", None)
        self._network, self._head_paths = model, head
        model = self._model_for(model)
        # A single head under the user's own loss may have any targets.
        own_loss = objective is None and criterion is not None
        self._any_targets = own_loss and not isinstance(model, PerTask)
        self._collate_options: dict[str, Any] = {}
        self._whole_output: Any = None
        super().__init__(
            model=model,
            optimizer=optimizer,
            criterion=self.objective.criterion() if criterion is None else criterion,
            # First, so that LwF's teacher and EWC's estimate get the new statistics.
            plugins=[NormCalibrationPlugin(), SingleSamplePlugin(), *(plugins or ())],
            **kwargs,
        )
        metrics.suit_objective(self, self.objective)

    def _model_for(self, network: nn.Module) -> nn.Module:
        """The model that trains ``network``, with what the method adds to it."""
        return network

    @property
    def told_experience(self) -> bool:
        """Whether a test sample comes with its experience, on any kind of stream."""
        return isinstance(self.model, PerTask) and self.model.by_experience

    def _before_training_exp(self, **kwargs: Any) -> None:
        if self._needs_whole_tasks and isinstance(self.experience, OnlineCLExperience):
            reason = f"it is online, and {type(self).__name__} needs whole tasks"
            remedy = "use FineTuning or GRAPAPlus, or train on whole experiences"
            raise refusal("experience", reason, remedy)
        super()._before_training_exp(**kwargs)

    def _loader(self, size: int, options: dict[str, Any]) -> Any:
        self._collate_options = collating(options)
        return super()._loader(size, options)

    def model_adaptation(self, model: nn.Module | None = None) -> nn.Module:
        if not isinstance(self.model, PerTask):
            return super().model_adaptation(model)
        self.model._collate_options = self._collate_options
        try:
            return super().model_adaptation(model)
        finally:
            self.model._collate_options = {}  # The user's function may not pickle.

    def _to_device(self) -> None:
        if not self._any_targets:
            x, y, *rest = self.mbatch
            raise_any(self.objective.batch_problems(self._network, x))
            self.mbatch = [x, prepared_targets(y, self.objective), *rest]
        super()._to_device()

    def _batch_tasks(self) -> list[int]:
        """The tasks whose heads or networks the present batch needs."""
        if self.told_experience:
            return [position(self.experience)]
        if len(self.mbatch) < 3:
            return labels_of(self.experience)[:1]
        return self.mb_task_id.unique().tolist()

    def _task_output(self, task: int) -> Any:
        if self.objective.per_token and task not in self.model.widths:
            y = self.mb_y  # Only the targets tell the shape of an unknown task's zeros.
            return y.new_zeros(*y.shape, int(y.max()) + 1).float()
        return self.model(self.mb_x, task, _whole=True)

    def _logits(self) -> Tensor:
        if isinstance(self.model, PerTask) and len(tasks := self._batch_tasks()) == 1:
            self._whole_output = self._task_output(tasks[0])
        elif is_multi_task_module(self.model):
            self._whole_output = self.model(self.mb_x, self.mb_task_id)
        else:
            self._whole_output = batches.call(self.model, self.mb_x)
        return batches.main_output(self._whole_output)

    def criterion(self) -> Tensor:
        if isinstance(self._criterion, BasePlugin):  # It masks by class id itself.
            return super().criterion()
        output = self.mb_output  # A plugin may have edited it.
        columns = tuple(range(width_of(output, self.objective.axis)))
        if not isinstance(self._whole_output, Tensor | None):
            whole = batches.with_main_output(self._whole_output, output)
            output = batches.floats_as(whole, output.dtype)
        objective = Objective() if self._any_targets else self.objective
        return objective.loss(self._criterion, output, self.mb_y, columns)

    def _after_training_epoch(self, **kwargs: Any) -> None:
        groups = self.optimizer.param_groups
        trained = [p for g in groups for p in g["params"] if p.grad is not None]
        statistics = [b for norm in running_norms(self.model) for b in norm.buffers()]
        if not all_finite([self.loss, *trained, *statistics]):
            rates = ", ".join(f"{float(group['lr']):g}" for group in groups)
            raise refusal(
                "the method diverged",
                "its loss, a weight or a norm's statistic is NaN or infinite in "
                f"experience {self.clock.train_exp_counter}",
                f"lower lr ({rates}) or the weight of the method's penalty, and check "
                "the inputs for NaN and huge values",
            )
        super()._after_training_epoch(**kwargs)

    def make_optimizer(self, **kwargs: Any) -> None:
        if isinstance(self.model, TaskHeads):
            self.model._add_heads_to(self.optimizer)
        super().make_optimizer(**kwargs)

    def check_model_and_optimizer(self, **kwargs: Any) -> None:
        # Momentum left by one task would only disturb the next.
        fresh = not isinstance(self.experience, OnlineCLExperience)
        super().check_model_and_optimizer(**{"reset_optimizer_state": fresh, **kwargs})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write, between experiences, what :meth:`restore` needs to carry on."""
        checkpoints.save(path, self)

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Continue from a file of :meth:`save`, in a new strategy built alike.

        A run of 0.2.0 on a text backbone brings back transformers' own classifier, with
        all its parameters in the optimizer's first group.
        """
        checkpoints.restore(path, self)

    def _extra_state(self) -> dict[str, Tensor]:
        """Return what the method keeps outside the model."""
        return {}

    def _load_extra_state(self, tensors: Mapping[str, Tensor]) -> None:
        """Take back what :meth:`_extra_state` gave."""
