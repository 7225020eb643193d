"""Graft's rivals, with those of its tricks that they can use. LoRA needs ``peft``."""

from __future__ import annotations

import math
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from torch import Tensor, nn
from torch.nn import functional as F

from avalanche_isolation.reuse.closed_form import fit_head
from avalanche_isolation.reuse.grafting import _OUTPUT_SCALES
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.modules import running_norms
from avalanche_isolation.training import NormCalibrationPlugin
from avalanche_isolation.training.baselines import Independent
from avalanche_isolation.training.stock.experiences import Samples, Split

_PATIENCE = 2  # Epochs after the first, as in Graft.


def _head(network: nn.Module) -> nn.Linear:
    return [m for m in network.modules() if isinstance(m, nn.Linear)][-1]


class Practitioner(SupervisedPlugin):
    """Fits the head first and last, keeps BatchNorm, and stops early, as Graft does.

    A tenth of the samples is held out. The epoch with the lowest loss on them is kept,
    and the fitted head on the unchanged network is one of the candidates.
    """

    def after_train_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        split = Split(strategy.adapted_dataset, strategy.experience, None, True)
        self.rest, self.held = map(split.subset, (split.rest, split.held_out))
        strategy.adapted_dataset = self.rest

    @torch.no_grad()
    def _features(self, strategy: Any, data: Any) -> tuple[Tensor, Tensor]:
        network, features, targets = strategy.model.networks[-1].eval(), [], []
        with _head(network).register_forward_pre_hook(
            lambda _, x: features.append(x[0])
        ):
            for x, y in Samples(data.eval(), 64, strategy.objective, strategy.device)():
                batches.call(network, x)
                targets.append(y)
        for norm in running_norms(network.train()):
            norm.eval()
        return torch.cat(features), torch.cat(targets)

    def _fit(self, strategy: Any, data: Any, averaged: bool) -> None:
        head = _head(strategy.model.networks[-1])
        classes = strategy.experience.classes_in_this_experience
        x, y = self._features(strategy, data)
        if fit := fit_head(head, x, y, strategy.objective, classes):
            (fit.averaged(head, x, classes) if averaged else fit).write(head)

    def _validate(self, strategy: Any, epoch: int) -> None:
        network = strategy.model.networks[-1]
        x, y = self._features(strategy, self.held)
        output = _head(network)(x).detach()
        loss = min(float(F.cross_entropy(s * output, y)) for s in _OUTPUT_SCALES)
        if loss < self.best_loss:
            self.best_loss, self.best_epoch = loss, epoch
            self.best = {k: v.clone() for k, v in network.state_dict().items()}
        elif epoch - max(self.best_epoch, 1) >= _PATIENCE:
            strategy.stop_training()

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self.best_loss = math.inf
        self._fit(strategy, self.rest, averaged=False)
        self._validate(strategy, 0)

    def after_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self._validate(strategy, strategy.clock.train_exp_epochs + 1)

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        strategy.model.networks[-1].load_state_dict(self.best)
        self._fit(strategy, strategy.experience.dataset, self.best_epoch > 0)


def full_copy(*, plugins: list[Any], **options: Any) -> Independent:
    """A fully fine-tuned copy for each task."""
    strategy = Independent(plugins=[Practitioner(), *plugins], **options)
    # BatchNorm keeps the base's statistics, so measuring them would only cost time.
    for plugin in strategy.plugins:
        if isinstance(plugin, NormCalibrationPlugin):
            vars(plugin)["after_training_exp"] = lambda *_, **__: None
    return strategy


def peft_lora(*, model: nn.Module, optimizer: Any, **options: Any) -> Independent:
    """PEFT's LoRA of rank 8 on every matrix but the embeddings, and a head."""
    from peft import LoraConfig, inject_adapter_in_model

    head = _head(model)
    targets = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer is not head
    ]
    inject_adapter_in_model(
        LoraConfig(r=8, lora_alpha=16, target_modules=targets), model
    )
    head.requires_grad_()
    optimizer.param_groups[0]["params"] = list(model.parameters())
    strategy = full_copy(model=model, optimizer=optimizer, **options)
    strategy.model.task_bytes = lambda: [  # In half precision, as Graft's head is.
        2 * sum(p.numel() for p in network.parameters() if p.requires_grad)
        for network in strategy.model.networks
    ]
    return strategy
