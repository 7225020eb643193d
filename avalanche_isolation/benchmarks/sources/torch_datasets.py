"""Sources given as PyTorch datasets."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from operator import length_hint
from typing import Any

from torch.utils.data import ConcatDataset, IterableDataset, Subset

from ..._errors import IsolationError, refusal
from ...subnets.objectives import Objective
from .source import Source, Split, distinct_names
from .targets import labelled


def is_dataset(candidate: object) -> bool:
    """Tell a dataset from a name, a path or a pair."""
    builtin = isinstance(candidate, str | bytes | tuple | list | dict)
    return hasattr(candidate, "__getitem__") and not builtin


def read_datasets(name: str, datasets: Sequence[Any], objective: Objective) -> Source:
    """Wrap a training set and any test set, of ``(image, target, ...)`` samples.

    Labels come from the samples, because ``.targets`` may be absent, misshapen or,
    behind a ``Subset`` or a target transform, wrong. Each dataset's labels are
    named by its own ``.classes``, also inside a ``ConcatDataset``, so a class that
    one lacks shifts no other.
    """
    from avalanche.benchmarks.utils import AvalancheDataset  # Seconds to import.

    # Without eval(), one draw of the dataset's augmentation would be kept.
    datasets = [d.eval() if isinstance(d, AvalancheDataset) else d for d in datasets]
    members = [member for dataset in datasets for member in _members(dataset)]
    own = {id(member): _class_names(member) for member in members}
    lists, notes = set(own.values()) - {()}, []
    classes = next(iter(lists)) if len(lists) == 1 else ()
    if len(lists) < 2:
        own = dict.fromkeys(own, classes)
    elif not all(own.values()) or not objective.has_classes:
        own = dict.fromkeys(own, ())
        notes.append(
            "its datasets name their classes differently, but are matched by class "
            "id; check that each id means the same in all of them"
        )
    splits = []
    for dataset in datasets:
        samples = partial(_samples, name, objective, dataset, own)
        image = (
            None if isinstance(dataset, IterableDataset) else partial(_image, dataset)
        )
        splits.append(Split(samples, length_hint(dataset), image=image))
    return Source(name, splits, classes, notes=tuple(notes))


def _image(dataset: Any, row: int) -> Any:
    return dataset[row][0]


def _members(dataset: Any) -> list[Any]:
    """List the datasets that subsets and concatenations are made of."""
    if isinstance(dataset, Subset):
        return _members(dataset.dataset)
    if isinstance(dataset, ConcatDataset) and not hasattr(dataset, "classes"):
        return [member for part in dataset.datasets for member in _members(part)]
    return [dataset]


def _member_of(dataset: Any, row: int) -> Any:
    """Find the one of :func:`_members` that holds a row."""
    if isinstance(dataset, Subset):
        inner: Any = dataset.dataset
        return _member_of(inner, int(dataset.indices[row]) % len(inner))
    if isinstance(dataset, ConcatDataset) and not hasattr(dataset, "classes"):
        part = bisect_right(dataset.cumulative_sizes, row)
        start = dataset.cumulative_sizes[part - 1] if part else 0
        return _member_of(dataset.datasets[part], row - start)
    return dataset


def _class_names(dataset: Any) -> tuple[str, ...]:
    classes = getattr(dataset, "classes", None)
    relabelled = getattr(dataset, "target_transform", None)
    if relabelled or not isinstance(classes, list | tuple):
        return ()
    # torchvision calls MNIST's classes "0 - zero", and other digit sets' "0".
    return distinct_names(re.sub(r"^(\d) - [a-z]+$", r"\1", str(c)) for c in classes)


def _samples(
    place: str, objective: Objective, dataset: Any, names: dict[int, tuple[str, ...]]
) -> Iterator[tuple[Any, str]]:
    row = 0
    try:
        indexed = not isinstance(dataset, IterableDataset)
        for sample in (
            map(dataset.__getitem__, range(len(dataset))) if indexed else dataset
        ):
            own, where = names[id(_member_of(dataset, row))], f"{place}, sample {row}"
            yield labelled(where, objective, sample[0], sample[1], own)
            row += 1
    except IsolationError:
        raise
    except Exception as error:  # The user's own code may raise anything.
        reason = f"sample {row} cannot be read ({type(error).__name__}: {error})"
        remedy = "make each sample an (image, target) pair"
        raise refusal(place, reason, remedy) from error
