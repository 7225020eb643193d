"""The kinds of input, each of which has features of its own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.batches import Inputs, Key

_MOST_CHANNELS = _LEAST_SIDE = 4  # Any other batch of four dimensions is no image.
_FIRST_LAYERS = (nn.Embedding, nn.Conv1d, nn.Linear, nn.RNNBase)


@dataclass(frozen=True)
class InputKind:
    """What the features need to know of the input.

    :param name: ``image``, ``vector``, ``sequence`` (time first), ``signal`` (channels
        first), ``steps`` (a padded sequence) or ``words`` (padded token ids). Files of
        format version 1 also have ``tokens``, in which padding counts.
    :param size: The channels, the numbers in a vector or a step, or the padding's id.
    :param key: The part of a tuple or dict that is read.
    :param mask: The part that is 0 at padding, if there is one.
    """

    name: str
    size: int
    key: Key = None
    mask: Key = None

    @classmethod
    def of(cls, batch: Inputs, network: nn.Module) -> InputKind:
        """Describe a batch. The network's first layer tells which axis is time."""
        key, x = batches.input_key(batch), batches.main_input(batch)
        masks = ("attention_mask", "mask") if isinstance(batch, Mapping) else ()
        mask = next(
            (m for m in masks if m in batch and batch[m].shape == x.shape[:2]), None
        )
        layers = (m for m in network.modules() if isinstance(m, _FIRST_LAYERS))
        first: Any = next(layers, None)
        if _is_image(x):
            return cls("image", x.shape[1], key)
        if not x.is_floating_point():
            return cls("words", getattr(first, "padding_idx", None) or 0, key, mask)
        if isinstance(first, nn.Conv1d) and first.in_channels == _channels(x):
            return cls("signal", first.in_channels, key)
        if x.dim() == 3:
            return cls("sequence" if key is None else "steps", x.shape[2], key, mask)
        return cls("vector", x.shape[1:].numel(), key)

    def to_dict(self) -> dict[str, Any]:
        """What a route stores."""
        return {key: getattr(self, key) for key in ("name", "size", "key", "mask")}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> InputKind:
        """Undo :meth:`to_dict`. Format version 1 has no ``key`` or ``mask``."""
        return cls(saved["name"], saved["size"], saved.get("key"), saved.get("mask"))

    def accepts(self, batch: Inputs) -> bool:
        """Whether a batch is of this kind. Lengths and image sizes may differ."""
        x = batches.main_input(batch)
        is_image = self.name == "image"
        if batches.input_key(batch) != self.key or _is_image(x) != is_image:
            return False
        if self.name in ("words", "tokens"):
            has_mask = self.mask is None or self.mask in batch
            return has_mask and not x.is_floating_point()
        step = x.shape[2] if x.dim() == 3 else None
        sizes = {"image": x.shape[1:2].numel(), "signal": _channels(x)}
        sizes["vector"] = x.shape[1:].numel()
        return sizes.get(self.name, step) == self.size


def _is_image(x: Tensor) -> bool:
    few_channels = x.dim() == 4 and x.shape[1] <= _MOST_CHANNELS
    return few_channels and min(x.shape[2:]) >= _LEAST_SIDE


def _channels(x: Tensor) -> int:
    return {2: 1, 3: x.shape[1:2].numel()}.get(x.dim(), 0)
