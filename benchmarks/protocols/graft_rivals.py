"""Graft's rivals, with those of its tricks that they can use. LoRA needs ``peft``."""

from __future__ import annotations

import math
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from torch import Tensor, nn
from torch.nn import functional as F

from avalanche_isolation.reuse.closed_form import HeadFit, fit_class_head, fit_head
from avalanche_isolation.reuse.grafting import _MARGIN, _OUTPUT_SCALES
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.modules import running_norms
from avalanche_isolation.training import NormCalibrationPlugin
from avalanche_isolation.training.baselines import Independent
from avalanche_isolation.training.stock.experiences import Samples, Split

_PATIENCE = 2  # Epochs that do not improve on the earlier ones, as in Graft.


def _head(network: nn.Module) -> nn.Linear:
    return [m for m in network.modules() if isinstance(m, nn.Linear)][-1]


class Practitioner(SupervisedPlugin):
    """Fits the head first and last, keeps BatchNorm, and stops early, as Graft does.

    A tenth of the samples is held out. The epoch with the lowest loss on them is kept,
    if it beats the fitted head on the unchanged network by Graft's margin.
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

    def _loss(self, output: Tensor, y: Tensor) -> float:
        return min(float(F.cross_entropy(s * output, y)) for s in _OUTPUT_SCALES)

    def _fits(self, strategy: Any, x: Tensor, y: Tensor) -> list[HeadFit]:
        """The head by ridge regression, and that from class statistics."""
        head = _head(strategy.model.networks[-1])
        classes = strategy.experience.classes_in_this_experience
        ridge = fit_head(head, x, y, strategy.objective, classes)
        return [ridge, fit_class_head(ridge, x, y, True)] if ridge else []

    def _keep(self, network: nn.Module, loss: float) -> None:
        self.best_loss = loss
        self.best = {name: t.clone() for name, t in network.state_dict().items()}

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        rest, (x, y) = (self._features(strategy, d) for d in (self.rest, self.held))
        fits = self._fits(strategy, *rest)
        outputs = [F.linear(x, fit.weight.to(x), fit.bias.to(x)) for fit in fits]
        self.kind = int(torch.stack([F.cross_entropy(o, y) for o in outputs]).argmin())
        fits[self.kind].write(_head(network := strategy.model.networks[-1]))
        self._keep(network, (1 - _MARGIN) * self._loss(outputs[self.kind], y))
        self.frozen = [torch.cat(pair) for pair in zip(rest, (x, y), strict=True)]
        self.to_beat, self.waited = math.inf, 0

    def after_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        network = strategy.model.networks[-1]
        x, y = self._features(strategy, self.held)
        loss = self._loss(_head(network)(x).detach(), y)
        self.waited = 0 if loss < self.to_beat else self.waited + 1
        self.to_beat = min(loss, self.to_beat)
        if loss < self.best_loss:
            self._keep(network, loss)
            self.frozen = []
        if self.waited == _PATIENCE:
            strategy.stop_training()

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        (network := strategy.model.networks[-1]).load_state_dict(self.best)
        head, experience = _head(network), strategy.experience
        x, y = self.frozen or self._features(strategy, experience.dataset)
        fits, classes = (
            self._fits(strategy, x, y),
            experience.classes_in_this_experience,
        )
        (fits[self.kind] if self.frozen else fits[0].averaged(head, x, classes)).write(
            head
        )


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
