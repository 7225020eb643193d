"""Avalanche's own PackNet, with the set-up under which it does not forget."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from avalanche.models.packnet import PackNetPlugin, WeightAndBiasPackNetModule
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn
from torch.func import functional_call
from typing_extensions import Unpack

from avalanche_isolation._errors import (
    Problem,
    check_count,
    check_number,
    raise_any,
    refusal,
)
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.heads import PLAIN_LAYERS, Head
from avalanche_isolation.subnets.modules import running_norms, slots
from avalanche_isolation.training.baselines.base import Baseline, BaselineOptions
from avalanche_isolation.training.baselines.heads import TaskHeads
from avalanche_isolation.training.baselines.per_task import put
from avalanche_isolation.training.loop import EPOCHS

_MOST_TASKS = 254  # Avalanche keeps owners in a byte, and 255 marks a pruned weight.
_PARTS = 3  # One of so many epochs follows the pruning, as in IsolatedPackNet.


class _PackedLayer(WeightAndBiasPackNetModule):
    """Avalanche's packed layer. It keeps the wrapped one's forward and attributes."""

    def __init__(self, layer: nn.Module):
        super().__init__(layer)
        self.has_bias = layer.bias is not None  # Avalanche says True.
        for mask in ("visible_mask", "unfrozen_mask"):  # Both are derived.
            self.register_buffer(mask, getattr(self, mask), persistent=False)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "wrappee" or name.startswith("_"):
                raise
        if name == "weight":
            return self.available_weights()
        return getattr(self.wrappee, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        weight = {"weight": self.available_weights()}
        return functional_call(self.wrappee, weight, args, kwargs, tie_weights=False)


class _PackedNetwork(TaskHeads):
    """Avalanche's packed layers in the body, and the heads outside it."""

    by_experience = True
    _layers: Sequence[Any] = ()

    def _use_head(self, head: Head) -> None:
        super()._use_head(head)
        places, packed = slots(self.body), {}
        for path, layer in self.body.named_modules():
            untied = len(places.get(f"{path}.weight", ())) == 1
            plain = isinstance(layer, PLAIN_LAYERS)
            if plain and untied and layer.weight.requires_grad:
                packed[layer] = _PackedLayer(layer)
        for path, layer in list(self.body.named_modules(remove_duplicate=False)):
            if layer in packed:
                put(self.body, path, packed[layer])
        self._layers = list(packed.values())

    def prune(self, proportion: float) -> None:
        for layer in self._layers:
            if layer.state is layer.State.TRAINING:
                layer.prune(proportion)

    def freeze_pruned(self) -> None:
        for layer in self._layers:
            layer.freeze_pruned()

    def start_task(self) -> None:
        """Open the free weights; whatever is not packed trains on one task only."""
        position = len(self.widths) - 1
        for layer in self._layers:
            layer.activate_task(position)
        if position:
            self.body.requires_grad_(False)
            for layer in self._layers:
                layer.wrappee.weight.requires_grad_(True)

    def _output(self, x: Inputs, task: int) -> Any:
        if self.training and len(self.widths) > 1:
            for norm in running_norms(self.body):
                norm.eval()
        # `activate_task` would refuse an old task while a new one is being retrained.
        position = list(self.widths).index(task)
        for layer in self._layers:
            layer.visible_mask = layer.task_index <= position
        return super()._output(x, task)

    def forward_all_tasks(self, x: Inputs) -> dict[int, Tensor]:
        return {task: self.logits(x, task) for task in self.widths}


class _Pruning(PackNetPlugin):
    def before_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        # Avalanche rebuilds the optimizer here, which drops parameter groups and
        # crashes under AdamW. `Baseline` has already cleared its state.
        strategy.model.start_task()

    def _get_model(self, strategy: SupervisedTemplate) -> Any:
        return strategy.model


class FairPackNet(Baseline, stored_name="FairPackNet"):
    """Avalanche's PackNet layers and plugin, on a network that has norms.

    It accepts BatchNorm, a head for each task, layers without a bias, AdamW and
    ``eval_every``, on which Avalanche's version fails.

    Heads are per experience and outside the packed part, and norms and biases
    freeze after the first experience. It is told the experience of every test
    sample: ``strategy.model(x, i)`` runs that of experience ``i``.

    Linear and convolutional layers are packed, unless their weights are tied or frozen.
    Any other layer freezes after the first experience. The stored size counts a byte
    for each weight's owner, as Avalanche keeps it. Weight decay is refused, because it
    would move the weights of finished tasks.

    :param expected_tasks: The number of experiences. Each gets an equal share: the
        rates for four are 3/4, 2/3, 1/2 and 0.
    :param rate: Prune this share of the free weights every time instead.
    :param post_prune_epochs: How many of ``train_epochs`` follow the pruning, by
        default a third.
    """

    _needs_whole_tasks = True

    def __init__(
        self,
        *,
        expected_tasks: int,
        rate: float | None = None,
        post_prune_epochs: int | None = None,
        **options: Unpack[BaselineOptions],
    ):
        epochs = options.get("train_epochs", EPOCHS)
        if post_prune_epochs is None:
            post_prune_epochs = min(max(epochs // _PARTS, 1), epochs - 1)
        problems = check_count("post_prune_epochs", post_prune_epochs, 0, epochs - 1)
        problems += check_count("expected_tasks", expected_tasks, 1, _MOST_TASKS)
        if rate is not None:
            problems += check_number("rate", rate, "[0, 1)")
        if any(g.get("weight_decay") for g in options["optimizer"].param_groups):
            reason = "it moves the frozen weights of Avalanche's PackNet"
            remedy = "set it to 0 for this method, or use IsolatedPackNet"
            problems.append(Problem("weight_decay", reason, remedy))
        raise_any(problems)
        self._pruning_rates = [
            1 - 1 / left if rate is None else rate
            for left in range(expected_tasks, 0, -1)
        ]
        plugin = _Pruning(post_prune_epochs, self._pruning_rates)
        options["plugins"] = [*(options.get("plugins") or ()), plugin]
        super().__init__(**options)

    def _model_for(self, network: nn.Module) -> nn.Module:
        return _PackedNetwork(network, self._head_paths, self.objective)

    def _before_training_exp(self, **kwargs: Any) -> None:
        if self.clock.train_exp_counter >= len(self._pruning_rates):
            reason = f"all {len(self._pruning_rates)} experiences have been trained"
            remedy = "give the length of the whole stream"
            raise refusal("expected_tasks", reason, remedy)
        super()._before_training_exp(**kwargs)

    def _after_training_exp(self, **kwargs: Any) -> None:
        # If no epoch came after the pruning point, prune before the norms are measured.
        self.model.prune(self._pruning_rates[self.clock.train_exp_counter])
        super()._after_training_exp(**kwargs)
