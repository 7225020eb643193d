"""Elastic Weight Consolidation (Kirkpatrick et al., PNAS 2017)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from avalanche.training.plugins import EWCPlugin
from avalanche.training.utils import ParamData, copy_params_dict, zerolike_params_dict
from torch import Tensor
from torch.utils.data import DataLoader
from typing_extensions import Unpack

from avalanche_isolation._errors import check_number, raise_any
from avalanche_isolation.subnets.modules import eval_mode_backward
from avalanche_isolation.training.baselines.fine_tuning import (
    FineTuning,
    FineTuningOptions,
)


class _Penalty(EWCPlugin):
    def before_backward(self, strategy: FairEWC, **kwargs: Any) -> None:
        # Avalanche's sum starts on the CPU, so each step would wait for the device.
        penalty = torch.zeros((), device=strategy.device)
        for index in range(strategy.clock.train_exp_counter):
            anchors = self.saved_params[index]
            for name, weight in strategy.model.named_parameters():
                if name in anchors:
                    fisher = self.importances[index][name].expand(weight.shape)
                    moved = weight - anchors[name].expand(weight.shape)
                    penalty += (fisher * moved.pow(2)).sum()
        strategy.loss += self.ewc_lambda * penalty

    def after_training_exp(self, strategy: FairEWC, **kwargs: Any) -> None:
        index = strategy.clock.train_exp_counter
        self.importances[index] = strategy._fisher(kwargs.get("num_workers", 0))
        self.saved_params[index] = copy_params_dict(strategy.model)


class FairEWC(FineTuning, stored_name="FairEWC"):
    """:class:`FineTuning` with Avalanche's EWC, one penalty for each experience.

    All tasks share BatchNorm's running statistics, which no penalty protects. The
    Fisher estimate runs in evaluation mode, where cuDNN's recurrent layers have no
    backward pass, so cuDNN is switched off for it in a network that has such layers.

    :param ewc_lambda: The weight of the penalty. Avalanche squares the gradients
        of whole batches, so its Fisher estimate shrinks as batches grow. A good value
        grows with the batch size, and one from a paper does not carry over.
    """

    def __init__(
        self, *, ewc_lambda: float = 100.0, **options: Unpack[FineTuningOptions]
    ):
        raise_any(check_number("ewc_lambda", ewc_lambda, "[0, inf)"))
        plugin = _Penalty(ewc_lambda)
        self._stores = {"anchor": plugin.saved_params, "fisher": plugin.importances}
        options["plugins"] = [*(options.get("plugins") or ()), plugin]
        super().__init__(**options)

    def _fisher(self, workers: int) -> dict[str, ParamData]:
        """Avalanche's estimate, for any objective and any kind of batch."""
        data, sums = self.experience.dataset, zerolike_params_dict(self.model)
        options = {"collate_fn": data.collate_fn, **self._collate_options}
        loader = DataLoader(data, self.train_mb_size, num_workers=workers, **options)
        self.model.eval()
        with eval_mode_backward(self.model):
            for self.mbatch in loader:
                self._to_device()
                self.model.zero_grad()
                self.mb_output = self._logits()
                self.criterion().backward()
                for name, parameter in self.model.named_parameters():
                    if parameter.grad is not None:
                        sums[name].data += parameter.grad.pow(2)
        self.model.train()
        for total in sums.values():
            total.data /= float(len(loader))
        return sums

    def _extra_state(self) -> dict[str, Tensor]:
        return {
            f"{kind}/{experience}/{name}": value.data
            for kind, store in self._stores.items()
            for experience, values in store.items()
            for name, value in values.items()
        }

    def _load_extra_state(self, tensors: Mapping[str, Tensor]) -> None:
        for key, value in tensors.items():
            kind, experience, name = key.split("/", 2)
            self._stores[kind][int(experience)][name] = ParamData(
                name, value.shape, device=self.device, init_tensor=value.to(self.device)
            )
