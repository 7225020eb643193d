"""Learning without Forgetting (Li and Hoiem, ECCV 2016)."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from avalanche.models import MultiTaskModule
from avalanche.training.plugins import LwFPlugin
from avalanche.training.regularization import LearningWithoutForgetting
from torch import Tensor, nn
from torch.nn import functional as F
from typing_extensions import Unpack

from avalanche_isolation._errors import check_number, raise_any, refusal
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.devices import constant
from avalanche_isolation.subnets.modules import clone
from avalanche_isolation.subnets.objectives import as_objective
from avalanche_isolation.training.baselines.fine_tuning import (
    FineTuning,
    FineTuningOptions,
)
from avalanche_isolation.training.stock.experiences import labels_of, outputs_of


class _MainOutput(nn.Module):
    """Lets Avalanche call a network whose inputs or outputs are not one tensor."""

    def __init__(self, network: nn.Module):
        super().__init__()
        self.network = network

    def forward(self, x: Inputs) -> Tensor:
        return batches.main_output(batches.call(self.network, x))


class _Distillation(LearningWithoutForgetting):
    def _distillation_loss(self, out: Tensor, old: Tensor, classes: set[int]) -> Tensor:
        # Avalanche indexes by a list, whose copy waits for the device in each step.
        columns = constant(tuple(classes), out.device)
        student, teacher = (each[:, columns] / self.temperature for each in (out, old))
        return F.kl_div(
            student.log_softmax(1), teacher.softmax(1), reduction="batchmean"
        )


class _Distilling(LwFPlugin):
    def after_training_exp(self, strategy: FairLwF, **kwargs: Any) -> None:
        for task, label in strategy._trained_classes():
            self.lwf.prev_classes_by_task[int(task)].add(int(label))
        strategy._make_teacher()


class FairLwF(FineTuning, stored_name="FairLwF"):
    """:class:`FineTuning` with Avalanche's LwF, its teacher in evaluation mode.

    Avalanche leaves the teacher in training mode, where it normalises by the new task's
    batches. Ours distils the class probabilities of every old head, so it refuses any
    objective but classification.

    :param alpha: The weight of the distillation loss.
    :param temperature: The softmax temperature of the distillation.
    """

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        temperature: float = 2.0,
        **options: Unpack[FineTuningOptions],
    ):
        raise_any(
            check_number("alpha", alpha, "[0, inf)"),
            check_number("temperature", temperature, "(0, inf)"),
        )
        objective = options.get("objective")
        if objective and not as_objective(objective).exclusive_classes:
            reason = "LwF distils class probabilities, which only classification has"
            raise refusal("objective", reason, "use FairEWC (ewc in a study)")
        plugin = _Distilling()
        self._lwf = plugin.lwf = _Distillation(alpha, temperature)
        options["plugins"] = [*(options.get("plugins") or ()), plugin]
        super().__init__(**options)

    def _trained_classes(self) -> Iterable[tuple[int, int]]:
        """The pairs of task label and class in the present experience."""
        experience, data = self.experience, self.experience.dataset
        if hasattr(data, "targets") and hasattr(data, "targets_task_labels"):
            return set(zip(data.targets_task_labels, data.targets, strict=True))
        classes = outputs_of(
            experience, self.objective, self.mb_y, self._collate_options
        )
        return itertools.product(labels_of(experience), classes or ())

    def _make_teacher(self) -> None:
        teacher = clone(self.model)
        if not isinstance(teacher, MultiTaskModule):
            teacher = _MainOutput(teacher)
        # Avalanche leaves it in training mode, where its norms drift.
        self._lwf.prev_model = teacher.eval()

    def _extra_state(self) -> dict[str, Tensor]:
        return {
            f"classes/{task}": torch.tensor(sorted(classes))
            for task, classes in self._lwf.prev_classes_by_task.items()
        }

    def _load_extra_state(self, tensors: Mapping[str, Tensor]) -> None:
        self._make_teacher()
        for key, classes in tensors.items():
            task = int(key.removeprefix("classes/"))
            self._lwf.prev_classes_by_task[task] = set(classes.tolist())
