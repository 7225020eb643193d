"""A text classifier whose head reads the embedding of sentence-transformers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

#: Each mode, with its flag in older files. These are joined in this order.
POOLINGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


class Dense(nn.Module):
    """A linear layer and an activation, from the settings of a ``Dense`` module."""

    def __init__(self, settings: dict[str, Any]):
        super().__init__()
        widths = settings["in_features"], settings["out_features"]
        self.linear = nn.Linear(*widths, bias=settings.get("bias", True))
        name = settings.get("activation_function", "torch.nn.Tanh")
        if not name.startswith("torch.nn."):
            raise ValueError(f"its activation {name} is not one of torch.nn")
        self.activation = getattr(nn, name.rpartition(".")[2])()
        self.residual: nn.Module | None = None
        if settings.get("use_residual"):
            same = widths[0] == widths[1]
            self.residual = nn.Identity() if same else nn.Linear(*widths, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        y = self.activation(self.linear(x))
        return y if self.residual is None else y + self.residual(x)


class Standardize(nn.Module):
    """The module ``LayerNorm``."""

    def __init__(self, settings: dict[str, Any]):
        super().__init__()
        self.norm = nn.LayerNorm(settings["dimension"])

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x)


class UnitLength(nn.Module):
    """The module ``Normalize``. The router would tap a layer with Norm in its name."""

    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=-1)


#: What builds each module that may follow the pooling, from its settings.
LAYERS: dict[str, Callable[[Any], nn.Module]] = {
    "Dense": Dense,
    "LayerNorm": Standardize,
    "Normalize": lambda _: UnitLength(),
}


class PooledClassifier(nn.Module):
    """An encoder, the pooling of its tokens, the layers after that, and a head.

    It is called as a classifier of transformers is, and answers as one.

    :param backbone: The ``Backbone`` that describes it.
    """

    def __init__(
        self, backbone: Any, encoder: Any, layers: Sequence[nn.Module], classes: int
    ):
        super().__init__()
        self.backbone, self.config = backbone, encoder.config
        self.encoder, self.layers = encoder, nn.Sequential(*layers)
        self._typed = "token_type_ids" in inspect.signature(encoder.forward).parameters
        self._masked = "attention_mask" in inspect.signature(encoder.forward).parameters
        dense = [layer.linear for layer in layers if isinstance(layer, Dense)]
        pooled = len(backbone.pooling) * self.config.hidden_size
        self.full_width = dense[-1].out_features if dense else pooled
        self.width = min(self.full_width, backbone.embedding_width or self.full_width)
        self.classifier = nn.Linear(self.width, classes)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        labels: Tensor | None = None,
        **options: Any,
    ) -> Any:
        from transformers.modeling_outputs import SequenceClassifierOutput

        if attention_mask is None:
            attention_mask = (input_ids != self.config.pad_token_id).long()
        if self._masked:
            options["attention_mask"] = attention_mask
        if self._typed and token_type_ids is not None:
            options["token_type_ids"] = token_type_ids
        output = self.encoder(input_ids=input_ids, **options)
        tokens, skipped = output[0], self.backbone.unpooled_tokens
        places = attention_mask.cumsum(1) * attention_mask
        pooled = [_pool(m, tokens, places, skipped) for m in self.backbone.pooling]
        logits = self.classifier(self.layers(torch.cat(pooled, 1))[:, : self.width])
        return SequenceClassifierOutput(
            loss=None if labels is None else F.cross_entropy(logits, labels),
            logits=logits,
            hidden_states=getattr(output, "hidden_states", None),
            attentions=getattr(output, "attentions", None),
        )


def _pool(mode: str, tokens: Tensor, places: Tensor, skipped: int) -> Tensor:
    """Join each text's tokens, but the first ``skipped``.

    :param places: The place of each token in its text, from 1; and 0 for padding.
    """
    kept = places > skipped
    if mode == "max":
        return tokens.masked_fill(~kept[..., None], -1e4).amax(1)
    if mode == "cls":
        kept = places == skipped + 1
    elif mode == "lasttoken":
        kept = kept & (places == places.amax(1, keepdim=True))
    weights = (kept * places if mode == "weightedmean" else kept).float()
    total = weights.sum(1, keepdim=True).clamp(min=1)
    weights = weights / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
    return (tokens * weights[..., None].to(tokens.dtype)).sum(1)
