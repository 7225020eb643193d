"""The training loop that all strategies here share."""

from __future__ import annotations

import warnings
from typing import Any, Literal

import torch
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor

from avalanche_isolation._errors import Problem, check_count, raise_any
from avalanche_isolation.benchmarks.loading import batch_loader
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.active.stepping import (
    PRECISIONS,
    Stepping,
    unsafe_in_channels_last,
)
from avalanche_isolation.training import loaders

Precision = Literal["fp32", "bf16", "fp16"]


def stepping_of(strategy: SupervisedTemplate) -> Stepping:
    """How a strategy computes a step, whether or not it is one of ours."""
    return getattr(strategy, "_stepping", None) or Stepping(strategy.device)


class WholeBatches(SupervisedTemplate):
    """Slices batches out of this package's streams; other data loads as usual.

    Inputs may be tuples or dicts, and ``train`` and ``eval`` take the arguments of a
    ``DataLoader``, such as ``collate_fn`` and ``sampler``.

    :param precision: ``"bf16"`` and ``"fp16"`` train under autocast, the second with a
        scaled loss. Weights and evaluation keep the network's own type.
    :param accumulate: The optimizer steps once for so many batches, as it would for
        one large batch. Only the update callbacks become rarer.
    :param channels_last: Train on images in that memory format.
    """

    def __init__(
        self,
        *,
        precision: Precision = "fp32",
        accumulate: int = 1,
        channels_last: bool = False,
        **kwargs: Any,
    ):
        problems = check_count("accumulate", accumulate)
        if precision not in PRECISIONS:
            reason = f"{precision!r} is unknown"
            problems.append(Problem("precision", reason, "give fp32, bf16 or fp16"))
        raise_any(problems)
        super().__init__(**kwargs)
        if kwargs.get("evaluator", ...) is None:
            # Avalanche's stand-in would copy the experience in every callback.
            self.plugins.remove(self.evaluator)
        at_risk = channels_last and self.device.type == "cpu"
        if unsafe := at_risk and unsafe_in_channels_last(self.model):
            warnings.warn(
                f"channels_last is left off: with it, the CPU's kernel for {unsafe[0]} "
                "(a strided 1x1 convolution of under 16 channels) corrupts memory.",
                stacklevel=2,
            )
        sums = getattr(kwargs.get("criterion"), "reduction", None) == "sum"
        self._stepping = Stepping(
            self.device, precision, channels_last and not unsafe, accumulate, sums
        )
        self._train_loader: Any = None  # To tell if a plugin replaces it.
        self._share, self._completes_step = 1.0, True

    def train(self, experiences: Any, eval_streams: Any = None, **kwargs: Any) -> Any:
        raise_any(loaders.argument_problems(kwargs))
        return super().train(experiences, eval_streams, **kwargs)

    def eval(self, exp_list: Any, **kwargs: Any) -> Any:
        raise_any(loaders.argument_problems(kwargs))
        return super().eval(exp_list, **kwargs)

    def _before_training_exp(self, **kwargs: Any) -> None:
        # Only the precision that we were given is ours to scale.
        self._scaler = self._stepping.scaler(self._stepping.precision == "fp16")
        super()._before_training_exp(**kwargs)

    def _to_device(self) -> None:
        self.mbatch: Any = [batches.move(part, self.device) for part in self.mbatch]

    def _unpack_minibatch(self) -> None:
        self._to_device()
        if self.is_training:
            self.mbatch[0] = self._stepping.laid_out(self.mbatch[0])

    def _before_forward(self, **kwargs: Any) -> None:
        # A user's autocast around all of training would go on using stale weights.
        torch.clear_autocast_cache()
        super()._before_forward(**kwargs)

    def _logits(self) -> Tensor:
        return super().forward()

    def forward(self) -> Tensor:
        return (
            self._stepping.forward(self._logits) if self.is_training else self._logits()
        )

    def backward(self) -> None:
        loss = self.loss if self._share == 1 else self.loss * self._share
        self._scaler.scale(loss).backward(retain_graph=self.retain_graph)
        if self._completes_step:  # Plugins that clip gradients see the true ones.
            self._scaler.unscale_(self.optimizer)

    def optimizer_step(self) -> None:
        parameters = (
            p for group in self.optimizer.param_groups for p in group["params"]
        )
        if not self._scaler.is_enabled():
            self.optimizer.step()
        elif any(parameter.grad is not None for parameter in parameters):
            self._scaler.step(self.optimizer)
            self._scaler.update()
        else:  # A batch of replayed rows alone, which the scaler would refuse.
            self._scaler.update(self._scaler.get_scale())

    def training_epoch(self, **kwargs: Any) -> None:
        if self._stepping.accumulate == 1:
            super().training_epoch(**kwargs)
            return
        for group in self._stepping.grouped(self.dataloader):
            for place, (self.mbatch, self._share) in enumerate(group):
                if self._stop_training:
                    return
                self._completes_step = place == len(group) - 1
                self._iteration(place == 0, kwargs)

    def _iteration(self, first: bool, kwargs: dict[str, Any]) -> None:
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
        if self._completes_step:
            self._before_update(**kwargs)
            self.optimizer_step()
            self._after_update(**kwargs)
        self._after_training_iteration(**kwargs)

    def _loader(self, size: int, options: dict[str, Any]) -> Any:
        """A loader of ``adapted_dataset``, or ``None`` to leave it to Avalanche.

        Avalanche balances task labels. Without them it drops the ``collate_fn`` of the
        dataset, which may pad.
        """
        options = {"pin_memory": self.device.type == "cuda", **options}
        labelled = hasattr(self.experience, "task_labels")
        if labelled and not options.keys() & loaders.IGNORED_BY_AVALANCHE:
            return batch_loader(self.adapted_dataset, batch_size=size, **options)
        return loaders.make_loader(self.adapted_dataset, size, options)

    def make_train_dataloader(self, **kwargs: Any) -> None:
        options = {"shuffle": True, **loaders.loader_options(kwargs)}
        self.dataloader = self._loader(self.train_mb_size, options)
        if self.dataloader is None:
            super().make_train_dataloader(**kwargs)
        self._train_loader = self.dataloader

    def make_eval_dataloader(self, **kwargs: Any) -> None:
        # Periodic evaluation is handed the keywords of ``train``.
        periodic = (*loaders.SAMPLING, "generator") if self._eval_streams else ()
        options = loaders.loader_options(kwargs, "drop_last", *periodic)
        self.dataloader = self._loader(self.eval_mb_size, {"shuffle": False, **options})
        if self.dataloader is None:
            super().make_eval_dataloader(**kwargs)
