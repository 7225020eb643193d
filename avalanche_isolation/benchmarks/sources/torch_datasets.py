"""Sources given as PyTorch datasets."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial
from operator import length_hint
from typing import Any

import numpy as np
from avalanche.benchmarks.utils import AvalancheDataset
from torch.utils.data import IterableDataset, Subset

from ..._errors import refusal
from .source import Source, Split, class_name, distinct_names


def is_dataset(candidate: object) -> bool:
    """Tell a dataset from a name, a path or a pair."""
    builtin = isinstance(candidate, str | bytes | tuple | list | dict)
    return hasattr(candidate, "__getitem__") and not builtin


def read_datasets(name: str, train: Any, test: Any = None) -> Source:
    """Wrap datasets of ``(image, label, ...)`` samples.

    Labels come from the samples, because ``.targets`` may be absent, misshapen or,
    behind a ``Subset`` or a target transform, wrong. Each dataset's labels are
    named by its own ``.classes``, so a class that one lacks shifts no other.
    """
    datasets = [train] if test is None else [train, test]
    names = [_class_names(dataset) for dataset in datasets]
    if not all(names):
        names = [names[0] or names[-1]] * len(names)
    splits = [
        Split(partial(_samples, name, dataset, own), length_hint(dataset))
        for dataset, own in zip(datasets, names, strict=True)
    ]
    classes = names[0] if names[0] == names[-1] else ()
    return Source(name, splits[0], None if test is None else splits[1], classes)


def _class_names(dataset: Any) -> tuple[str, ...]:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    classes = getattr(dataset, "classes", None)
    if not isinstance(classes, list | tuple) or getattr(
        dataset, "target_transform", None
    ):
        return ()
    # torchvision calls MNIST's classes "0 - zero", and other digit sets' "0".
    return distinct_names(re.sub(r"^(\d) - [a-z]+$", r"\1", str(c)) for c in classes)


def _samples(
    place: str, dataset: Any, names: tuple[str, ...]
) -> Iterator[tuple[Any, str]]:
    row = 0
    try:
        if isinstance(dataset, AvalancheDataset):
            dataset = dataset.eval()  # Else one draw of its augmentation is kept.
        samples = dataset
        if not isinstance(dataset, IterableDataset):
            samples = map(dataset.__getitem__, range(len(dataset)))
        for sample in samples:
            label = np.asarray(sample[1]).item()
            if not isinstance(label, str):
                if label != int(label):
                    raise ValueError(f"the label {label} is not a whole number")
                label = names[int(label)] if 0 <= label < len(names) else int(label)
            yield sample[0], class_name(label)
            row += 1
    except Exception as error:  # The user's own code may raise anything.
        reason = f"sample {row} cannot be read ({type(error).__name__}: {error})"
        remedy = "make each sample an (image, label) pair with a single label"
        raise refusal(place, reason, remedy) from error
