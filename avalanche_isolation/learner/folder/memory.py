"""What a task keeps for learning on. No prediction reads it, and no export holds it."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from avalanche_isolation.engine.growth import Growth
from avalanche_isolation.engine.state import Tree
from avalanche_isolation.subnets.batches import Inputs

_BYTES = 8  # Two of a million samples share a fingerprint once in 37 million tasks.


def fingerprints(x: Inputs, tokenizer: Any) -> list[int]:
    """A number for each sample, from what the network reads of it.

    So a file's name, format and metadata do not count, nor a text's padding.
    """
    if tokenizer is None:
        samples = list(x)
    else:
        samples = [ids[ids != tokenizer.pad_token_id].long() for ids in x["input_ids"]]
    hashes = (hashlib.sha256(each.numpy().tobytes()).digest() for each in samples)
    return [int.from_bytes(each[:_BYTES], "big", signed=True) for each in hashes]


@dataclass(frozen=True)
class Memory:
    """The content of a part's file of samples.

    :param classes: The class id of each sample that it learned, by its fingerprint.
    :param growth: Its statistics, if it grows.
    """

    classes: Mapping[int, int]
    growth: Growth | None = None

    def renumbered(self, ids: Mapping[int, int]) -> Memory:
        """Give the classes other ids. Equal ids join, and a class without one goes."""
        classes = {key: ids[c] for key, c in self.classes.items() if c in ids}
        return Memory(classes, self.growth and self.growth.renumbered(ids))

    def tree(self) -> Tree:
        """As its file holds it."""
        keys = sorted(self.classes)
        ids = torch.tensor([self.classes[key] for key in keys])
        return {
            "fingerprints": torch.tensor(keys),
            "classes": ids.short() if ids.max() < 2**15 else ids.int(),
            "growth": self.growth and self.growth.stored(),
        }

    @classmethod
    def from_tree(cls, tree: Tree) -> Memory:
        """Undo :meth:`tree`."""
        pairs = zip(
            tree["fingerprints"].tolist(), tree["classes"].tolist(), strict=True
        )
        return cls(dict(pairs), tree["growth"] and Growth.from_stored(tree["growth"]))
