"""An experience's samples, as policies and the router read them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from avalanche.benchmarks import CLExperience
from torch import Tensor

from avalanche_isolation._errors import refusal
from avalanche_isolation.benchmarks.loading import batch_loader
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.objectives import Objective

#: The batch size of a pass that only reads. Smaller batches would be slower.
READING_BATCH = 64
# The share on which searches score and Graft validates. Training hardly misses it.
_HELD_OUT = 0.1


def prepared_targets(y: Any, objective: Objective) -> Tensor:
    """A batch's targets as the objective takes them."""
    if not isinstance(y, Tensor):
        first = y[0] if isinstance(y, tuple | list) and y else y
        reason = f"they are of the type {type(first).__name__}, and no tensor"
        remedy = "give each sample as (x, y), with a class id from 0 or a tensor as y"
        raise refusal("targets", reason, remedy)
    return objective.targets(y)


def outputs_of(
    experience: CLExperience,
    objective: Objective,
    y: Tensor,
    options: Mapping[str, Any],
) -> list[int] | None:
    """The head's outputs that an experience needs, or ``None`` for all that it has.

    :param y: A batch of its targets, which shows if a transform has changed the list.
    :param options: The options of a loader, for targets that are not listed.
    """
    listed = getattr(experience, "classes_in_this_experience", None)
    listed = getattr(experience.dataset, "targets", None) if listed is None else listed
    if objective.exclusive_classes and listed is not None:
        ids = torch.tensor([float(value) for value in listed], dtype=torch.float64)
        classes = objective.outputs([objective.targets(ids)]) or ()
        if set(objective.outputs([y]) or ()) <= set(classes):
            return list(classes)
    samples = Samples(
        experience.dataset.eval(), READING_BATCH, objective, options=options
    )
    outputs = objective.outputs(targets for _, targets in samples())
    return None if outputs is None else sorted(outputs)


def collating(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The ``collate_fn`` among the keywords of ``train``, as a loader's options."""
    return {k: v for k, v in arguments.items() if k == "collate_fn" and v}


def labels_of(experience: CLExperience) -> list[int]:
    """The task labels that an experience's batches carry; 0 if they carry none."""
    listed = getattr(experience, "task_labels", None)
    if listed is None:
        listed = getattr(experience.dataset, "targets_task_labels", [0])
    return sorted({int(value) for value in listed})


def position(experience: CLExperience) -> int:
    """An experience's place in its stream."""
    return experience.logging().current_experience


def _origin(experience: CLExperience) -> tuple[CLExperience, Any]:
    """The whole experience, and its benchmark's ``info`` if that is one of ours."""
    origin = getattr(experience, "origin_experience", None) or experience
    return origin, getattr(getattr(origin, "benchmark", None), "info", None)


def is_unlabelled(experience: CLExperience) -> bool:
    """Whether its benchmark says that the task label 0 stands for no label."""
    return getattr(_origin(experience)[1], "scenario", None) in ("class", "domain")


def described(experience: CLExperience) -> tuple[Any, Any]:
    """The class names and preprocessing, if the benchmark is one of ours."""
    origin, info = _origin(experience)
    names = getattr(info, "class_names", None)
    return (
        (names[position(origin)], info.preprocessing)
        if names and info
        else (None, None)
    )


@dataclass(frozen=True)
class Samples:
    """Shuffled ``(x, y)`` batches of a dataset, one epoch for each call."""

    dataset: Any
    batch_size: int
    objective: Objective
    device: torch.device = field(default=torch.device("cpu"))
    options: Mapping[str, Any] = field(default_factory=dict)

    def _loader(self) -> Any:
        options = {**self.options, "batch_size": self.batch_size, "shuffle": True}
        return batch_loader(self.dataset, **options)

    def __len__(self) -> int:
        return len(self._loader())

    def __call__(self) -> Iterator[tuple[Inputs, Tensor]]:
        for x, y, *_ in self._loader():
            y = prepared_targets(y, self.objective)
            yield batches.move(x, self.device), batches.move(y, self.device)


class Split:
    """The rows of the data that the strategy trains on, with a tenth held out or none.

    :ivar whole: The dataset, with any samples that other plugins have added.
    :ivar own: The experience's own rows.
    :ivar held_out: Those of them that are held out.
    :ivar rest: All rows but those, and ``own_rest`` the experience's own among them.
    :ivar training: The rows that the strategy's loader has at present.
    """

    def __init__(
        self,
        whole: Any,
        experience: CLExperience,
        classes: list[int] | None,
        holds_out: bool,
    ):
        self.whole = whole
        own = torch.ones(len(whole), dtype=torch.bool)
        if len(whole) != len(experience.dataset):
            own = (
                _attribute(whole, "targets_task_labels", 2) == labels_of(experience)[0]
            )
            if classes is not None:
                own &= torch.isin(
                    _attribute(whole, "targets", 1), torch.tensor(classes)
                )
        held, rows = torch.zeros_like(own), own.nonzero()[:, 0]
        if holds_out:
            count = math.ceil(len(rows) * _HELD_OUT)
            held[rows[torch.randperm(len(rows))[:count]]] = True
        rest = ~held | (len(rows) == 1)  # A single sample has to serve both purposes.
        self.own, self.held_out, self.rest, self.own_rest = (
            mask.nonzero()[:, 0].tolist() for mask in (own, held, rest, own & rest)
        )
        self.training = self.rest

    def subset(self, rows: list[int]) -> Any:
        """The dataset of ``rows``."""
        return self.whole if len(rows) == len(self.whole) else self.whole.subset(rows)


def _attribute(dataset: Any, name: str, position: int) -> Tensor:
    """A label of every sample, read from the samples if it is not listed."""
    values = getattr(dataset, name, None)
    if values is None:
        samples = (dataset[index] for index in range(len(dataset)))
        values = (
            sample[position] if len(sample) > position else 0 for sample in samples
        )
    return torch.tensor([int(value) for value in values], dtype=torch.long)
