"""Avalanche's growing and multi-head models, used as networks with one head."""

from __future__ import annotations

import torch
from avalanche.models import (
    DynamicModule,
    IncrementalClassifier,
    MultiHeadClassifier,
    MultiTaskModule,
)
from torch import nn


def hold_still(module: nn.Module) -> tuple[int, ...]:
    """Stop Avalanche from adapting or masking heads, which the wrapper now does.

    :return: What ``forward`` needs after the input to use the model's first head.
    """
    for part in module.modules():
        if isinstance(part, DynamicModule):
            part._auto_adapt = False
        if isinstance(part, (IncrementalClassifier, MultiHeadClassifier)):
            part.masking = False
    return (0,) if isinstance(module, MultiTaskModule) else ()


def relabel(exported: nn.Module, label: int) -> nn.Module:
    """Let an exported multi-head model answer to its task's own label too."""
    for part in list(exported.modules()):
        if isinstance(part, MultiHeadClassifier):
            head = part.classifiers[str(label)] = part.classifiers["0"]
            width = head.classifier.out_features
            units = torch.ones(width, dtype=torch.int8)
            part.register_buffer(f"active_units_T{label}", units)
            for owner in exported.modules():
                if isinstance(owner, MultiTaskModule):
                    owner.known_train_tasks_labels = {label}
                    owner.max_class_label = width
    return exported
