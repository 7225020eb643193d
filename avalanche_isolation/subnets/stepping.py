"""How a training step is computed, in the strategy's loop and in trials alike."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Stepping:
    """The options of a step. None of them touches the weights' type or evaluation.

    :param accumulate: The number of batches whose gradients make one step.
    :param sums: Whether the criterion adds up a batch's losses, and takes no mean.
    """

    precision: str = "fp32"
    channels_last: bool = False
    accumulate: int = 1
    sums: bool = False

    def laid_out(self, x: Tensor) -> Tensor:
        """Images in the chosen memory format, which convolutions then pass on."""
        if self.channels_last and x.dim() == 4:
            # ``contiguous`` would leave a one-channel batch as it is.
            return x.clone(memory_format=torch.channels_last)
        return x

    def logits(self, device: torch.device, forward: Callable[[], Tensor]) -> Tensor:
        """Run ``forward`` in the chosen precision."""
        if self.precision == "fp32":
            return forward()
        with torch.autocast(device.type, torch.bfloat16):
            return forward().float()

    def steps(self, batches: int) -> int:
        """The number of steps in an epoch of so many batches."""
        return -(-batches // self.accumulate)

    def grouped(
        self, batches: Iterable[Sequence[Any]]
    ) -> Iterator[list[tuple[Any, float]]]:
        """Each step's batches, with their weights in its loss."""
        rest = iter(batches)
        while group := list(itertools.islice(rest, self.accumulate)):
            total = sum(len(batch[1]) for batch in group)
            yield [(b, 1 if self.sums else len(b[1]) / total) for b in group]
