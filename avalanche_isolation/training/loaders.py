"""Loading whole batches where a dataset allows it."""

from __future__ import annotations

from typing import Any

from avalanche.training.templates import SupervisedTemplate

from avalanche_isolation.benchmarks.loading import batch_loader

_OPTIONS = ("num_workers", "pin_memory", "persistent_workers")


class WholeBatches(SupervisedTemplate):
    """Slices batches out of this package's streams; other data loads as usual."""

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

    def make_eval_dataloader(self, **kwargs: Any) -> None:
        if not self._slices(self.eval_mb_size, False, kwargs):
            super().make_eval_dataloader(**kwargs)
