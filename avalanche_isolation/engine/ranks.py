"""The processes that train one model together."""

from __future__ import annotations

import io
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from avalanche_isolation._errors import Problem

_T = TypeVar("_T")


class Ranks:
    """The single-process case: every collective operation returns its input."""

    count = 1

    def agreed(self, value: _T) -> _T:
        """The first rank's ``value``."""
        return value

    def align(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite ``tensors`` with the first rank's."""

    def mean(self, tensor: Tensor) -> Tensor:
        """The mean of ``tensor`` over the ranks."""
        return tensor

    def average_gradients(self, module: nn.Module) -> None:
        """Replace the gradients of ``module`` with their means over the ranks."""

    def problems(self, **facts: Any) -> list[Problem]:
        """Check that each fact about an experience is the same on every rank."""
        return []


@dataclass(frozen=True)
class GroupRanks(Ranks):
    """The default process group. Every rank must make the same calls in order."""

    device: torch.device

    def __post_init__(self) -> None:
        if self.device.type == "cuda" and self.device.index is not None:
            torch.cuda.set_device(self.device)  # NCCL sends from the current one.

    @property
    def count(self) -> int:  # type: ignore[override]
        return distributed.get_world_size()

    def agreed(self, value: _T) -> _T:
        if distributed.get_rank() == 0:
            file = io.BytesIO()
            torch.save(value, file)
            distributed.broadcast_object_list([file.getvalue()], 0, device=self.device)
            return value
        message = [b""]
        distributed.broadcast_object_list(message, 0, device=self.device)
        return torch.load(io.BytesIO(message[0]), self._placed, weights_only=False)

    def _placed(self, storage: Any, origin: str) -> Any:
        return storage if origin == "cpu" else storage.to(device=self.device)

    def align(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            dense = tensor.detach().to(self.device).contiguous()
            distributed.broadcast(dense, 0)
            tensor.detach().copy_(dense)

    def mean(self, tensor: Tensor) -> Tensor:
        share = (tensor.detach() / self.count).contiguous()
        distributed.all_reduce(share)
        return share

    def average_gradients(self, module: nn.Module) -> None:
        for parameter in module.parameters():
            if parameter.grad is not None:
                parameter.grad.copy_(self.mean(parameter.grad))

    def problems(self, **facts: Any) -> list[Problem]:
        theirs: list[Any] = [None] * self.count
        distributed.all_gather_object(theirs, facts)
        remedy = "build the same benchmark and strategy on every rank, with one seed"
        return [
            Problem(name, f"the ranks have {[each[name] for each in theirs]}", remedy)
            for name in facts
            if any(each[name] != theirs[0][name] for each in theirs)
        ]
