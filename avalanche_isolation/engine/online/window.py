"""The few newest samples of an online stream, held in memory and never saved."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.active.setup import Batch

#: A window holds about so many samples, or fewer if they take more than so many bytes.
SAMPLES, BYTES = 1024, 256 * 2**20


def _joined(parts: list[Batch]) -> Batch:
    columns = map(torch.cat, zip(*map(batches.tensors_in, parts), strict=True))
    return batches.map_tensors(lambda _: next(columns), parts[0])


class Window:
    """Batches on the CPU, of which the oldest leave as new ones come."""

    def __init__(self, device: torch.device):
        self.device = device
        self.parts: deque[Batch] = deque()
        self.count = 0

    def __len__(self) -> int:
        return self.count

    def add(self, batch: Batch) -> None:
        """Take a batch in."""
        self.parts.append(batch)
        self.count += len(batch[1])
        size = sum(tensor.nbytes for tensor in batches.tensors_in(batch))
        most = min(SAMPLES, BYTES * len(batch[1]) // size)
        while len(self.parts) > 1 and self.count - len(self.parts[0][1]) >= most:
            self.count -= len(self.parts.popleft()[1])

    def clear(self) -> None:
        """Let all samples go."""
        self.parts.clear()
        self.count = 0

    def drop(self, count: int, newest: bool = True) -> list[Batch]:
        """Remove batches of about ``count`` samples, but no more than half."""
        dropped, left = [], max(self.count - count, self.count / 2)
        while self.count > left and len(self.parts) > 1:
            dropped.append(self.parts.pop() if newest else self.parts.popleft())
            self.count -= len(dropped[-1][1])
        return dropped

    def batches(self, size: int) -> Iterator[Batch]:
        """One shuffled pass on the device. Batches of unlike shapes are not mixed."""
        alike: dict[Any, list[Batch]] = {}
        for part in self.parts:
            shapes = tuple(tensor.shape[1:] for tensor in batches.tensors_in(part))
            alike.setdefault(shapes, []).append(part)
        cuts = [
            (whole, rows)
            for whole in map(_joined, alike.values())
            for rows in torch.randperm(len(whole[1])).tensor_split(
                -(-len(whole[1]) // size)
            )
        ]
        for place in torch.randperm(len(cuts)).tolist():
            (x, y), rows = cuts[place]
            yield batches.move((batches.select(x, rows), y[rows]), self.device)
