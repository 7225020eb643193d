"""Sources kept as ``.npz`` files."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy

from ..._errors import IsolationError, Problem, raise_any, refusal
from ..._files import file_hash
from ...subnets.objectives import Objective
from .images import check_pixels
from .source import (
    TEST_NAMES,
    Source,
    Split,
    class_name,
    counted_note,
    digest,
    distinct_names,
    sorted_classes,
)
from .targets import check_targets, labelled, name_of

_UNREADABLE = (OSError, ValueError, EOFError, MemoryError, BadZipFile, zlib.error)
_LAYOUT = (
    "save it with numpy.savez(path, x_train=..., y_train=...), adding x_test, y_test "
    "and classes if you have them, each as an array of numbers or strings"
)


def read_npz(path: Path, objective: Objective) -> Source:
    """Check an ``.npz`` file and read its targets; the images are streamed later."""
    with _archive(path) as archive:
        headers = {}
        for member in archive.namelist():
            if member.endswith(".npy"):
                with archive.open(member) as file:
                    headers[member.removesuffix(".npy")] = _header(file)
        # Any case will do, and of two spellings the lower-case one is read.
        keys = {key.lower(): key for key in sorted(headers)}
        held_out = [n for n in TEST_NAMES if {f"x_{n}", f"y_{n}"} & set(keys)]
        parts = [
            (keys.get(f"x_{part}", f"x_{part}"), keys.get(f"y_{part}", f"y_{part}"))
            for part in ["train", *held_out[:1]]
        ]
        raise_any(_check_headers(path, headers, parts))
        with np.load(path) as arrays:
            targets = [arrays[y] for _, y in parts]
            classes = arrays[keys["classes"]] if "classes" in keys else None
    for (_, key), values in zip(parts, targets, strict=True):
        check_targets(f"{path}, {key}", objective, values)
    if objective.has_classes:
        names, targets = _class_targets(path, targets, classes)
    else:
        names = () if classes is None else distinct_names(_text(classes).ravel())
    sha256 = file_hash(path)
    splits = [
        Split(
            partial(_samples, path, key, objective, values),
            len(values),
            digest(sha256, key, name_of(objective)),
        )
        for (key, _), values in zip(parts, targets, strict=True)
    ]
    used = {keys.get("classes"), *(key for part in parts for key in part)}
    unused = [key for key in headers if key not in used]
    notes = counted_note(unused, "array(s) are not used")
    return Source(path.stem, splits, names, str(path), sha256, notes)


@contextmanager
def _archive(path: Path) -> Iterator[ZipFile]:
    try:
        with ZipFile(path) as archive:
            yield archive
    except IsolationError:
        raise
    except _UNREADABLE as error:
        reason = f"is not a readable .npz file ({error})"
        raise refusal(str(path), reason, f"copy it again, or {_LAYOUT}") from error


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    old = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)


def _check_headers(
    path: Path, headers: dict[str, Any], parts: list[tuple[str, str]]
) -> Iterator[Problem]:
    for key, (_, _, dtype) in headers.items():
        if dtype.hasobject:
            reason = f"{key} is pickled, and unpickling can run any code"
            yield Problem(str(path), reason, _LAYOUT)
    for x, y in parts:
        if x not in headers or y not in headers:
            reason = f"needs {x} and {y}, but holds {', '.join(headers) or 'no array'}"
            yield Problem(str(path), reason, _LAYOUT)
            continue
        shape, count = headers[x][0], headers[y][0]
        if len(shape) not in (3, 4) or not all(shape):
            remedy = "reshape it to NxHxW, NxHxWxC or NxCxHxW, with N above 0"
            yield Problem(str(path), f"{x} has the shape {shape}", remedy)
        elif count[:1] != shape[:1]:
            reason = f"{y} has the shape {count} for {shape[0]} images"
            remedy = "give one target for each image"
            yield Problem(str(path), reason, remedy)
        try:
            check_pixels(shape[1:])
        except ValueError as error:
            yield Problem(str(path), f"in {x}, {error}", "shrink the images")


def _class_targets(
    path: Path, targets: list[np.ndarray], classes: np.ndarray | None
) -> tuple[tuple[str, ...], list[np.ndarray]]:
    """Return the class names in order, and each part's labels as names."""
    labels = [
        _text(y.ravel()) if y.dtype.kind in "SU" else y.ravel().astype(np.int64)
        for y in targets
    ]
    if labels[0].dtype.kind != labels[-1].dtype.kind:
        reason = "has labels that are names in one part and numbers in the other"
        raise refusal(str(path), reason, "label y_train and y_test alike")
    names = _names(path, np.unique(np.concatenate(labels)), classes)
    named = [np.array([names[y] for y in part.tolist()], object) for part in labels]
    return tuple(names.values()), named


def _text(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "S":
        return np.char.decode(array, "utf-8", "backslashreplace")
    return array


def _names(
    path: Path, labels: np.ndarray, classes: np.ndarray | None
) -> dict[Any, str]:
    """Name each of the distinct ``labels``, in class order."""
    values = labels.tolist()
    if labels.dtype.kind == "U":
        return {label: class_name(label) for label in sorted_classes(values)}
    if classes is None:
        return {label: str(label) for label in values}
    names = distinct_names(_text(classes).ravel())
    if values[0] >= 0 and values[-1] < len(names):
        return {label: names[label] for label in values}
    if len(values) == len(names):
        return dict(zip(values, names, strict=True))
    reason = (
        f"has {len(names)} names in classes for {len(values)} labels that run from "
        f"{values[0]} to {values[-1]}"
    )
    raise refusal(str(path), reason, "make each label an index into classes")


def _samples(
    path: Path, key: str, objective: Objective, targets: np.ndarray
) -> Iterator[tuple[Any, str]]:
    return map(partial(labelled, str(path), objective), _images(path, key), targets)


def _images(path: Path, key: str) -> Iterator[np.ndarray]:
    with _archive(path) as archive, archive.open(f"{key}.npy") as file:
        shape, by_column, dtype = _header(file)
        if by_column:  # Each image is spread over the whole array.
            yield from np.frombuffer(file.read(), dtype).reshape(shape, order="F")
            return
        step = math.prod(shape[1:]) * dtype.itemsize
        for _ in range(shape[0]):
            yield np.frombuffer(file.read(step), dtype).reshape(shape[1:])
