"""The rivals on language models. The three LoRAs are PEFT's, on all linear layers."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from torch import Tensor, nn

from avalanche_isolation.allocation import FrozenBase
from avalanche_isolation.reuse import ReuseAll
from avalanche_isolation.subnets import Gate, Layer, Mask, Step, TaskWeights, Trial
from avalanche_isolation.training import IsolatingStrategy, IsolationPlugin
from avalanche_isolation.training.baselines import FineTuning, Independent

RANK, ALPHA = 8, 16


def add_lora(model: nn.Module, optimizer: Any = None) -> list[Any]:
    """Freeze all but a tagger's head, and return the layers that got an adapter."""
    from peft import LoraConfig, inject_adapter_in_model

    *targets, head = (n for n, m in model.named_modules() if isinstance(m, nn.Linear))
    config = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=targets)
    inject_adapter_in_model(config, model)
    if not model.can_generate():
        model.get_submodule(head).requires_grad_()
    if optimizer is not None:
        optimizer.param_groups[0]["params"] = list(model.parameters())
    return [model.get_submodule(name) for name in targets]


def separate_loras(*, model: nn.Module, optimizer: Any, **options: Any) -> Independent:
    """A LoRA for each task, which is told the task."""
    add_lora(model, optimizer)
    strategy = Independent(model=model, optimizer=optimizer, **options)
    strategy.model.task_bytes = lambda: [
        sum(p.nbytes for p in network.parameters() if p.requires_grad)
        for network in strategy.model.networks
    ]
    return strategy


def one_lora(*, model: nn.Module, optimizer: Any, **options: Any) -> FineTuning:
    """One LoRA, trained on each task in turn."""
    add_lora(model, optimizer)
    return FineTuning(model=model, optimizer=optimizer, **options)


class _Orthogonal(SupervisedPlugin):
    """Keeps a task's ``A`` away from the earlier ones, and merges it when it ends."""

    def __init__(self, layers: list[Any], tasks: int, weight: float):
        super().__init__()
        self.layers, self.weight = layers, weight
        for layer in layers:
            layer.register_buffer(
                "earlier", torch.zeros(tasks, RANK, layer.in_features)
            )

    def before_backward(self, strategy: Any, **kwargs: Any) -> None:
        products = (m.earlier @ m.lora_A.default.weight.T for m in self.layers)
        strategy.loss = strategy.loss + self.weight * sum(
            p.abs().sum() for p in products
        )

    @torch.no_grad()
    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        for layer in self.layers:
            layer.earlier[strategy.clock.train_exp_counter] = (
                layer.lora_A.default.weight
            )
            layer.base_layer.weight += layer.get_delta_weight("default")
            layer.reset_lora_parameters("default", True)


def o_lora(
    *,
    model: nn.Module,
    optimizer: Any,
    plugins: list[Any],
    expected_tasks: int,
    orthogonality: float = 0.5,
    **options: Any,
) -> FineTuning:
    """O-LoRA (Wang et al., 2023): the sum of a LoRA for each task answers all."""
    plugin = _Orthogonal(add_lora(model, optimizer), expected_tasks, orthogonality)
    return FineTuning(
        model=model, optimizer=optimizer, plugins=[*plugins, plugin], **options
    )


# Deletion Tuning's released settings: the logits' spread, its multiple by which the
# prior moves them, the share that starts deleted, and the sigmoid's sharpness.
_SPREAD, _PRIOR, _DELETED_AT_FIRST, _SHARPNESS = 0.01, 3, 2**-11, (100, 1000)
# Its reward for the weights that stay is 1e-5 of their squares, on weights of about
# 0.02. T5's are far larger, so we take each layer's relative to their mean square.
_KEEPING = 1e-5 * 0.02**2
_CALIBRATION_BATCHES = 4


class _Logits(Gate):
    lr_factor = 1.0

    def __init__(self, trial: Trial, importance: Mapping[str, Tensor]):
        super().__init__()
        self.names, self.logits, self.progress = (
            list(importance),
            nn.ParameterList(),
            0.0,
        )
        for scores in importance.values():
            edge = scores.flatten().kthvalue(
                int(_DELETED_AT_FIRST * scores.numel()) + 1
            )
            side = torch.where(scores < edge.values, -1, 1)
            self.logits.append(_SPREAD * (torch.randn_like(scores) + _PRIOR * side))
        squares = (trial.layers[name].values.square() for name in self.names)
        self._squares = [each / each.mean() for each in squares]
        self.optimizer = trial.make_optimizer(self.logits)

    def _soft(self) -> list[Tensor]:
        first, last = _SHARPNESS
        sharpness = first + self.progress * (last - first)
        return [(sharpness * logits).sigmoid() for logits in self.logits]

    def task_weights(self) -> Mapping[str, TaskWeights]:
        masks = (
            self._soft() if torch.is_grad_enabled() else [t > 0 for t in self.logits]
        )
        return dict(zip(self.names, map(Mask, masks), strict=True))

    def penalty(self) -> Tensor:
        pairs = zip(self._squares, self._soft(), strict=True)
        kept = torch.stack([(squares * mask.square()).sum() for squares, mask in pairs])
        return -_KEEPING * (1 - self.progress) * kept.sum()

    def step(self, layers: Mapping[str, Layer], step: Step) -> None:
        nn.utils.clip_grad_norm_(self.logits, 1.0)
        super().step(layers, step)
        self.progress = step.progress


class _Deleting(ReuseAll):
    def gate(self, trial: Trial) -> Gate:
        """Start from the weights of lowest size times the norm of their inputs."""
        names, task = trial.matrices(r".*\.(gate_proj|wi|wi_0)"), trial._task
        norms: dict[nn.Module, Any] = {}

        def add(layer: nn.Module, inputs: tuple[Tensor]) -> None:
            norms[layer] = norms.get(layer, 0) + inputs[0].flatten(0, -2).norm(dim=0)

        layers = {n: task.module.get_submodule(n.rpartition(".")[0]) for n in names}
        hooks = [layer.register_forward_pre_hook(add) for layer in layers.values()]
        for x, _ in itertools.islice(trial.batches(), _CALIBRATION_BATCHES):
            task.evaluate(x)
        for hook in hooks:
            hook.remove()
        sizes = {name: trial.layers[name].values.abs() for name in names}
        return _Logits(trial, {n: sizes[n] * norms[layers[n]] for n in names})


def deletion_tuning(**options: Any) -> IsolatingStrategy:
    """Our reading of Deletion Tuning (Lu et al., 2026), with ``lr`` for its logits."""
    plugin = IsolationPlugin(reuse=_Deleting(), allocation=FrozenBase(norms=True))
    return IsolatingStrategy(isolation=plugin, **options)
