"""The promises of the manual, as a check that runs on any isolating strategy."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn

from avalanche_isolation.benchmarks import named_benchmark
from avalanche_isolation.models import IsolatedModel, LightCNN
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.active.freezing import at_chance
from avalanche_isolation.subnets.randomness import seeded
from avalanche_isolation.training.stock.experiences import Samples, labels_of

_SAMPLES = 128  # Of each task, whose outputs are compared.
# Momentum and weight decay move a weight even where its gradient is zero.
_ADAMW: dict[str, Any] = {"lr": 5e-3, "weight_decay": 0.1}
_ROUNDING = 1e-3  # Kernels sum in another order for another batch size.
# The default stream: enough to learn each task in a second.
_DIGITS: dict[str, Any] = {"image_size": 8, "train_limit": 256, "test_limit": 32}


class _Stop(BaseException):
    """Stands for Ctrl-C."""


class _Interrupt(SupervisedPlugin):
    armed = False

    def after_update(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if self.armed:
            self.armed = False
            raise _Stop


def _require(holds: object, promise: str) -> None:
    if not holds:
        raise AssertionError(promise)


class _Runs:
    """A reference run, and the checks that compare other runs with it."""

    def __init__(
        self,
        method: Callable[..., Any],
        network: Callable[[], nn.Module],
        benchmark: Any,
    ):
        self.method, self.network, self.benchmark = method, network, benchmark
        self.stream, self.interrupt = list(benchmark.train_stream), _Interrupt()
        self.expected: list[Tensor] = []
        self.reference = self.build()
        objective = self.reference.model.objective
        device = self.reference.device
        self.batches = [
            next(Samples(e.dataset.eval(), _SAMPLES, objective, device)())
            for e in self.stream
        ]

    def build(self, **options: Any) -> Any:
        torch.manual_seed(0)
        net = self.network()
        optimizer = torch.optim.AdamW(net.parameters(), **_ADAMW)
        options |= {"evaluator": None, "plugins": [self.interrupt]}
        return self.method(model=net, optimizer=optimizer, **options)

    def train(self, strategy: SupervisedTemplate, index: int) -> None:
        torch.manual_seed(index)
        strategy.train(self.stream[index], [self.benchmark.test_stream])

    @torch.no_grad()
    def output(
        self, model: IsolatedModel, index: int, rows: slice = slice(None)
    ) -> Tensor:
        x = batches.select(self.batches[index][0], rows)
        labels = [labels_of(experience)[0] for experience in self.stream]
        if (
            labels.count(labels[index]) > 1 and model.routes
        ):  # The router would join in.
            return batches.main_output(model.predictor.run(index, x))
        return model.eval()(x, labels[index])

    def require_same(self, model: IsolatedModel, tasks: range, promise: str) -> None:
        for index in tasks:
            equal = torch.equal(self.output(model, index), self.expected[index])
            _require(equal, f"{promise}: task {index} answers differently")

    def check_learning(self) -> None:
        model = self.reference.model
        for index, (_, y) in enumerate(self.batches):
            self.train(self.reference, index)
            self.require_same(
                model, range(index), "Later training must not change a task"
            )
            self.expected.append(output := self.output(model, index))
            learned = not at_chance(model.objective, [(output, y)])
            _require(learned, f"Each task must be learned: task {index} is at chance")
            alone = self.output(model, index, slice(1))
            close = torch.allclose(alone, output[:1], rtol=_ROUNDING, atol=_ROUNDING)
            _require(close, "A prediction must not depend on its batch")

    def check_repeating(self, path: Path) -> None:
        """A second run is evaluated, interrupted and resumed, and must end the same."""
        strategy = self.build(eval_every=1)
        self.train(strategy, 0)
        promise = "Equal seeds must give equal results, with or without evaluation"
        self.require_same(strategy.model, range(1), promise)
        strategy.save(path)
        strategy = self.build()
        strategy.restore(path)
        self.interrupt.armed = True
        with suppress(_Stop):
            self.train(strategy, 1)
        self.require_same(
            strategy.model, range(1), "An interruption must leave tasks intact"
        )
        for index in range(1, len(self.stream)):
            self.train(strategy, index)
        promise = (
            "A run that was restored and interrupted must end like an unbroken one"
        )
        self.require_same(strategy.model, range(len(self.stream)), promise)

    def check_storing(self, path: Path) -> None:
        model, tasks = self.reference.model, range(len(self.stream))
        model.save(path)
        usage, data = model.usage(), path.read_bytes()
        tensors = len(data) - 8 - int.from_bytes(data[:8], "little")
        counted = usage.stored_bytes + usage.router_bytes
        _require(tensors == counted, "The reported size must count all that is stored")
        own = {"router": model.predictor.router, "objective": model.objective}
        loaded = IsolatedModel.load(
            path, self.network().to(self.reference.device), **own
        )
        self.require_same(loaded, tasks, "A saved model must come back whole")
        extra = model.predictor.store.layout.calling.arguments
        for index in tasks:
            with torch.no_grad():
                output = batches.call(
                    model.export(index), self.batches[index][0], extra
                )
            equal = torch.equal(batches.main_output(output), self.expected[index])
            _require(equal, f"An export must answer as task {index} does")
        loaded.forget(0)
        self.require_same(
            loaded, tasks[1:], "Forgetting a task must not change another"
        )


def check_strategy(
    method: Callable[..., Any],
    *,
    network: Callable[[], nn.Module] | None = None,
    benchmark: Any = None,
) -> None:
    """Check that a strategy keeps the promises of the manual, in two short runs.

    It checks that:

    - each task is learned, and its outputs then stay bit-identical;
    - a prediction does not depend on its batch;
    - evaluation and test data change nothing;
    - an interruption loses nothing;
    - equal seeds give equal results;
    - saving, restoring, exporting and forgetting are exact.

    :param method: Builds the strategy from ``model``, ``optimizer``, ``plugins``,
        ``evaluator`` and ``eval_every``. Give the class, or a ``partial`` of it.
    :param network: Builds a fresh network. The default is a small CNN with BatchNorm.
    :param benchmark: Two tasks or more that suit the network, each with its own task
        label. The default is three small tasks of digits.
    :raises AssertionError: With the first promise that is broken.
    """
    if benchmark is None:
        benchmark = named_benchmark("digits", **_DIGITS)
    with (
        seeded("check"),
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "No loggers specified")
        runs = _Runs(method, network or (lambda: LightCNN(8, image_size=8)), benchmark)
        runs.check_learning()
        runs.check_repeating(Path(folder, "run"))
        runs.check_storing(Path(folder, "model"))
