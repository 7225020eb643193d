"""The training loop that all strategies here share."""

from __future__ import annotations

from typing import Any, Literal

from avalanche.training.templates import SupervisedTemplate
from torch import Tensor

from avalanche_isolation._errors import Problem, check_count, raise_any
from avalanche_isolation.benchmarks.loading import batch_loader
from avalanche_isolation.subnets.stepping import Stepping

_OPTIONS = ("num_workers", "pin_memory", "persistent_workers")


class WholeBatches(SupervisedTemplate):
    """Slices batches out of this package's streams; other data loads as usual.

    :param precision: ``"bf16"`` trains under autocast. Weights and evaluation keep
        the network's own type.
    :param accumulate: The optimizer steps once for so many batches, as it would for
        one large batch. Only the update callbacks become rarer.
    :param channels_last: Train on images in that memory format.
    """

    def __init__(
        self,
        *,
        precision: Literal["fp32", "bf16"] = "fp32",
        accumulate: int = 1,
        channels_last: bool = False,
        **kwargs: Any,
    ):
        problems = check_count("accumulate", accumulate)
        if precision not in ("fp32", "bf16"):
            reason = f"{precision!r} is unknown"
            problems.append(Problem("precision", reason, "give fp32 or bf16"))
        raise_any(problems)
        super().__init__(**kwargs)
        if kwargs.get("evaluator", ...) is None:
            # Avalanche's stand-in would copy the experience in every callback.
            self.plugins.remove(self.evaluator)
        self._train_loader: Any = None
        self._train_data: Any = None
        sums = getattr(kwargs.get("criterion"), "reduction", None) == "sum"
        self._stepping = Stepping(precision, channels_last, accumulate, sums)
        self._share = 1.0

    def _unpack_minibatch(self) -> None:
        super()._unpack_minibatch()
        if self.is_training:
            self.mbatch[0] = self._stepping.laid_out(self.mbatch[0])

    def _logits(self) -> Tensor:
        return super().forward()

    def forward(self) -> Tensor:
        if not self.is_training:
            return self._logits()
        return self._stepping.logits(self.device, self._logits)

    def backward(self) -> None:
        loss = self.loss if self._share == 1 else self.loss * self._share
        loss.backward(retain_graph=self.retain_graph)

    def training_epoch(self, **kwargs: Any) -> None:
        if self._stepping.accumulate == 1:
            super().training_epoch(**kwargs)
            return
        for group in self._stepping.grouped(self.dataloader):
            for place, (self.mbatch, self._share) in enumerate(group):
                if self._stop_training:
                    return
                self._iteration(place == 0, place == len(group) - 1, kwargs)

    def _iteration(self, first: bool, last: bool, kwargs: dict[str, Any]) -> None:
        self._unpack_minibatch()
        self._before_training_iteration(**kwargs)
        if first:
            self.optimizer.zero_grad()
        self.loss = self._make_empty_loss()
        self._before_forward(**kwargs)
        self.mb_output = self.forward()
        self._after_forward(**kwargs)
        self.loss += self.criterion()
        self._before_backward(**kwargs)
        self.backward()
        self._after_backward(**kwargs)
        if last:
            self._before_update(**kwargs)
            self.optimizer_step()
            self._after_update(**kwargs)
        self._after_training_iteration(**kwargs)

    def _loader(self, size: int, shuffle: bool, options: dict[str, Any]) -> Any:
        """A loader of ``adapted_dataset``, or ``None`` to leave it to Avalanche."""
        return batch_loader(
            self.adapted_dataset, batch_size=size, shuffle=shuffle, **options
        )

    def _loads(
        self, size: int, shuffle: bool, given: dict[str, Any], *more: str
    ) -> bool:
        options = {name: given[name] for name in (*_OPTIONS, *more) if name in given}
        loader = self._loader(size, given.get("shuffle", shuffle), options)
        if loader is not None:
            self.dataloader = loader
        return loader is not None

    def make_train_dataloader(self, **kwargs: Any) -> None:
        if not self._loads(self.train_mb_size, True, kwargs, "drop_last"):
            super().make_train_dataloader(**kwargs)
        # To tell if a plugin replaces either.
        self._train_loader, self._train_data = self.dataloader, self.adapted_dataset

    def make_eval_dataloader(self, **kwargs: Any) -> None:
        if not self._loads(self.eval_mb_size, False, kwargs):
            super().make_eval_dataloader(**kwargs)
