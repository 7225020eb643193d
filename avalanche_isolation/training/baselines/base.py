"""What all the baselines share: batches, a fresh optimizer state, checkpoints."""

from __future__ import annotations

import json
import os
from typing import Any

import torch
from avalanche.training.supervised import Naive
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from avalanche_isolation._errors import refusal
from avalanche_isolation._files import atomic_path
from avalanche_isolation.training.baselines.heads import PerTask, TaskHeads
from avalanche_isolation.training.loop import WholeBatches
from avalanche_isolation.training.norms import NormCalibrationPlugin

_FORMAT = "avalanche-isolation-baseline/1"


def section(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the tensors under ``prefix/``, without it."""
    start = f"{prefix}/"
    return {k[len(start) :]: v for k, v in tensors.items() if k.startswith(start)}


class Baseline(WholeBatches, Naive):
    """Avalanche's ``Naive``, loading and optimizing as the isolation methods do."""

    def __init__(self, **kwargs: Any):
        kwargs = {"train_mb_size": 64, "train_epochs": 9, "eval_mb_size": 256, **kwargs}
        # First, so that LwF's teacher and EWC's Fisher estimate get the new statistics.
        kwargs["plugins"] = [NormCalibrationPlugin(), *(kwargs.get("plugins") or ())]
        super().__init__(**kwargs)

    @property
    def told_experience(self) -> bool:
        """Whether a test sample comes with its experience, on any kind of stream."""
        return isinstance(self.model, PerTask) and self.model.by_experience

    def _logits(self) -> Tensor:
        if self.told_experience:
            return self.model(self.mb_x, self.experience.logging().current_experience)
        return super()._logits()

    def make_optimizer(self, **kwargs: Any) -> None:
        if isinstance(self.model, TaskHeads):
            self.model._join(self.optimizer)
        super().make_optimizer(**kwargs)

    def check_model_and_optimizer(self, **kwargs: Any) -> None:
        # Momentum left by one task would only disturb the next.
        super().check_model_and_optimizer(**{"reset_optimizer_state": True, **kwargs})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write, between experiences, what :meth:`restore` needs to carry on."""
        tensors = {f"model/{k}": v for k, v in self.model.state_dict().items()}
        tensors |= {"random": torch.get_rng_state(), **self._memory()}
        state = {
            "widths": list(getattr(self.model, "widths", {}).items()),
            "clock": vars(self.clock),
        }
        kind = f"{_FORMAT} {type(self).__name__}"
        with atomic_path(path) as temporary:
            save_file(
                {k: v.detach().cpu().contiguous().clone() for k, v in tensors.items()},
                temporary,
                {"format": kind, "state": json.dumps(state)},
            )

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Continue from a file of :meth:`save`, in a new strategy built alike."""
        remedy = f"give a file written by {type(self).__name__}.save"
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise refusal(str(path), f"it cannot be read ({error})", remedy) from None
        if metadata.get("format") != f"{_FORMAT} {type(self).__name__}":
            raise refusal(str(path), f"its format is {metadata.get('format')}", remedy)
        if self.clock.train_exp_counter:
            raise refusal("restore", "this strategy has trained", "build a new one")
        state = json.loads(metadata["state"])
        for task, width in state["widths"]:
            self.model.add(task, width)
        self.model.load_state_dict(section(tensors, "model"))
        self.model.to(self.device)
        for counter, value in state["clock"].items():
            setattr(self.clock, counter, value)
        self._recall(tensors)
        torch.set_rng_state(tensors["random"])

    def _memory(self) -> dict[str, Tensor]:
        """Return what the method keeps outside the model."""
        return {}

    def _recall(self, tensors: dict[str, Tensor]) -> None:
        """Take back what :meth:`_memory` gave."""
