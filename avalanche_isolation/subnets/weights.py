"""Task weights: how a task's tensor comes from a shared one, and what is stored."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from avalanche_isolation._errors import refusal
from avalanche_isolation.subnets.batches import map_tensors
from avalanche_isolation.subnets.precision import full_precision

#: What stands for a pruned entry under weight norm, which divides by a row's length.
NEARLY_ZERO = 1e-6

_KINDS: dict[str, type[TaskWeights]] = {}
_PIECE = 2**17  # So many floats stay in the processor's cache.
_SKIP = 255  # In a list of gaps: this many entries pass, and the gap goes on.


def pack_bits(mask: Tensor) -> Tensor:
    """Store a Boolean tensor in one bit an entry, on the CPU."""
    return torch.from_numpy(np.packbits(mask.flatten().cpu().numpy()))


def unpack_bits(bits: Tensor, like: Tensor) -> Tensor:
    """Undo :func:`pack_bits`, with the shape, layout and device of ``like``."""
    flat = np.unpackbits(bits.cpu().numpy(), count=like.numel())
    mask = torch.from_numpy(flat.view(bool)).view(like.shape)
    if like.device.type == "cpu" and like.is_contiguous():
        return mask
    return torch.empty_like(like, dtype=torch.bool).copy_(mask)


def apply_bits(values: Tensor, bits: Tensor, out: Tensor | None = None) -> Tensor:
    """``values`` where the packed ``bits`` are set, and 0 elsewhere."""
    out = torch.empty_like(values) if out is None else out
    plain = values.device.type == "cpu" and values.dtype == torch.float32
    if not (plain and values.is_contiguous()):
        return torch.mul(values, unpack_bits(bits, values), out=out)
    # Torch would first turn the whole mask into floats. NumPy does it as it goes, on
    # small pieces, in half the time.
    source, target = values.numpy().reshape(-1), out.numpy().reshape(-1)
    for start in range(0, len(source), _PIECE):
        span = slice(start, start + _PIECE)
        mask = np.unpackbits(bits.numpy()[start // 8 :], count=len(target[span]))
        np.multiply(source[span], mask, out=target[span])
    return out


def pack_zeros(mask: Tensor) -> Tensor:
    """Store where ``mask`` is 0, in close to its entropy: Huffman-coded gaps."""
    places = np.flatnonzero((mask == 0).flatten().cpu().numpy())
    skips, rests = np.divmod(np.diff(places, prepend=-1) - 1, _SKIP)
    codes = np.full(len(places) + skips.sum(), _SKIP, np.uint8)
    codes[np.cumsum(skips + 1) - 1] = rests
    coder = zlib.compressobj(memLevel=9, strategy=zlib.Z_HUFFMAN_ONLY)
    data = coder.compress(codes.tobytes()) + coder.flush()
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _write_zeros(data: Tensor, target: Tensor) -> Tensor:
    codes = np.frombuffer(zlib.decompress(data.numpy().data), np.uint8)
    ends = codes != _SKIP
    places = torch.from_numpy(np.cumsum(codes.astype(np.int64) + ends)[ends] - 1)
    target.view(-1).index_fill_(0, places.to(target.device), 0)
    return target


def unpack_zeros(data: Tensor, like: Tensor) -> Tensor:
    """Undo :func:`pack_zeros`, with the shape, type and device of ``like``."""
    return _write_zeros(data, like.new_ones(like.shape))


class TaskWeights:
    """A task's own change to the frozen weights of one layer.

    Write a dataclass of tensors and plain numbers with a ``compose`` method, and
    return its instances from :meth:`Gate.task_weights`. Training and the finished task
    both call that ``compose``.

    Defining the class registers it. A file names it by ``kind``, which is the class's
    name unless you write ``class Mine(TaskWeights, kind="my name")``.

    Override :meth:`pack` and :meth:`unpack` to store the change more compactly. Packing
    must not change what ``compose`` returns.
    """

    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str | None = None):
        cls.kind = kind or cls.__name__
        _KINDS[cls.kind] = cls

    def compose(self, shared: Tensor) -> Tensor:
        """The task's tensor. ``shared`` is 0 where the task sees no frozen weight.

        Do not write to ``shared``. Autocast is off.
        """
        raise NotImplementedError

    def linear(
        self, x: Tensor, shared: Tensor, bias: Tensor | None, transposed: bool
    ) -> Tensor:
        """What a linear layer with the task's tensor gives, while the task trains.

        Override it where that takes less time or memory than :meth:`compose`.

        :param transposed: ``shared`` has a row for each input, as in GPT-2.
        """
        weight = compose(shared, [self])
        return F.linear(x, weight.T if transposed else weight, bias)

    def pack(self) -> dict[str, Any]:
        """What the finished task stores: by default, every field."""
        return dict(vars(self))

    @classmethod
    def unpack(cls, stored: Mapping[str, Any], shared: Tensor) -> TaskWeights:
        """Undo :meth:`pack`. ``stored`` is on the CPU; the result suits ``shared``."""

        def placed(each: Tensor) -> Tensor:
            return each.to(shared if each.is_floating_point() else shared.device)

        return cls(**map_tensors(placed, dict(stored)))


@dataclass(frozen=True)
class Mask(TaskWeights, kind="mask"):
    """Keeps the frozen weights where ``bits`` is 1, and hides the others.

    The mask is stored compressed. It takes about a byte for each hidden weight where
    those are few, and at most about one bit for each weight of the layer.
    """

    bits: Tensor

    def compose(self, shared: Tensor) -> Tensor:
        return shared * self.bits

    def pack(self) -> dict[str, Any]:
        return {"zeros": pack_zeros(self.bits)}

    @classmethod
    def unpack(cls, stored: Mapping[str, Any], shared: Tensor) -> TaskWeights:
        return cls(unpack_zeros(stored["zeros"], shared))


@dataclass(frozen=True)
class LowRank(TaskWeights, kind="low rank"):
    """Adds the low-rank product ``up @ down`` to the frozen weights.

    ``up`` has a row for each of the layer's outputs and r columns. ``down`` has r rows,
    and a column for each weight of one output. Both have at least single precision.
    """

    up: Tensor
    down: Tensor

    def compose(self, shared: Tensor) -> Tensor:
        return (shared + (self.up @ self.down).view(shared.shape)).to(shared.dtype)

    def linear(
        self, x: Tensor, shared: Tensor, bias: Tensor | None, transposed: bool
    ) -> Tensor:
        # The gradient of a whole matrix would cost half as much again.
        first, second = (self.up.T, self.down.T) if transposed else (self.down, self.up)
        output = F.linear(x, shared.T if transposed else shared, bias)
        change = F.linear(F.linear(x.to(first.dtype), first), second)
        return output + change.to(output.dtype)

    @classmethod
    def unpack(cls, stored: Mapping[str, Any], shared: Tensor) -> TaskWeights:
        kind = shared.device, torch.promote_types(shared.dtype, torch.float32)
        return cls(stored["up"].to(*kind), stored["down"].to(*kind))


@dataclass(frozen=True)
class Factors(TaskWeights, kind="factors"):
    r"""The frozen weights times the low-rank gate :math:`\sigma(UV)`."""

    u: Tensor
    v: Tensor

    def compose(self, shared: Tensor) -> Tensor:
        return shared * torch.sigmoid(self.u @ self.v).view(shared.shape)

    def pack(self) -> dict[str, Any]:
        return {"u": self.u, "v": self.v}

    @classmethod
    def unpack(cls, stored: Mapping[str, Any], shared: Tensor) -> TaskWeights:
        return cls(stored["u"].to(shared), stored["v"].to(shared))


@dataclass(frozen=True)
class Change:
    """Task weights as a finished task holds them: packed, and on the CPU."""

    kind: type[TaskWeights]
    stored: Mapping[str, Any]

    @classmethod
    def of(cls, weights: TaskWeights) -> Change:
        """Pack a copy of ``weights``."""
        stored = map_tensors(lambda t: t.detach().to("cpu", copy=True), weights.pack())
        return cls(type(weights), stored)

    @classmethod
    def named(cls, kind: str, stored: Mapping[str, Any], place: str) -> Change:
        """Rebuild a change from a file."""
        if kind not in _KINDS:
            reason = f"it holds task weights of the kind {kind!r}, which is not defined"
            raise refusal(place, reason, "import the module with that class first")
        return cls(_KINDS[kind], map_tensors(lambda t: t.to("cpu", copy=True), stored))

    def unpack(self, shared: Tensor) -> TaskWeights:
        """The task weights, ready to be composed with ``shared``."""
        return self.kind.unpack(self.stored, shared)

    def applied(self, shared: Tensor, out: Tensor | None = None) -> Tensor:
        """The task's tensor. A mask takes one pass if there is memory in ``out``."""
        if self.kind is Mask and out is not None and out.is_contiguous():
            return _write_zeros(self.stored["zeros"], out.copy_(shared))
        return compose(shared, [self.unpack(shared)])


def compose(shared: Tensor, changes: Iterable[TaskWeights]) -> Tensor:
    """Apply each of ``changes`` in turn."""
    for change in changes:
        with full_precision(shared.device):
            shared = change.compose(shared)
    return shared


def with_direction(name: str, weight: Tensor) -> Tensor:
    """Keep weight norm from dividing by zero in a row that is all pruned."""
    if name.endswith(("_v", ".original1")):
        return weight + (weight == 0).to(weight.dtype) * NEARLY_ZERO
    return weight
