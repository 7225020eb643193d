"""Baselines in which every task trains all the weights: fine-tuning, LwF, EWC."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from avalanche.training.plugins import EWCPlugin, LwFPlugin
from avalanche.training.utils import ParamData
from torch import Tensor, nn

from avalanche_isolation._errors import Problem, check_number, raise_any
from avalanche_isolation.training.baselines.base import Baseline, section
from avalanche_isolation.training.baselines.heads import TaskHeads


class FineTuning(Baseline):
    """Avalanche's ``Naive`` with a head for each task label.

    :param shared_head: Keep the network's own single head, for streams without
        task labels. It must be wide enough for all their classes.
    :param head: The name of the head, by default the last linear layer.
    """

    def __init__(
        self,
        *,
        model: nn.Module,
        shared_head: bool = False,
        head: str | None = None,
        **kwargs: Any,
    ):
        if not isinstance(shared_head, bool):
            reason = f"{shared_head!r} is not a truth value"
            raise_any([Problem("shared_head", reason, "give true or false")])
        model = model if shared_head else TaskHeads(model, head)
        super().__init__(model=model, **kwargs)


class _SteadyTeacher(LwFPlugin):
    """Avalanche leaves the teacher in training mode, where its norms drift."""

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        super().after_training_exp(strategy, **kwargs)
        self.lwf.prev_model.eval()


class FairLwF(FineTuning):
    """:class:`FineTuning` with Avalanche's LwF, its teacher in evaluation mode.

    :param alpha: The weight of the distillation loss.
    :param temperature: The softmax temperature of the distillation.
    """

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        temperature: float = 2.0,
        plugins: Sequence[Any] | None = None,
        **kwargs: Any,
    ):
        raise_any(
            check_number("alpha", alpha, "[0, inf)"),
            check_number("temperature", temperature, "(0, inf)"),
        )
        plugin = _SteadyTeacher(alpha, temperature)
        self._lwf = plugin.lwf
        super().__init__(plugins=[*(plugins or ()), plugin], **kwargs)

    def _memory(self) -> dict[str, Tensor]:
        return {
            f"classes/{task}": torch.tensor(sorted(classes))
            for task, classes in self._lwf.prev_classes_by_task.items()
        }

    def _recall(self, tensors: dict[str, Tensor]) -> None:
        self._lwf.expcount = self.clock.train_exp_counter
        self._lwf.prev_model = copy.deepcopy(self.model).eval()
        for task, classes in section(tensors, "classes").items():
            self._lwf.prev_classes_by_task[int(task)] = set(classes.tolist())


class FairEWC(FineTuning):
    """:class:`FineTuning` with Avalanche's EWC, one penalty for each experience.

    :param ewc_lambda: The weight of the penalty. Avalanche squares the gradients
        of whole batches, so a good value grows with the batch size.
    """

    def __init__(
        self,
        *,
        ewc_lambda: float = 100.0,
        plugins: Sequence[Any] | None = None,
        **kwargs: Any,
    ):
        raise_any(check_number("ewc_lambda", ewc_lambda, "[0, inf)"))
        plugin = EWCPlugin(ewc_lambda)
        self._stores = {"anchor": plugin.saved_params, "fisher": plugin.importances}
        super().__init__(plugins=[*(plugins or ()), plugin], **kwargs)

    def _memory(self) -> dict[str, Tensor]:
        return {
            f"{kind}/{experience}/{name}": value.data
            for kind, store in self._stores.items()
            for experience, values in store.items()
            for name, value in values.items()
        }

    def _recall(self, tensors: dict[str, Tensor]) -> None:
        for kind, store in self._stores.items():
            for key, value in section(tensors, kind).items():
                experience, name = key.split("/", 1)
                store[int(experience)][name] = ParamData(
                    name,
                    value.shape,
                    device=self.device,
                    init_tensor=value.to(self.device),
                )
