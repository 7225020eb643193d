"""Graft's rivals, with those of its tricks that they can use. LoRA needs ``peft``."""

from __future__ import annotations

from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from torch import nn

from avalanche_isolation.reuse.closed_form import fit_head
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.modules import running_norms
from avalanche_isolation.training import NormCalibrationPlugin
from avalanche_isolation.training.baselines import Independent, Joint
from avalanche_isolation.training.stock.experiences import Samples


def _head(network: nn.Module) -> nn.Linear:
    return [m for m in network.modules() if isinstance(m, nn.Linear)][-1]


class GraftsHead(SupervisedPlugin):
    """Fits the head in closed form before and after training, and keeps BatchNorm."""

    def _learning(self, strategy: Any) -> tuple[nn.Module, list[Any]]:
        return strategy.model.networks[-1], [strategy.experience]

    @torch.no_grad()
    def _fit(self, strategy: Any, trained: bool) -> None:
        network, experiences = self._learning(strategy)
        head, features, targets = _head(network.eval()), [], []
        with head.register_forward_pre_hook(lambda _, x: features.append(x[0])):
            for experience in experiences:
                samples = Samples(experience.dataset.eval(), 64, strategy.objective)
                for x, y in samples():
                    batches.call(network, batches.move(x, strategy.device))
                    targets.append(y)
        classes = [c for e in experiences for c in e.classes_in_this_experience]
        x, y = torch.cat(features), torch.cat(targets)
        if fit := fit_head(head, x, y, strategy.objective, classes):
            (fit.averaged(head, x, classes) if trained else fit).write(head)
        for norm in running_norms(network.train()):
            norm.eval()

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self._fit(strategy, trained=False)

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self._fit(strategy, trained=True)


def full_copy(*, plugins: list[Any], **options: Any) -> Independent:
    """A fully fine-tuned copy for each task."""
    strategy = Independent(plugins=[GraftsHead(), *plugins], **options)
    # BatchNorm keeps the base's statistics, so measuring them would only cost time.
    for plugin in strategy.plugins:
        if isinstance(plugin, NormCalibrationPlugin):
            vars(plugin)["after_training_exp"] = lambda *_, **__: None
    return strategy


class _JointHead(GraftsHead):
    def _learning(self, strategy: Any) -> tuple[nn.Module, list[Any]]:
        return strategy.model, list(strategy._experiences)


class JointCopy(Joint):
    """One copy that is fine-tuned on all classes at once."""

    def __init__(self, *, plugins: list[Any], **options: Any):
        options["shared_head"] = True
        super().__init__(plugins=[_JointHead(), *plugins], **options)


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
