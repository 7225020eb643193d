"""A model's finished tasks, and the one in training."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_isolation._errors import refusal
from avalanche_isolation.engine.predictor import Answer, Predictor
from avalanche_isolation.routing import Router
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.active.task import ActiveTask
from avalanche_isolation.subnets.batches import Calling, Inputs
from avalanche_isolation.subnets.head_search import HeadPaths, guess_head
from avalanche_isolation.subnets.layout import analyse
from avalanche_isolation.subnets.modules import named_tensors, overwrite
from avalanche_isolation.subnets.objectives import Objective
from avalanche_isolation.subnets.randomness import seeded
from avalanche_isolation.subnets.store.sharing import OwnViews
from avalanche_isolation.subnets.store.tasks import TaskStore


class Engine:
    """All the state of an isolated model.

    Each call reads ``finished`` and ``active`` once, so another thread's call is right
    at whatever moment a task begins or ends.

    :param module: The user's network, which the task in training uses as scratch space.
    :param arguments: What its ``forward`` takes after the inputs.
    :ivar finished: The finished tasks.
    :ivar active: The task in training, if there is one. Only its own thread calls it.
    :ivar preview: While a task of an online stream is open, gives the finished tasks
        with a copy of that one.
    :ivar untouched: Whether the module still holds the user's values.
    """

    def __init__(
        self,
        module: nn.Module,
        head: HeadPaths,
        router: Router | None,
        objective: Objective,
        arguments: tuple[int, ...] = (),
    ):
        self.module, self.head = module, head
        layout = analyse(module, guess_head(module, head), Calling(arguments))
        store = TaskStore.open(module, layout, OwnViews(), torch.initial_seed())
        self.finished = Predictor(store, router, objective)
        self.untouched = True
        self.active: ActiveTask | None = None
        self.preview: Callable[[], Predictor] | None = None
        self._thread = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"preview": None}  # It leads to the strategy.

    @property
    def store(self) -> TaskStore:
        """What the finished tasks have left."""
        return self.finished.store

    @property
    def predictor(self) -> Predictor:
        """The tasks that answer: the finished ones, and on its thread an open one."""
        preview = self.preview if self._thread == threading.get_ident() else None
        return self.finished if preview is None else preview()

    @property
    def unfinished(self) -> bool:
        """Whether a task is in training, or open."""
        return self.active is not None or self.preview is not None

    def commit(self, store: TaskStore) -> None:
        """Replace the finished tasks, in one assignment. Cached copies are dropped."""
        self.finished = self.finished.with_store(store)

    def adopt(self, loaded: Predictor) -> None:
        """Make loaded tasks the model's own."""
        for name, parameter in self.module.named_parameters():
            parameter.requires_grad_(name not in loaded.store.layout.frozen)
        self.active, self.preview, self.untouched = None, None, False
        self.finished = loaded

    @torch.no_grad()
    def convert(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Follow ``Module.to``. If a tensor changes, an unfinished task is lost."""
        if (store := self.store.converted(convert)) is not self.store:
            self.active = self.preview = None
            self.commit(store)

    def begin(self, label: int, classes: list[int]) -> ActiveTask:
        """Start a task on this thread."""
        self.untouched = False
        self.resume(task := ActiveTask(self.module, self.store, label, classes))
        return task

    def resume(self, task: ActiveTask) -> None:
        """Train a task on this thread."""
        self.active, self._thread = task, threading.get_ident()

    def pause(self) -> None:
        """Leave an open task as it is, between two of its experiences."""
        self.active = None

    def roll_back(self) -> None:
        """End any training, and reset the scratch module to the initial values.

        Nothing of a failed or forgotten task then lingers in a ``state_dict``.
        """
        self.active = self.preview = None
        if self.untouched:
            return
        store, present = self.store, named_tensors(self.module)
        state, head = {**store.ledger.values, **store.initial}, store.layout.head
        if store.next_id:
            state |= {name: torch.zeros_like(present[name]) for name in head.axes}
        else:  # The user gets the network back as it was.
            with seeded("head"):
                head.resize(self.module, head.width, store.initial)
        overwrite(self.module, state)
        self.untouched = not store.next_id

    def answers(
        self,
        x: Inputs,
        labels: Any,
        *,
        training: bool,
        prefer_active: bool = False,
        unseen_expected: bool = False,
    ) -> list[Answer]:
        """Answer a batch with one task label, a label for each sample, or ``None``.

        :param prefer_active: The task in training answers for its label even outside
            training, though finished tasks have that label too.
        :param unseen_expected: Do not warn of a label that no task has.
        """
        predictor = self.finished
        active = self.active if self._thread == threading.get_ident() else None
        if self.preview is not None and not (training and active is not None):
            predictor, active = self.predictor, None
        values: list[int | None] = [labels]
        if labels is not None and not isinstance(labels, int):
            labels = _label_tensor(labels, batches.count(x))
            values = labels.unique().tolist() or [None]

        store, groups = predictor.store, {}  # type: ignore[var-annotated]
        for label in values:
            among = predictor.among(label)
            if active is not None:
                own = label in (None, active.label)
                wins = training or prefer_active or not among
                if store.sharing.shared_head or (own and wins):
                    among = [active.index]
            elif not among and store.labels and not unseen_expected:
                warnings.warn(
                    f"No subnetwork has the task label {label}, so an untrained head "
                    f"answers. The trained labels are {sorted(store.labels)}.",
                    stacklevel=2,
                )
            groups.setdefault(tuple(among), []).append(label)

        answers = []
        for among, own_labels in groups.items():
            rows = None
            if len(groups) > 1:
                rows = torch.isin(labels, labels.new_tensor(own_labels)).nonzero()[:, 0]
                rows = rows.to(batches.main_input(x).device)
            part = batches.select(x, rows)
            if active is not None and among == (active.index,):
                answers.append(Answer(rows, active(part), active.classes, learns=True))
                continue
            # In training, the rows of finished tasks are replayed and give no gradient.
            replayed = training and active is not None
            with torch.set_grad_enabled(torch.is_grad_enabled() and not replayed):
                found = predictor.answers(part, among, told=own_labels != [None])
                answers += [_within(answer, rows) for answer in found]
        return answers


def _within(answer: Answer, rows: Tensor | None) -> Answer:
    """An answer to ``rows`` of a batch, as a part of that batch."""
    if rows is None:
        return answer
    return answer._replace(rows=batches.select(rows, answer.rows))


def _label_tensor(labels: Any, count: int) -> Tensor:
    remedy = "give one whole number, or one for each sample"
    try:
        tensor = torch.as_tensor(labels)
    except (TypeError, ValueError, RuntimeError) as error:
        raise refusal("task label", f"{labels!r} is no number", remedy) from error
    if tensor.is_floating_point() or (tensor.dim() and tensor.shape != (count,)):
        reason = f"{count} samples came with {batches.describe(tensor)}"
        raise refusal("task label", reason, remedy)
    return tensor
