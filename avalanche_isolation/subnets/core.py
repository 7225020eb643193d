"""Which subnetwork answers a sample: the rule for labels, and mixed batches."""

from __future__ import annotations

import threading
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_isolation._errors import refusal
from avalanche_isolation.subnets.bank import Bank, Sharing
from avalanche_isolation.subnets.draft import Draft
from avalanche_isolation.subnets.heads import ABSENT, resize_head
from avalanche_isolation.subnets.layout import analyse
from avalanche_isolation.subnets.modules import named_tensors, overwrite
from avalanche_isolation.subnets.randomness import seeded
from avalanche_isolation.subnets.views import Views

_UNSEEN = -1  # In place of an id, for a label that no subnetwork has.


def _label_tensor(labels: Any, count: int) -> Tensor:
    remedy = "give one whole number, or one for each sample"
    try:
        tensor = torch.as_tensor(labels)
    except (TypeError, ValueError, RuntimeError) as error:
        raise refusal("task label", f"{labels!r} is no number", remedy) from error
    if tensor.is_floating_point() or (tensor.dim() and tensor.shape != (count,)):
        reason = (
            f"{count} samples came with {tensor.dtype} of shape {tuple(tensor.shape)}"
        )
        raise refusal("task label", reason, remedy)
    return tensor


class Core:
    """The state of an isolated model, apart from what Avalanche needs of it.

    :ivar draft: The task in training, if there is one.
    :ivar thread: The thread that trains it. Others get finished subnetworks only.
    :ivar pinned: Let the draft answer in evaluation, though its label is shared.
    :ivar evaluating: Avalanche is evaluating, where unseen labels are expected.
    :ivar batch: The strategy's inputs and labels, for calls that drop the labels.
        The label is a number if the batch is known to be all the draft's own.
    """

    def __init__(
        self,
        module: nn.Module,
        head: str | None,
        router: bool,
        arguments: tuple[int, ...],
    ):
        self.module = module
        self.head = head
        self.router = router
        layout = analyse(module, head, arguments=arguments)
        self.views = Views(Bank.open(module, layout, Sharing(), torch.initial_seed()))
        self.untouched = True  # The module still holds the user's values.
        self.draft: Draft | None = None
        self.thread = 0
        self.pinned = False
        self.evaluating = False
        self.batch: tuple[Tensor, Tensor | int] | None = None

    @property
    def bank(self) -> Bank:
        """What the finished tasks have left."""
        return self.views.bank

    @bank.setter
    def bank(self, bank: Bank) -> None:
        self.views = Views(bank)

    def begin(self, label: int, classes: list[int]) -> Draft:
        """Start a task on this thread."""
        self.untouched, self.thread = False, threading.get_ident()
        self.views = Views(self.bank)  # Training needs the cache's memory.
        self.draft = Draft(self.module, self.bank, label, classes)
        return self.draft

    def rest(self) -> None:
        """End any training, and reset the scratch module to the initial values.

        Nothing of a failed or forgotten task then lingers in a ``state_dict``.
        """
        self.draft, self.pinned, self.batch = None, False, None
        if self.untouched:
            return
        bank, present = self.bank, named_tensors(self.module)
        state = {**bank.ledger.values, **bank.initial}
        if bank.next_id:
            state |= {n: torch.zeros_like(present[n]) for n in bank.layout.resized}
        elif bank.layout.resized:  # The user gets the network back as it was.
            with seeded("head"):
                head = self.module.get_submodule(bank.layout.head)
                resize_head(head, len(state[bank.layout.resized[0]]))
        overwrite(self.module, state)
        self.untouched = not bank.next_id

    def candidates(self, label: int | None, training: bool) -> list[int]:
        """The subnetworks that may answer a label, or any label for ``None``."""
        views = self.views
        draft = self.draft if self.thread == threading.get_ident() else None
        if views.bank.sharing.head:  # One network answers everything.
            newest = max(views.bank.subnetworks, default=_UNSEEN)
            return [newest if draft is None else draft.index]
        finished = views.bank.subnetworks if label is None else views.labels.get(label)
        own = draft is not None and label in (None, draft.label)
        if draft is not None and own and (training or self.pinned or not finished):
            return [draft.index]
        if finished:
            return list(finished)
        if views.labels and not self.evaluating and draft is None:
            warnings.warn(
                f"No subnetwork has the task label {label}, so an untrained head "
                f"answers. The trained labels are {sorted(views.labels)}.",
                stacklevel=2,
            )
        return [_UNSEEN]

    def scores(self, x: Tensor, among: list[int]) -> Tensor:
        """The router's score of each sample for each of the subnetworks ``among``."""
        views = self.views
        if any(views.bank.subnetworks[index].route is None for index in among):
            raise refusal(
                "router",
                f"subnetworks {among} could answer, and the model has no router",
                "give a task label that names one of them, or train with router=True",
            )
        return views.router(among, x.device).scores(x)

    def choose(self, x: Tensor, among: list[int]) -> Tensor:
        """The id of the subnetwork that takes each sample."""
        ids = torch.tensor(among, device=x.device)
        if len(among) == 1 or not len(x):
            return ids[:1].repeat(len(x))
        return ids[self.scores(x, among).argmax(1)]

    def _run(self, index: int, x: Tensor, training: bool) -> Tensor:
        draft = self.draft
        if draft is not None and index == draft.index:
            return draft(x)
        replayed = training and draft is not None
        with torch.set_grad_enabled(torch.is_grad_enabled() and not replayed):
            return self.views.run(None if index == _UNSEEN else index, x)

    def logits(self, x: Tensor, labels: Any, training: bool) -> Tensor:
        """Answer a batch with one label, a label for each sample, or ``None``."""
        values: list[int | None] = [labels]
        if labels is not None and not isinstance(labels, int):
            labels = _label_tensor(labels, len(x))
            values = labels.unique().tolist() or [None]
        among = [self.candidates(value, training) for value in values]
        if len(among) == 1 and (len(among[0]) == 1 or not len(x)):
            return self._run(among[0][0], x, training)
        if len(among) == 1:
            chosen = self.choose(x, among[0])
        else:
            chosen = torch.empty(len(x), dtype=torch.long, device=x.device)
            for value, candidates in zip(values, among, strict=True):
                rows = (labels == value).to(x.device)
                chosen[rows] = self.choose(x[rows], candidates)
        groups = {i: (chosen == i).nonzero()[:, 0] for i in chosen.unique().tolist()}
        parts = [self._run(i, x[rows], training) for i, rows in groups.items()]
        width = max(part.shape[1] for part in parts)
        logits = parts[0].new_full((len(x), width), ABSENT)
        for rows, part in zip(groups.values(), parts, strict=True):
            logits[rows, : part.shape[1]] = part
        return logits
