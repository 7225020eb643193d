"""The training loop that all strategies here share: whole batches, and precision."""

from __future__ import annotations

from typing import Any, Literal

import torch
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor

from avalanche_isolation._errors import refusal
from avalanche_isolation.benchmarks.loading import batch_loader

_OPTIONS = ("num_workers", "pin_memory", "persistent_workers")


class WholeBatches(SupervisedTemplate):
    """Slices batches out of this package's streams; other data loads as usual.

    :param precision: ``"bf16"`` trains under autocast. Weights and evaluation keep
        the network's own type.
    """

    def __init__(self, *, precision: Literal["fp32", "bf16"] = "fp32", **kwargs: Any):
        if precision not in ("fp32", "bf16"):
            raise refusal("precision", f"{precision!r} is unknown", "give fp32 or bf16")
        super().__init__(**kwargs)
        self.precision = precision

    def _logits(self) -> Tensor:
        return super().forward()

    def forward(self) -> Tensor:
        if self.precision == "fp32" or not self.is_training:
            return self._logits()
        with torch.autocast(self.device.type, torch.bfloat16):
            return self._logits().float()

    def _slices(
        self, size: int, shuffle: bool, given: dict[str, Any], *more: str
    ) -> bool:
        options = {name: given[name] for name in (*_OPTIONS, *more) if name in given}
        shuffle = given.get("shuffle", shuffle)
        loader = batch_loader(
            self.adapted_dataset, batch_size=size, shuffle=shuffle, **options
        )
        if loader is not None:
            self.dataloader = loader
        return loader is not None

    def make_train_dataloader(self, **kwargs: Any) -> None:
        if not self._slices(self.train_mb_size, True, kwargs, "drop_last"):
            super().make_train_dataloader(**kwargs)
        self._train_loader = self.dataloader  # To tell if a plugin replaces it.

    def make_eval_dataloader(self, **kwargs: Any) -> None:
        if not self._slices(self.eval_mb_size, False, kwargs):
            super().make_eval_dataloader(**kwargs)
