"""What a trained model must keep in order to predict."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor, nn

from avalanche_isolation.models import IsolatedModel


class Size(NamedTuple):
    """A model's size. State that only training needs, such as EWC's, is left out."""

    used_params: int
    stored_bytes: int
    router_bytes: int = 0
    used_fraction: float | None = None


def model_size(model: nn.Module) -> Size:
    """Measure an isolated model by its ledger and any other by its state."""
    if isinstance(model, IsolatedModel):
        usage = model.usage()
        return Size(*(getattr(usage, name) for name in Size._fields))
    state = [t for t in model.state_dict().values() if isinstance(t, Tensor)]
    return Size(
        used_params=sum(t.numel() for t in state if t.is_floating_point()),
        stored_bytes=sum(t.numel() * t.element_size() for t in state),
    )
