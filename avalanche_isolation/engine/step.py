"""One training step, for the strategy's loop, trials and online streams alike."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from avalanche_isolation.subnets.batches import Inputs, floats_as, map_tensors
from avalanche_isolation.subnets.precision import autocast_type

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}

# PyTorch's default of 65,536 overflows in the first steps, and a probe has few.
_FIRST_SCALE = 1024.0
_WIDEST_VECTOR = 16  # The floats in a register of AVX-512.


def _channels_last(x: Tensor) -> Tensor:
    # ``contiguous`` would leave a one-channel batch as it is.
    return x.clone(memory_format=torch.channels_last) if x.dim() == 4 else x


def unsafe_in_channels_last(module: nn.Module) -> list[str]:
    """The layers on which oneDNN corrupts memory, given channels-last input on a CPU.

    They are strided 1x1 convolutions with few channels (oneDNN issue 6035).
    """
    return [
        path
        for path, layer in module.named_modules()
        if isinstance(layer, nn.Conv2d)
        and layer.kernel_size == (1, 1)
        and layer.stride != (1, 1)
        and min(layer.in_channels, layer.out_channels) < _WIDEST_VECTOR * layer.groups
    ]


@dataclass(frozen=True)
class StepOptions:
    """The options of a step. None of them touches the weights' type or evaluation.

    :param accumulate: The number of batches whose gradients make one step.
    :param sums: Whether the criterion adds up a batch's losses, and takes no mean.
    """

    device: torch.device
    precision: str = "fp32"
    channels_last: bool = False
    accumulate: int = 1
    sums: bool = False

    def laid_out(self, x: Inputs) -> Inputs:
        """Images in the chosen memory format, which convolutions then pass on."""
        return map_tensors(_channels_last, x) if self.channels_last else x

    def forward(self, run: Callable[[], Any]) -> Any:
        """Run a forward pass in the chosen precision."""
        if self.precision == "fp32":
            return run()
        with torch.autocast(self.device.type, PRECISIONS[self.precision]):
            return floats_as(run(), torch.float32)

    def scaler(self, enabled: bool | None = None) -> torch.amp.GradScaler:
        """A new loss scaler, by default enabled if the step computes in float16."""
        dtype = PRECISIONS[self.precision] or autocast_type(self.device)
        enabled = dtype == torch.float16 if enabled is None else enabled
        return torch.amp.GradScaler(self.device.type, _FIRST_SCALE, enabled=enabled)

    def steps(self, batches: int) -> int:
        """The number of steps in an epoch of so many batches."""
        return -(-batches // self.accumulate)

    def grouped(
        self, batches: Iterable[Sequence[Any]]
    ) -> Iterator[list[tuple[Any, float]]]:
        """Each step's batches, with their weights in its loss."""
        rest = iter(batches)
        while group := list(itertools.islice(rest, self.accumulate)):
            total = (
                None if self.sums or not group[1:] else sum(len(b[1]) for b in group)
            )
            yield [(b, 1 if total is None else len(b[1]) / total) for b in group]


class StepResult(NamedTuple):
    """A batch's targets, the network's output, and the loss."""

    y: Tensor
    output: Any
    loss: Tensor


class TrainingStep:
    """Adds up the gradients of a few batches, and then updates the weights.

    A subclass says how a batch gives a loss, and may wrap the other phases.
    """

    def __init__(self, optimizer: Optimizer, scaler: torch.amp.GradScaler):
        self.optimizer, self.scaler = optimizer, scaler
        self._share, self._last = 1.0, False

    def __call__(self, group: Sequence[tuple[Any, float]]) -> StepResult | None:
        """Take a step on a group of :meth:`StepOptions.grouped`.

        :return: The result of its last batch, or ``None`` if it was stopped.
        """
        for place, (batch, self._share) in enumerate(group):
            self._last = place == len(group) - 1
            if not self.begin(batch):
                return None
            if not place:
                self.optimizer.zero_grad()
            result = self.forward(batch)
            self.backward(result)
            if self._last:
                self.update(result)
            self.end()
        return result

    def begin(self, batch: Any) -> bool:
        """Called before each batch. ``False`` stops the step."""
        return True

    def forward(self, batch: Any) -> StepResult:
        """Compute a batch's loss."""
        raise NotImplementedError

    def backward(self, result: StepResult) -> None:
        """Add a batch's gradients."""
        self.propagate(result.loss)

    def update(self, result: StepResult) -> None:
        """Change the weights, after the last batch."""
        self.step_optimizer()

    def end(self) -> None:
        """Called after each batch."""

    def propagate(self, loss: Tensor, retain_graph: bool = False) -> None:
        """Backpropagate the batch's share of the loss, under the loss scaler."""
        loss = loss if self._share == 1 else loss * self._share
        self.scaler.scale(loss).backward(retain_graph=retain_graph)
        if self._last:  # Whatever clips the gradients must see the true ones.
            self.scaler.unscale_(self.optimizer)

    def step_optimizer(self) -> None:
        """Step the optimizer, unless the scaled loss has overflowed."""
        groups = self.optimizer.param_groups
        if not self.scaler.is_enabled():
            self.optimizer.step()
        elif any(p.grad is not None for group in groups for p in group["params"]):
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:  # A batch of replayed rows alone, which the scaler would refuse.
            self.scaler.update(self.scaler.get_scale())
