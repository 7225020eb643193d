"""Gates: the part of a method that learns while the task trains."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from avalanche_isolation.subnets.active.layers import Layer
from avalanche_isolation.subnets.active.trial import Trial
from avalanche_isolation.subnets.weights import TaskWeights


@dataclass(frozen=True)
class Step:
    """One training step, as a gate sees it.

    :param progress: The share of the time before pruning that has passed.
    :param lr: The present learning rate of the user's first parameter group.
    :param error: Gives 1 minus the objective's score on the batch.
    :param fullness: The batch's samples, as a share of the usual number.
    """

    progress: float
    lr: float
    error: Callable[[], Tensor]
    fullness: float = 1.0


class Gate(nn.Module):
    """The part of a policy that acts while the task trains, until it is pruned.

    Every method has a default that does nothing. A gate with parameters sets
    ``optimizer``; the user's optimizer never holds them.

    Freezing a task must not change what it computes, other than by pruning. So it is an
    error if :meth:`forward` makes a change that :meth:`settle` does not write. A soft
    mask may become a hard one only if some epochs follow the pruning.

    :ivar lr_factor: If set, ``optimizer`` gets this multiple of the user's learning
        rate at every step.
    :ivar done: Set it to end the task's training before the next epoch.
    :cvar stored_attributes: What a run saves of the gate of an open online task, beside
        its parameters, buffers and optimizer: each key in the file, with the name of
        its attribute. ``None`` saves every public attribute that is plain data.
    """

    optimizer: torch.optim.Optimizer | None = None
    lr_factor: float | None = None
    done = False
    stored_attributes: ClassVar[Mapping[str, str] | None] = None

    def start(self, layers: Mapping[str, Layer]) -> None:
        """Prepare the task's layers before its first step."""

    def forward(
        self, layer: Layer, reused: Tensor, keep: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return a layer's ``reused`` and ``keep``, each multiplied by your own mask.

        It is called in every forward pass, and the layer then computes with ``reused +
        parameter * keep``. ``keep`` starts as ``uint8``. :meth:`settle` must later
        write the same masks. Any other change belongs in :meth:`task_weights`.
        """
        return reused, keep

    def task_weights(self) -> Mapping[str, TaskWeights]:
        """The task's changes to frozen weights, by layer name.

        It is called before every forward pass. The last result is stored with the task.
        """
        return {}

    def penalty(self) -> Tensor | None:
        """A term to add to the loss."""
        return None

    def step(self, layers: Mapping[str, Layer], step: Step) -> None:
        """Act on a batch's gradients, just before the user's optimizer does.

        Under loss scaling they are unscaled, and a step that overflowed is left out.
        """
        if self.optimizer is not None:
            if self.lr_factor is not None:
                self.optimizer.param_groups[0]["lr"] = self.lr_factor * step.lr
            self.optimizer.step()
            self.optimizer.zero_grad()

    def end_epoch(self, layers: Mapping[str, Layer], trial: Trial) -> None:
        """Called after each epoch before pruning."""

    def settle(self, layers: Mapping[str, Layer]) -> None:
        """Called once before pruning, after which the gate is dropped.

        Write the final masks here, with each layer's ``set_reuse`` and ``set_keep``.
        """
