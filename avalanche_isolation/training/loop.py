"""The training loop that all strategies here share."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from avalanche.training.plugins.evaluation import default_evaluator
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn
from torch.optim import Optimizer

from avalanche_isolation._errors import Problem, check_count, raise_any
from avalanche_isolation.benchmarks.loading import batch_loader, can_slice
from avalanche_isolation.engine.step import (
    PRECISIONS,
    StepOptions,
    StepResult,
    TrainingStep,
    unsafe_in_channels_last,
)
from avalanche_isolation.subnets import batches
from avalanche_isolation.training import loaders
from avalanche_isolation.training.signatures import Precision, inherit_arguments

#: The default of ``train_epochs``. It divides into the thirds that pruning takes.
EPOCHS = 9


def step_options(strategy: SupervisedTemplate) -> StepOptions:
    """How a strategy computes a step, whether or not it is one of ours."""
    return getattr(strategy, "_step_options", None) or StepOptions(strategy.device)


def option_problems(options: Mapping[str, Any]) -> list[Problem]:
    """Check those of a loop's options that were given."""
    counts = "train_epochs", "train_mb_size", "eval_mb_size", "accumulate"
    given = {name: options[name] for name in counts if name in options}
    if given.get("eval_mb_size") is None:  # Avalanche then takes train_mb_size.
        given.pop("eval_mb_size", None)
    found = [problem for pair in given.items() for problem in check_count(*pair)]
    if (precision := options.get("precision", "fp32")) not in PRECISIONS:
        reason = f"{precision!r} is unknown"
        found.append(Problem("precision", reason, "give fp32, bf16 or fp16"))
    return found


class _StrategyStep(TrainingStep):
    """A step that calls the strategy's plugins, and its methods that users override."""

    def __init__(self, strategy: BaseLoop):
        options = strategy._step_options
        # Only the precision that we were given is ours to scale.
        super().__init__(
            strategy.optimizer, options.scaler(options.precision == "fp16")
        )
        self.strategy = strategy
        self.arguments: dict[str, Any] = {}

    def begin(self, batch: Any) -> bool:
        strategy = self.strategy
        if strategy._stop_training:
            return False
        strategy.mbatch = batch
        strategy._unpack_minibatch()
        strategy._before_training_iteration(**self.arguments)
        self.optimizer = strategy.optimizer  # A plugin may have replaced it.
        return True

    def forward(self, batch: Any) -> StepResult:
        strategy = self.strategy
        strategy.loss = strategy._make_empty_loss()
        # A user's autocast around all of training would go on using stale weights.
        torch.clear_autocast_cache()
        strategy._before_forward(**self.arguments)
        strategy.mb_output = strategy.forward()
        strategy._after_forward(**self.arguments)
        strategy.loss += strategy.criterion()
        return StepResult(strategy.mb_y, strategy.mb_output, strategy.loss)

    def backward(self, result: StepResult) -> None:
        self.strategy._before_backward(**self.arguments)
        self.strategy.backward()
        self.strategy._after_backward(**self.arguments)

    def update(self, result: StepResult) -> None:
        self.strategy._before_update(**self.arguments)
        self.strategy.optimizer_step()
        self.strategy._after_update(**self.arguments)

    def end(self) -> None:
        self.strategy._after_training_iteration(**self.arguments)


