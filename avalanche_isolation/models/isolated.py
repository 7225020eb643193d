"""The wrapper that holds many tasks in one unedited network."""

from __future__ import annotations

import math
import operator
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from avalanche.models import MultiTaskModule
from torch import Tensor, nn

from avalanche_isolation._errors import raise_any, refusal
from avalanche_isolation.models import state
from avalanche_isolation.models.dynamic import hold_still, relabel
from avalanche_isolation.subnets import storage
from avalanche_isolation.subnets.core import Core
from avalanche_isolation.subnets.export import export_routed, export_subnetwork
from avalanche_isolation.subnets.layout import model_problems
from avalanche_isolation.subnets.snapshot import bank_from_tree
from avalanche_isolation.subnets.usage import Released, Usage, measure, released

_NO_LABELS: Any = ...


class IsolatedModel(MultiTaskModule):
    """Gives each training experience a subnetwork of ``module``, and keeps it exact.

    A finished subnetwork runs on its own eval-mode copy, whatever this wrapper's mode.
    ``module`` itself is scratch space for the task in training.

    :param module: Any network that maps a batch to logits.
    :param head: The path of its output layer, such as ``"fc"``. By default it is the
        last linear or convolutional layer that a batch passes.
    :param router: Fit a router, so that samples need no task label.
    :raises IsolationError: With every reason why ``module`` cannot be isolated.
    """

    def __init__(
        self, module: nn.Module, *, head: str | None = None, router: bool = True
    ):
        super().__init__()
        if isinstance(module, IsolatedModel):
            raise refusal("model", "it is isolated already", "use it as it is")
        raise_any(model_problems(module, head))
        self.module = module
        self._core = Core(module, head, router, hold_still(module))
        self._lacks_plugin = False

    def adaptation(self, experience: Any) -> None:
        """Change nothing: the plugin starts each task, and evaluation starts none."""
        self._lacks_plugin = self.training  # Until the plugin says otherwise.

    def forward(self, x: Tensor, task_labels: Any = _NO_LABELS) -> Any:
        """Give each sample the logits of its subnetwork, indexed by class id.

        A label that names one subnetwork selects it. A missing label, or one that
        several share, is routed among the candidates. Classes that a subnetwork
        lacks get -10,000, which also pads a mixed batch.

        :param task_labels: One label, or a tensor with one for each sample. ``None``
            gives Avalanche's dictionary of the logits for every label.
        """
        core = self._core
        if self._lacks_plugin and self.training:
            remedy = "add one, such as GRAPAPlugin(), to the strategy's plugins"
            raise refusal("model", "no isolation plugin started this task", remedy)
        if task_labels is None:
            return self.forward_all_tasks(x)
        if task_labels is _NO_LABELS:
            batch = core.batch
            task_labels = batch[1] if batch is not None and batch[0] is x else None
        return core.logits(x, task_labels, self.training)

    def forward_single_task(self, x: Tensor, task_label: int) -> Tensor:
        """The same as ``model(x, task_label)``."""
        return self.forward(x, task_label)

    def forward_all_tasks(self, x: Tensor) -> dict[int, Tensor]:
        """The same as ``model(x, None)``."""
        draft = self._core.draft
        labels = {*self._core.views.labels, *([] if draft is None else [draft.label])}
        return {label: self.forward(x, label) for label in sorted(labels)}

    @property
    def subnetworks(self) -> dict[int, int]:
        """The task label of each finished subnetwork, by id."""
        return {i: s.label for i, s in self._core.bank.subnetworks.items()}

    @property
    def class_names(self) -> dict[int, dict[int, str]]:
        """The class names of each subnetwork whose benchmark gave them."""
        subnetworks = self._core.bank.subnetworks.items()
        return {i: dict(s.class_names) for i, s in subnetworks if s.class_names}

    @property
    def preprocessing(self) -> dict[str, Any]:
        """How the benchmark prepared the inputs, if it said."""
        return dict(self._core.bank.preprocessing or {})

    @property
    def routes(self) -> bool:
        """Whether a router chooses among subnetworks when labels do not."""
        return self._core.router and not self._core.bank.sharing.head

    def _finished(self) -> list[int]:
        bank = self._core.bank
        if not bank.subnetworks:
            raise refusal("model", "it holds no task", "train an experience first")
        return [max(bank.subnetworks)] if bank.sharing.head else list(bank.subnetworks)

    def route(self, x: Tensor) -> Tensor:
        """The id of the subnetwork that ``model(x)`` uses for each sample."""
        return self._core.choose(x, self._finished())

    def route_scores(self, x: Tensor) -> Tensor:
        """The router's log densities, up to a constant, as samples by subnetwork ids.

        The column of a forgotten subnetwork holds minus infinity.
        """
        among = self._finished()
        scores = self._core.scores(x, among)
        by_id = scores.new_full((len(x), self._core.bank.next_id), -math.inf)
        by_id[:, among] = scores
        return by_id

    def usage(self) -> Usage:
        """What each task owns, reuses and holds privately, and the size in bytes."""
        return measure(self._core.bank)

    def ownership(self) -> dict[str, Tensor]:
        """The id of each shared weight's owner, or -1 where it is free, by layer."""
        return {n: owner.clone() for n, owner in self._core.bank.ledger.owners.items()}

    def keep_ratios(self) -> dict[str, float]:
        """The share of each layer that the task in training sees, or else the last."""
        core = self._core
        if core.draft is not None:
            return core.draft.keep_ratios()
        return core.bank.keep_ratios(self._finished()[-1])

    def export(self, task: int | None = None) -> nn.Module:
        """A plain module that needs neither this package nor Avalanche.

        :param task: A subnetwork id, for a copy of the user's own class that holds
            it alone. Without one, a :class:`torch.fx.GraphModule` that routes.
        """
        bank = self._core.bank
        if task is None:
            among = self._finished()
            if len(among) > 1 and not self.routes:
                remedy = f"name one of {among}, or train with router=True"
                raise refusal("export", "the model has no router", remedy)
            if len(among) > 1:
                return export_routed(bank)
            task = among[0]
        task = operator.index(task)
        return relabel(export_subnetwork(bank, task), bank.get(task).label)

    def forget(self, task: int, *, dry_run: bool = False) -> Released:
        """Drop a subnetwork and free the weights that no other one uses.

        This frees capacity and is no privacy guarantee: weights that later tasks
        reuse stay, and those tasks were shaped by them.

        :param task: A subnetwork id.
        :param dry_run: Only report what would happen.
        """
        core, task = self._core, operator.index(task)
        if core.draft is not None and not dry_run:
            remedy = "forget between calls of train, once that experience is finished"
            raise refusal("forget", "an experience is in training", remedy)
        before = core.bank
        after = before.without(task)
        if not dry_run:
            core.bank = after
            core.rest()
        return released(before, after, task)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the finished tasks to one safetensors file, atomically."""
        if self._core.draft is not None:
            warnings.warn(
                "The experience in training is not finished, so the file lacks it. "
                "Save after train returns, or in a plugin's after_training.",
                stacklevel=2,
            )
        storage.write(path, state.model_tree(self._core))

    @classmethod
    def load(cls, path: str | os.PathLike[str], module: nn.Module) -> IsolatedModel:
        """Open a file that :meth:`save` or ``strategy.save`` wrote, in eval mode.

        :param module: A fresh network of the same architecture; its head may have
            any width. The tasks take its device and floating-point type.
        :raises IsolationError: If the file is damaged, newer or of another
            architecture. ``module`` is then untouched.
        """
        tree = storage.read(path)
        bank = bank_from_tree(tree["model"], module, os.fspath(path))
        hold_still(bank.skeleton)
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(name not in bank.layout.frozen)
        model = cls(module, head=bank.layout.head)
        state.adopt(model._core, bank, tree["router"])
        return model.eval()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        core = self._core
        with torch.no_grad():
            bank = core.bank.converted(fn)
        if bank is not core.bank:
            core.draft, core.bank = None, bank
        return super()._apply(fn, recurse)

    def _save_to_state_dict(
        self, destination: Any, prefix: str, keep_vars: bool
    ) -> None:
        destination.update(state.flat_state(self._core, prefix))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        state.load_flat_state(self._core, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)
