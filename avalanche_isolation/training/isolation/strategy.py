"""What every isolating strategy does around its plugin."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed import is_initialized
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from avalanche_isolation._errors import IsolationError, Problem, raise_any, refusal
from avalanche_isolation.benchmarks.online import OnlineStream
from avalanche_isolation.engine.checks import optimizer_problems
from avalanche_isolation.engine.ranks import GroupRanks, Ranks
from avalanche_isolation.models import IsolatedModel
from avalanche_isolation.routing import Router
from avalanche_isolation.subnets.head_search import HeadPaths
from avalanche_isolation.subnets.layout import model_problems
from avalanche_isolation.subnets.objectives import Objective, as_objective
from avalanche_isolation.subnets.records import TaskRecord
from avalanche_isolation.training import loaders
from avalanche_isolation.training.isolation import checks, runs
from avalanche_isolation.training.isolation.epochs import EpochDriver
from avalanche_isolation.training.isolation.forward import WithAuxiliaryOutputs
from avalanche_isolation.training.isolation.online import OnlineDriver
from avalanche_isolation.training.isolation.plugin import IsolationPlugin
from avalanche_isolation.training.loop import BaseLoop, option_problems
from avalanche_isolation.training.signatures import constructor

#: A plugin, or what builds it, so that its problems are listed with all others.
Isolation = IsolationPlugin | Callable[[], IsolationPlugin]


def _model_problems(
    model: nn.Module, head: HeadPaths, router: bool | Router, objective: object
) -> list[Problem]:
    if isinstance(model, DistributedDataParallel):
        reason = "it is wrapped in DistributedDataParallel"
        return [Problem("model", reason, "give the network, and distributed=True")]
    if not isinstance(model, IsolatedModel):
        return model_problems(model, head)
    routes = router is True or (router or None) is model.predictor.router
    given = model.objective if objective is None else as_objective(objective)  # type: ignore[arg-type]
    if head is None and routes and given == model.objective:
        return []
    reason = (
        "it is an IsolatedModel already, so head, router and objective come too late"
    )
    return [Problem("model", reason, "give them to IsolatedModel")]


def _made_as_read(experiences: Any) -> bool:
    source = getattr(experiences, "exps_iter", experiences)
    return isinstance(source, Iterator | OnlineStream)


def _built(isolation: Isolation | None) -> IsolationPlugin:
    plugin = isolation() if callable(isolation) else isolation
    if not isinstance(plugin, IsolationPlugin):
        raise refusal(
            "isolation", f"{plugin!r} is no method", "give an IsolationPlugin"
        )
    return plugin


class IsolatingStrategy(BaseLoop):
    """The base of every isolation strategy: Avalanche's training loop and one plugin.

    The arguments below are those of all isolation strategies. Others, such as
    ``train_epochs``, ``device`` and ``evaluator``, are Avalanche's.

    - A subclass that is declared with ``plugin=`` takes that plugin's options.
    - ``train`` and ``eval`` pass a ``DataLoader``'s arguments on, including
      ``collate_fn`` and ``sampler``. Avalanche's own strategies ignore those two, so
      the plugin refuses them there.
    - Under ``eval_every``, the task in training answers for its own experience.
    - If the criterion has a ``weight`` for each class, it is cut to the task's classes.
    - Votes and searches run no plugins. If the criterion needs a plugin's targets, as
      with MixUp, they use the objective's default loss.
    - ``LRSchedulerPlugin`` runs one schedule over the epochs before and after pruning.
    - ``EarlyStoppingPlugin`` starts afresh with each task and after pruning. If it
      stops a task before pruning, the task is still pruned and retrained. It watches a
      per-experience metric only for the task in training.
    - Replay and LwF run, but gain nothing, because finished tasks cannot change.

    :param isolation: The method's :class:`IsolationPlugin`, or what builds it.
    :param model: A plain network, which is wrapped, or an ``IsolatedModel``.
    :param optimizer: Any optimizer over the network's parameters.
    :param head: The path of the network's output layer, if it is not found by itself.
    :param router: Fit a router, so that samples need no task label. It may be your own
        :class:`~avalanche_isolation.routing.Router`.
    :param objective: ``"classification"`` (the default), ``"multilabel"``,
        ``"regression"``, ``"segmentation"``, ``"generation"``, ``"tagging"``, or an
        :class:`~avalanche_isolation.subnets.Objective`.
    :param criterion: The loss; by default the objective's, such as cross-entropy.
    :param plugins: They run before the method's own. The list is not changed.
    :param distributed: Train under ``DistributedDataParallel`` in the default process
        group. Each rank takes ``train_mb_size`` samples a step.
    """

    model: IsolatedModel

    def __init_subclass__(
        cls, plugin: type[IsolationPlugin] | None = None, **kwargs: Any
    ):
        if plugin is not None:
            cls.__init__ = constructor(cls, plugin)  # type: ignore[method-assign]
        super().__init_subclass__(**kwargs)

    def __init__(
        self,
        *,
        isolation: Isolation | None = None,
        model: nn.Module,
        optimizer: Optimizer,
        head: HeadPaths = None,
        router: bool | Router = True,
        objective: str | Objective | None = None,
        criterion: Any = None,
        plugins: Sequence[Any] | None = None,
        distributed: bool = False,
        **options: Any,
    ):
        problems = _model_problems(model, head, router, objective)
        if isinstance(model, nn.Module):
            problems += optimizer_problems(model, optimizer)
        if distributed and not is_initialized():
            remedy = "start with torchrun, and call init_process_group first"
            problems.append(Problem("distributed", "there is no process group", remedy))
        try:
            self._isolation = _built(isolation)
        except IsolationError as error:
            problems += error.problems
        raise_any(problems, option_problems(options))
        if not isinstance(model, IsolatedModel):
            objective = objective or "classification"
            model = IsolatedModel(model, head=head, router=router, objective=objective)
        if model.objective.generates:  # Logits over a vocabulary are large.
            options.setdefault("eval_mb_size", None)
        super().__init__(
            model=model,
            optimizer=optimizer,
            criterion=model.objective.criterion() if criterion is None else criterion,
            plugins=[*(plugins or ()), self._isolation],
            **options,
        )
        self._ranks = GroupRanks(self.device) if distributed else Ranks()
        self._replica: DistributedDataParallel | None = None
        epochs_after = self._isolation.post_prune_epochs
        raise_any(checks.setup_problems(self, IsolationPlugin, epochs_after))

    @property
    def records(self) -> list[TaskRecord]:
        """A :class:`~avalanche_isolation.subnets.TaskRecord` for each finished task."""
        return self._isolation.records

    @property
    def boundaries(self) -> list[int]:
        """How many samples of an online stream were seen when each change was found."""
        return self._isolation.boundaries

    def finish(self) -> None:
        """Freeze the task that an online stream has left open, if there is one."""
        self._isolation.finish()

    def train(self, experiences: Any, eval_streams: Any = None, **kwargs: Any) -> Any:
        """Train as Avalanche does. An experience that fails can be trained again.

        An online stream's last task stays open until :meth:`finish`.
        """
        if eval_streams is None and _made_as_read(experiences):
            eval_streams = []  # Avalanche would list it all, to evaluate on it.
        try:
            return super().train(experiences, eval_streams, **kwargs)
        except BaseException:
            self._isolation._recover(self)
            self._train_cleanup()
            raise
        finally:
            self._replica = None

    def _loader(self, size: int, options: dict[str, Any]) -> Any:
        driver = self._isolation._driver
        if self.is_training and isinstance(self._ranks, GroupRanks):
            reason, remedy = "the ranks share out each epoch themselves", "leave it out"
            raise_any(
                Problem(n, reason, remedy) for n in loaders.SAMPLING if n in options
            )
            return loaders.Shard(self._ranks, self.adapted_dataset, size, options)
        if self.is_training and isinstance(driver, EpochDriver):
            options = loaders.within(
                options, driver.split.training, len(driver.split.whole)
            )
        return super()._loader(size, options)

    def check_model_and_optimizer(self, **kwargs: Any) -> None:
        # An open task keeps its own head in the optimizer, so nothing can have changed.
        driver = self._isolation._driver
        if not (
            isinstance(driver, OnlineDriver)
            and (task := driver.tasks.open)
            and task.trained
        ):
            super().check_model_and_optimizer(**kwargs)

    def _to_device(self) -> None:
        self._criterion.task_forward.to_device()

    def _before_training_exp(self, **kwargs: Any) -> None:
        self._replica = None
        super()._before_training_exp(**kwargs)
        if isinstance(self._ranks, GroupRanks):  # Each task has a head of its own.
            self._replica = DistributedDataParallel(
                WithAuxiliaryOutputs(self.model, self._criterion.task_forward),
                find_unused_parameters=True,
            )

    def _logits(self) -> Tensor:
        if self._replica is not None and self.is_training:
            return self._replica()[0]
        return self._criterion.task_forward()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the run, between experiences, to one safetensors file, atomically.

        It holds the model, the policies' state, the records, the optimizer's and
        schedulers' settings, the clock, the random streams and the history of
        Avalanche's metrics, and no data. The optimizer's moments start afresh with
        each task, so they are saved only for a task that an online stream left open.
        """
        runs.save(path, self, self._isolation)

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Continue from a file of :meth:`save`.

        Build this strategy with the options of the saved one. Only the kinds of its
        policies, optimizer and schedulers are checked. ``clock.train_exp_counter`` then
        gives the index of the next experience.

        :raises IsolationError: If the file does not fit. Nothing has then changed.
        """
        runs.restore(path, self, self._isolation)