class BaseLoop(SupervisedTemplate):
    """Avalanche's loop with our defaults, loaders and options for a step.

    Inputs may be tuples or dicts, and ``train`` and ``eval`` take the arguments of a
    ``DataLoader``, such as ``collate_fn`` and ``sampler``.

    :param precision: ``"bf16"`` and ``"fp16"`` train under autocast, the second with a
        scaled loss. Weights and evaluation keep the network's own type.
    :param accumulate: The optimizer steps once for so many batches, as it would for
        one large batch. Only the update callbacks become rarer.
    :param channels_last: Train on images in that memory format.
    """

    def __init_subclass__(cls, **kwargs: Any):
        super().__init_subclass__(**kwargs)
        inherit_arguments(
            cls, next(c for c in cls.__mro__[1:] if issubclass(c, BaseLoop))
        )

    def __init__(
        self,
        *,
        model: nn.Module,
        optimizer: Optimizer,
        criterion: Any = None,
        train_mb_size: int = 64,
        train_epochs: int = EPOCHS,
        eval_mb_size: int | None = 256,
        device: str | torch.device = "cpu",
        plugins: Sequence[Any] | None = None,
        evaluator: Any = default_evaluator,
        eval_every: int = -1,
        peval_mode: str = "epoch",
        precision: Precision = "fp32",
        accumulate: int = 1,
        channels_last: bool = False,
        **kwargs: Any,
    ):
        raise_any(option_problems({"precision": precision, "accumulate": accumulate}))
        super().__init__(
            model=model,
            optimizer=optimizer,
            criterion=criterion,
            device=device,
            plugins=plugins,
            evaluator=evaluator,
            eval_every=eval_every,
            peval_mode=peval_mode,
            train_mb_size=train_mb_size,
            train_epochs=train_epochs,
            eval_mb_size=eval_mb_size,
            **kwargs,
        )
        if evaluator is None:
            # Avalanche's stand-in would copy the experience in every callback.
            self.plugins.remove(self.evaluator)
        at_risk = channels_last and self.device.type == "cpu"
        if unsafe := at_risk and unsafe_in_channels_last(self.model):
            warnings.warn(
                f"channels_last is left off: with it, the CPU's kernel for {unsafe[0]} "
                "(a strided 1x1 convolution of under 16 channels) corrupts memory.",
                stacklevel=2,
            )
        sums = getattr(criterion, "reduction", None) == "sum"
        self._step_options = StepOptions(
            self.device, precision, channels_last and not unsafe, accumulate, sums
        )
        self._train_loader: Any = None  # To tell if a plugin replaces it.

    def train(self, experiences: Any, eval_streams: Any = None, **kwargs: Any) -> Any:
        raise_any(loaders.argument_problems(kwargs))
        return super().train(experiences, eval_streams, **kwargs)

    def eval(self, exp_list: Any, **kwargs: Any) -> Any:
        raise_any(loaders.argument_problems(kwargs))
        return super().eval(exp_list, **kwargs)

    def _before_training_exp(self, **kwargs: Any) -> None:
        self._step = _StrategyStep(self)
        super()._before_training_exp(**kwargs)

    def _to_device(self) -> None:
        self.mbatch: Any = [batches.move(part, self.device) for part in self.mbatch]

    def _unpack_minibatch(self) -> None:
        self._to_device()
        if self.is_training:
            self.mbatch[0] = self._step_options.laid_out(self.mbatch[0])

    def _logits(self) -> Tensor:
        return super().forward()

    def forward(self) -> Tensor:
        return (
            self._step_options.forward(self._logits)
            if self.is_training
            else self._logits()
        )

    def backward(self) -> None:
        self._step.propagate(self.loss, self.retain_graph)

    def optimizer_step(self) -> None:
        self._step.step_optimizer()

    def training_epoch(self, **kwargs: Any) -> None:
        self._step.arguments = kwargs
        for group in self._step_options.grouped(self.dataloader):
            if self._step(group) is None:
                break

    def _loader(self, size: int, options: dict[str, Any]) -> Any:
        """A loader of ``adapted_dataset``, or ``None`` to leave it to Avalanche.

        Avalanche balances task labels. Without them it drops the ``collate_fn`` of the
        dataset, which may pad.
        """
        options = {"pin_memory": self.device.type == "cuda", **options}
        labelled = hasattr(self.experience, "task_labels")
        balanced = labelled and not options.keys() & loaders.IGNORED_BY_AVALANCHE
        if balanced and not can_slice(self.adapted_dataset):
            return None
        return batch_loader(self.adapted_dataset, batch_size=size, **options)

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
