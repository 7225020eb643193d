"""Inputs and outputs of any structure: a tensor, a tuple, a dict or an object."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from avalanche_isolation._errors import refusal

#: A batch of inputs: a tensor, or a tuple or dict of tensors with a row a sample.
Inputs = Any
#: The name or position of one part of a structure, or ``None`` for the whole.
Key = str | int | None

_MAIN_INPUTS = ("input_ids", "pixel_values", "input_values", "input_features")
_MAIN_OUTPUTS = ("logits", "out", "output", "predictions")


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply ``function`` to every tensor in ``value``, and keep the structure."""

    def on_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return function(leaf)
        if isinstance(leaf, Mapping):  # Such as a tokenizer's BatchEncoding.
            return tree_map(on_leaf, dict(leaf))
        if is_dataclass(leaf) or isinstance(leaf, SimpleNamespace):
            leaf = copy.copy(leaf)
            vars(leaf).update(tree_map(on_leaf, vars(leaf)))
        return leaf

    return function(value) if isinstance(value, Tensor) else tree_map(on_leaf, value)


def tensors_in(value: Any) -> list[Tensor]:
    """Every tensor in ``value``."""
    found: list[Tensor] = []
    map_tensors(lambda tensor: found.append(tensor) or tensor, value)  # type: ignore[func-returns-value]
    return found


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else getattr(value, "__dict__", {})


def part(value: Any, key: Key) -> Any:
    """The part of ``value`` that :func:`input_key` or :func:`output_key` named."""
    return value if key is None else _parts(value)[key]


def _main_key(value: Any, preferred: tuple[str, ...], place: str) -> Key:
    if isinstance(value, Tensor):
        return None
    ranks = {k: v.dim() for k, v in _parts(value).items() if isinstance(v, Tensor)}
    keys = [key for key in preferred if key in ranks]
    keys += [key for least in (2, 1) for key in ranks if ranks[key] >= least]
    if not keys:
        reason = f"a {type(value).__name__} holds no tensor with a row for each sample"
        raise refusal(place, reason, "use a tensor, or a flat tuple or dict of tensors")
    return keys[0]


def input_key(x: Inputs) -> Key:
    """Where the samples themselves are, as opposed to their masks or lengths."""
    return _main_key(x, _MAIN_INPUTS, "inputs")


def output_key(output: Any) -> Key:
    """Where the logits or predictions are: under a usual name, or else first."""
    return _main_key(output, _MAIN_OUTPUTS, "the model's output")


def main_input(x: Inputs) -> Tensor:
    """The tensor under :func:`input_key`."""
    return part(x, input_key(x))


def main_output(output: Any) -> Tensor:
    """The tensor under :func:`output_key`."""
    return part(output, output_key(output))


def with_main_output(output: Any, tensor: Tensor) -> Any:
    """``output`` with ``tensor`` in the place of its main output."""
    old = main_output(output)
    return map_tensors(lambda each: tensor if each is old else each, output)


def count(x: Inputs) -> int:
    """The number of samples in a batch."""
    return len(main_input(x))


def select(x: Inputs, rows: Tensor | slice | None) -> Inputs:
    """Some samples of a batch, or all. A tensor without a row for each stays whole."""
    if rows is None:
        return x
    if isinstance(x, Tensor):
        return x[rows]
    size = (count(x),)
    return map_tensors(lambda each: each[rows] if each.shape[:1] == size else each, x)


def chunks(x: Inputs, size: int) -> Iterator[Inputs]:
    """Cut a batch up. Texts lose the columns that are padding in a whole chunk."""
    for start in range(0, count(x), size):
        chunk = select(x, slice(start, start + size))
        mask = chunk.get("attention_mask") if isinstance(chunk, dict) else None
        if mask is not None and (used := mask.any(0)).any():
            chunk = {key: value[:, used] for key, value in chunk.items()}
        yield chunk


def select_outputs(output: Any, rows: Tensor) -> Any:
    """The same for a network's output."""
    size = main_output(output).shape[:1]
    return map_tensors(
        lambda each: each[rows] if each.shape[:1] == size else each, output
    )


def floats_as(value: Any, dtype: torch.dtype) -> Any:
    """``value`` with its floating-point tensors in ``dtype``."""
    return map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, value)


def move(value: Any, device: torch.device) -> Any:
    """Put a batch on ``device``."""
    # On MPS a copy that does not block may outlive its source (PyTorch issue 139550).
    early = device.type not in ("cpu", "mps")
    return map_tensors(lambda each: each.to(device, non_blocking=early), value)


def describe(x: Inputs) -> str:
    """A batch's shapes and types, for a message."""
    shapes = map_tensors(lambda each: f"shape {tuple(each.shape)}, {each.dtype}", x)
    return str(shapes).replace("'", "")


@lru_cache(maxsize=256)
def _binds(forward: Callable[..., Any], keys: tuple[Any, ...], named: bool) -> bool:
    given = ((), dict.fromkeys(keys)) if named else (keys, {})
    try:
        inspect.signature(forward).bind(None, *given[0], **given[1])
    except TypeError:
        return False
    return True


def unpacked_keys(module: nn.Module, x: Inputs) -> tuple[Any, ...]:
    """The keys of ``x`` if ``forward`` takes its parts one by one, and else none."""
    if not isinstance(x, Mapping | tuple | list):
        return ()
    keys = tuple(_parts(x))
    return keys if _binds(type(module).forward, keys, isinstance(x, Mapping)) else ()


def as_arguments(
    x: Inputs, keys: tuple[Any, ...], extra: tuple[int, ...] = ()
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a call: the parts under ``keys``, or ``x`` as one."""
    named = {key: x[key] for key in keys if isinstance(key, str)}
    ordered = [x[key] for key in keys if isinstance(key, int)] if keys else [x]
    return (*ordered, *extra), named


def call(module: nn.Module, x: Inputs, extra: tuple[int, ...] = ()) -> Any:
    """Run ``module`` on a batch: ``module(x)``, ``module(*x)`` or ``module(**x)``."""
    ordered, named = as_arguments(x, unpacked_keys(module, x), extra)
    return module(*ordered, **named)


@dataclass(frozen=True)
class Calling:
    """How a network is called, for exports that cannot look at their inputs.

    :param arguments: What ``forward`` takes after the inputs.
    :param inputs: The parts of a batch that it takes one by one, if it does.
    :param output: Where its main output is, in evaluation mode.
    :param by_attribute: Whether ``output`` names an attribute, and not an item.
    :param axis: The axis of the main output along which the head's outputs lie.
    """

    arguments: tuple[int, ...] = ()
    inputs: tuple[Any, ...] = ()
    output: Key = None
    by_attribute: bool = False
    axis: int = 1

    @classmethod
    def of(
        cls,
        module: nn.Module,
        x: Inputs,
        output: Any,
        arguments: tuple[int, ...],
        axis: int,
    ) -> Calling:
        """Describe the call that turned ``x`` into ``output``."""
        items = isinstance(output, Tensor | Mapping | tuple | list)
        return cls(
            arguments, unpacked_keys(module, x), output_key(output), not items, axis
        )

    def main_output(self, output: Any) -> Any:
        """Like :func:`main_output`, in a way that ``torch.fx`` can trace."""
        if self.by_attribute:
            return getattr(output, str(self.output))
        return output if self.output is None else output[self.output]
