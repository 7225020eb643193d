"""What every isolating strategy does around its plugin."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed import is_initialized
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from avalanche_isolation._errors import (
    IsolationError,
    Problem,
    check_count,
    raise_any,
    refusal,
)
from avalanche_isolation.benchmarks.loading import Batches
from avalanche_isolation.models import IsolatedModel, state
from avalanche_isolation.subnets import storage
from avalanche_isolation.subnets.layout import model_problems
from avalanche_isolation.subnets.randomness import set_random_state
from avalanche_isolation.subnets.records import TaskRecord
from avalanche_isolation.subnets.snapshot import bank_from_tree
from avalanche_isolation.training.loop import WholeBatches
from avalanche_isolation.training.plugins import IsolationPlugin, checks, neighbours
from avalanche_isolation.training.ranks import GroupRanks, Ranks, Shard


def _model_problems(model: nn.Module, head: str | None, router: bool) -> list[Problem]:
    if isinstance(model, DistributedDataParallel):
        reason = "it is wrapped in DistributedDataParallel"
        return [Problem("model", reason, "give the network, and distributed=True")]
    if not isinstance(model, IsolatedModel):
        return model_problems(model, head)
    if head is None and (router or not model._core.router):
        return []
    reason = "it is an IsolatedModel already, so head and router come too late"
    return [Problem("model", reason, "give them to IsolatedModel")]


class IsolatingStrategy(WholeBatches):
    """A ``SupervisedTemplate`` over one isolation plugin.

    It also takes ``precision``, ``accumulate`` and ``channels_last``, and Avalanche's
    keywords, such as ``device`` and ``evaluator``.

    :param model: A plain network, which is wrapped, or an ``IsolatedModel``.
    :param head: The path of the network's output layer, if it is not found by itself.
    :param router: Fit a router, so that samples need no task label.
    :param criterion: Cross-entropy by default.
    :param plugins: They run before the method's own. The list is not changed.
    :param distributed: Train under ``DistributedDataParallel`` in the default process
        group. Each rank takes ``train_mb_size`` samples a step.
    :raises IsolationError: With every problem of the model and the options.
    """

    model: IsolatedModel

    def __init__(
        self,
        *,
        _plugin: Callable[[], IsolationPlugin],
        model: nn.Module,
        optimizer: Optimizer,
        head: str | None = None,
        router: bool = True,
        criterion: Any = None,
        train_mb_size: int = 64,
        train_epochs: int = 9,
        eval_mb_size: int | None = 256,
        plugins: Sequence[Any] | None = None,
        distributed: bool = False,
        **kwargs: Any,
    ):
        problems = _model_problems(model, head, router)
        if isinstance(model, nn.Module):
            problems += checks.optimizer_problems(model, optimizer)
        if distributed and not is_initialized():
            remedy = "start with torchrun, and call init_process_group first"
            problems.append(Problem("distributed", "there is no process group", remedy))
        try:
            self._isolation = _plugin()
        except IsolationError as error:
            problems += error.problems
        raise_any(
            problems,
            check_count("train_epochs", train_epochs),
            check_count("train_mb_size", train_mb_size),
            check_count("eval_mb_size", 1 if eval_mb_size is None else eval_mb_size),
        )
        if not isinstance(model, IsolatedModel):
            model = IsolatedModel(model, head=head, router=router)
        super().__init__(
            model=model,
            optimizer=optimizer,
            criterion=nn.CrossEntropyLoss() if criterion is None else criterion,
            train_mb_size=train_mb_size,
            train_epochs=train_epochs,
            eval_mb_size=eval_mb_size,
            plugins=[*(plugins or ()), self._isolation],
            **kwargs,
        )
        self._ranks = GroupRanks(self.device) if distributed else Ranks()
        self._replica: DistributedDataParallel | None = None
        epochs_after = self._isolation.post_prune_epochs
        raise_any(checks.setup_problems(self, IsolationPlugin, epochs_after))

    @property
    def records(self) -> list[TaskRecord]:
        """The votes, probes and rate of each finished experience."""
        return self._isolation.records

    def train(self, experiences: Any, eval_streams: Any = None, **kwargs: Any) -> Any:
        """Train as Avalanche does. An experience that fails can be trained again."""
        try:
            return super().train(experiences, eval_streams, **kwargs)
        except BaseException:
            self._isolation._recover(self)
            self._train_cleanup()
            raise
        finally:
            self._replica = None

    def _loader(self, size: int, shuffle: bool, options: dict[str, Any]) -> Any:
        if self.is_training and isinstance(self._ranks, GroupRanks):
            return Shard(self._ranks, self.adapted_dataset, size, shuffle, options)
        return super()._loader(size, shuffle, options)

    def _unpack_minibatch(self) -> None:
        super()._unpack_minibatch()
        sliced = isinstance(self.dataloader, Batches)
        if self.is_training and sliced and self.dataloader is self._train_loader:
            self._isolation._vouch_for(self.mbatch, self._train_data)

    def _before_training_exp(self, **kwargs: Any) -> None:
        self._replica = None
        super()._before_training_exp(**kwargs)
        if isinstance(self._ranks, GroupRanks):  # Each task has a head of its own.
            self._replica = DistributedDataParallel(
                self.model, find_unused_parameters=True
            )

    def _logits(self) -> Tensor:
        if self._replica is not None and self.is_training:
            return self._replica(self.mb_x)
        batch = self.model._core.batch
        if batch is not None and batch[0] is self.mb_x:
            return self.model(*batch)
        return super()._logits()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the run, between experiences, to one safetensors file, atomically.

        It holds the model, the policies' state, the records, the optimizer's and
        schedulers' settings, the clock and the random streams, and no data. The
        optimizer's moments start afresh with each experience, so none are needed.
        """
        if self.model._core.draft is not None:
            remedy = "save between calls of train, or in a plugin's after_training"
            raise refusal("save", "an experience is in training", remedy)
        for plugin in self.plugins:
            if hasattr(plugin, "storage_policy"):
                name = type(plugin).__name__
                warnings.warn(f"The samples in {name} are not saved.", stacklevel=2)
        run = self._isolation._state(self) | {
            "method": self._method(),
            "records": [record.to_dict() for record in self.records],
        }
        storage.write(path, state.model_tree(self.model._core) | {"run": run})

    def _method(self) -> str:
        plugin, schedule = self._isolation, neighbours.schedule_state(self)
        parts = plugin.reuse, plugin.allocation, self.optimizer
        return (
            f"{', '.join(type(part).__name__ for part in parts)}, "
            f"{len(schedule['groups'])} parameter group(s) and "
            f"{len(schedule['schedulers'])} scheduler(s)"
        )

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Continue from a file of :meth:`save`, in a strategy built alike.

        ``clock.train_exp_counter`` then gives the next experience.

        :raises IsolationError: If the file does not fit. Nothing has then changed.
        """
        place, core = os.fspath(path), self.model._core
        tree = storage.read(path)
        if "run" not in tree:
            reason = "it holds a model and no run"
            raise refusal(place, reason, "open it with IsolatedModel.load")
        run = tree["run"]
        if run["method"] != self._method():
            reason = f"it was run with {run['method']}, not with {self._method()}"
            raise refusal(place, reason, "build the strategy as it was built then")
        bank = bank_from_tree(tree["model"], core.module, place)
        self._isolation._set_state(self, run)
        self._isolation.records = [TaskRecord.from_dict(r) for r in run["records"]]
        state.adopt(core, bank, tree["router"])
        set_random_state(run["random"])
