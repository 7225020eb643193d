"""Sources kept as arrays: ``.npz`` files, and arrays in memory."""

from __future__ import annotations

import hashlib
import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from ..._errors import IsolationError, Problem, raise_any, refusal
from .images import check_pixels
from .source import (
    Source,
    Split,
    class_name,
    digest,
    distinct_names,
    file_hash,
    sorted_classes,
)

_LAYOUT = (
    "save it with numpy.savez(path, x_train=..., y_train=...), adding x_test, y_test "
    "and classes if you have them, each as an array of numbers or strings"
)


def array_split(images: np.ndarray, labels: Sequence[str]) -> Split:
    """Wrap images that are already in memory."""
    contents = hashlib.sha256(images.tobytes()).hexdigest()
    stamp = digest(contents, images.shape, labels)
    return Split(lambda: zip(images, labels, strict=True), len(labels), stamp)


def read_npz(name: str, path: Path) -> Source:
    """Check an ``.npz`` file and read its labels; the images are streamed later."""
    with _archive(path) as archive:
        headers = {}
        for member in archive.namelist():
            if member.endswith(".npy"):
                with archive.open(member) as file:
                    headers[member.removesuffix(".npy")] = _header(file)
        parts = ["train", "test"] if {"x_test", "y_test"} & set(headers) else ["train"]
        raise_any(_check_headers(path, headers, parts))
        with np.load(path) as arrays:
            labels = [_labels(path, f"y_{part}", arrays[f"y_{part}"]) for part in parts]
            classes = arrays.get("classes")
    if labels[0].dtype.kind != labels[-1].dtype.kind:
        reason = "has labels that are names in one part and numbers in the other"
        raise refusal(str(path), reason, "label y_train and y_test alike")
    names = _names(path, np.unique(np.concatenate(labels)), classes)
    sha256 = file_hash(path)
    splits = [
        Split(
            partial(_samples, path, f"x_{part}.npy", [names[y] for y in ys.tolist()]),
            len(ys),
            digest(sha256, part),
        )
        for part, ys in zip(parts, labels, strict=True)
    ]
    test = splits[1] if len(splits) > 1 else None
    return Source(name, splits[0], test, tuple(names.values()), str(path), sha256)


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except IsolationError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        reason = f"is not a readable .npz file ({error})"
        raise refusal(str(path), reason, f"copy it again, or {_LAYOUT}") from error


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    old = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)


def _check_headers(
    path: Path, headers: dict[str, Any], parts: list[str]
) -> Iterator[Problem]:
    for key, (_, _, dtype) in headers.items():
        if dtype.hasobject:
            reason = f"{key} is pickled, and unpickling can run any code"
            yield Problem(str(path), reason, _LAYOUT)
    for part in parts:
        x, y = f"x_{part}", f"y_{part}"
        if x not in headers or y not in headers:
            reason = f"needs {x} and {y}, but holds {', '.join(headers) or 'no array'}"
            yield Problem(str(path), reason, _LAYOUT)
            continue
        shape, count = headers[x][0], headers[y][0]
        if len(shape) not in (3, 4) or not all(shape):
            remedy = "reshape it to NxHxW, NxHxWxC or NxCxHxW, with N above 0"
            yield Problem(str(path), f"{x} has the shape {shape}", remedy)
        elif count not in (shape[:1], (shape[0], 1)):
            reason = f"{y} has the shape {count} for {shape[0]} images"
            remedy = "give one label for each image (argmax turns one-hot rows into it)"
            yield Problem(str(path), reason, remedy)
        try:
            check_pixels(shape[1:])
        except ValueError as error:
            yield Problem(str(path), f"in {x}, {error}", "shrink the images")


def _labels(path: Path, key: str, labels: np.ndarray) -> np.ndarray:
    labels = labels.ravel()
    if labels.dtype.kind in "SU":
        return _text(labels)
    if not (np.isfinite(labels) & (labels == np.trunc(labels * 1.0))).all():
        reason = f"{key} holds values that are not whole numbers"
        raise refusal(str(path), reason, "give each class a number or a name")
    return labels.astype(np.int64)


def _text(array: np.ndarray) -> np.ndarray:
    return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array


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
    path: Path, member: str, labels: list[str]
) -> Iterator[tuple[np.ndarray, str]]:
    with _archive(path) as archive, archive.open(member) as file:
        shape, by_column, dtype = _header(file)
        if by_column:  # Each image is spread over the whole array.
            whole = np.frombuffer(file.read(), dtype).reshape(shape, order="F")
            yield from zip(whole, labels, strict=True)
            return
        step = math.prod(shape[1:]) * dtype.itemsize
        for label in labels:
            yield np.frombuffer(file.read(step), dtype).reshape(shape[1:]), label
