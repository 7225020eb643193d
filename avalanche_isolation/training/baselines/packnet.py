"""Avalanche's own PackNet, with the set-up under which it does not forget."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from avalanche.models.packnet import PackNetModel, PackNetModule, PackNetPlugin
from torch import Tensor, nn
from torch.optim import Optimizer

from avalanche_isolation._errors import (
    Problem,
    check_count,
    check_number,
    raise_any,
    refusal,
)
from avalanche_isolation.training.baselines.base import Baseline
from avalanche_isolation.training.baselines.heads import TaskHeads, replace

_PACKABLE = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_MOST_TASKS = 254  # Avalanche keeps owners in a byte, and 255 marks a pruned weight.


class _PackedNetwork(TaskHeads):
    """Avalanche's packed layers in the body, and the heads outside it."""

    by_experience = True

    def __init__(self, network: nn.Module, head: str | None):
        super().__init__(network, head)
        self._layers: list[Any] = []
        for name, module in list(network.named_modules()):
            if isinstance(module, _PACKABLE):
                layer = PackNetModel.wrap(module)
                layer.has_bias = module.bias is not None  # Avalanche says True.
                for mask in ("visible_mask", "unfrozen_mask"):  # Both are derived.
                    layer.register_buffer(mask, getattr(layer, mask), persistent=False)
                replace(network, name, layer)
                self._layers.append(layer)

    def prune(self, proportion: float) -> None:
        for layer in self._layers:
            layer.prune(proportion)

    def freeze_pruned(self) -> None:
        for layer in self._layers:
            layer.freeze_pruned()

    def begin(self) -> None:
        """Open the free weights; whatever is not packed trains on one task only."""
        position = len(self.widths) - 1
        for layer in self._layers:
            layer.activate_task(position)
        if position:
            self.body.requires_grad_(False)
            for layer in self._layers:
                layer.wrappee.weight.requires_grad_(True)

    def logits(self, x: Tensor, task: int) -> Tensor:
        if self.training and len(self.widths) > 1:
            for module in self.body.modules():
                if getattr(module, "track_running_stats", False):
                    module.eval()
        # `activate_task` would refuse an old task while a new one is being retrained.
        position = list(self.widths).index(task)
        for layer in self._layers:
            layer.visible_mask = layer.task_index <= position
        return super().logits(x, task)

    def forward_all_tasks(self, x: Tensor) -> dict[int, Tensor]:
        return {task: self.logits(x, task) for task in self.widths}


class _Plugin(PackNetPlugin):
    def before_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        # Avalanche rebuilds the optimizer here, which drops parameter groups and
        # crashes under AdamW. `Baseline` has already cleared its state.
        strategy.model.begin()

    def after_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        if strategy.model._layers[0].state == PackNetModule.State.TRAINING:
            # No epoch came after the pruning point.
            rate = self.prune_proportion(strategy.clock.train_exp_counter)
            strategy.model.prune(rate)
        super().after_training_exp(strategy, *args, **kwargs)

    def _get_model(self, strategy: Any) -> Any:
        return strategy.model


class FairPackNet(Baseline):
    """Avalanche's PackNet layers and plugin, on a network that has norms.

    Heads are per experience and outside the packed part, and norms and biases
    freeze after the first experience. It is told the experience of every test
    sample: ``strategy.model(x, i)`` runs that of experience ``i``.

    :param expected_tasks: The number of experiences. Each gets an equal share: the
        rates for four are 3/4, 2/3, 1/2 and 0.
    :param rate: Prune this share of the free weights every time instead.
    :param post_prune_epochs: How many of ``train_epochs`` follow the pruning, by
        default a third.
    :param head: The name of the head, by default the last linear layer.
    """

    def __init__(
        self,
        *,
        model: nn.Module,
        optimizer: Optimizer,
        expected_tasks: int,
        rate: float | None = None,
        post_prune_epochs: int | None = None,
        head: str | None = None,
        train_epochs: int = 9,
        plugins: Sequence[Any] | None = None,
        **kwargs: Any,
    ):
        if post_prune_epochs is None:
            post_prune_epochs = min(max(train_epochs // 3, 1), train_epochs - 1)
        problems = check_count("post_prune_epochs", post_prune_epochs, 0) or (
            check_number("post_prune_epochs", post_prune_epochs, f"[0, {train_epochs})")
        )
        problems += check_count("expected_tasks", expected_tasks) or (
            check_number("expected_tasks", expected_tasks, f"[1, {_MOST_TASKS}]")
        )
        if rate is not None:
            problems += check_number("rate", rate, "[0, 1)")
        if any(group.get("weight_decay") for group in optimizer.param_groups):
            reason = "it moves the frozen weights of Avalanche's PackNet"
            remedy = "set it to 0 for this method, or use IsolatedPackNet"
            problems.append(Problem("weight_decay", reason, remedy))
        raise_any(problems)
        self._expected_tasks = expected_tasks
        rates = [
            1 - 1 / left if rate is None else rate
            for left in range(expected_tasks, 0, -1)
        ]
        super().__init__(
            model=_PackedNetwork(model, head),
            optimizer=optimizer,
            train_epochs=train_epochs,
            plugins=[*(plugins or ()), _Plugin(post_prune_epochs, rates)],
            **kwargs,
        )

    def _before_training_exp(self, **kwargs: Any) -> None:
        if self.clock.train_exp_counter >= self._expected_tasks:
            raise refusal(
                "expected_tasks",
                f"all {self._expected_tasks} experiences have been trained",
                "give the length of the whole stream",
            )
        super()._before_training_exp(**kwargs)
