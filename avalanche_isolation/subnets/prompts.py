"""Language models of transformers, and batches of prompts with or without answers.

A batch with answers holds the arguments of the model's ``forward``, and gives one row
of logits for each token of the answer:

- An encoder-decoder model gets the prompt as ``input_ids``, and the answer as
  ``labels``.
- A causal model gets the prompt, padded on the left, and then the answer without its
  last token. ``logits_to_keep`` is the answer's length, so the prompt needs no logits.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.batches import Inputs

#: The target of a token that counts in no loss or score. It is PyTorch's own default.
IGNORED = -100
#: ``input_ids`` and ``attention_mask``.
Prompts = dict[str, Tensor]
#: Plain greedy decoding. A checkpoint's own settings may sample, or count a batch's
#: padding as words, and then an answer would depend on more than its prompt.
GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
}
_AT_ONCE = 32  # Prompts in one pass, which bounds its memory.


def can_generate(network: Any) -> bool:
    """Whether it is a model of transformers that has a vocabulary head."""
    return callable(getattr(network, "can_generate", None)) and network.can_generate()


def is_causal(network: Any) -> bool:
    """Whether a language model reads the prompt and the answer as one sequence."""
    return not network.config.is_encoder_decoder


def with_answers(prompts: Prompts, y: Tensor, causal: bool) -> dict[str, Any]:
    """The batch on which a model is trained to answer ``prompts`` with ``y``."""
    if not causal:
        return {**prompts, "labels": y}
    mask = torch.cat([prompts["attention_mask"], (y[:, 1:] != IGNORED).long()], 1)
    return {
        "input_ids": torch.cat([prompts["input_ids"], y[:, :-1].clamp(min=0)], 1),
        "attention_mask": mask,
        "position_ids": (mask.cumsum(1) - 1).clamp(min=0),
        "logits_to_keep": y.shape[1],
    }


def without_answers(x: Inputs) -> Inputs:
    """Cut off the answers that follow a causal model's prompts, if there are any."""
    if not (isinstance(x, Mapping) and "logits_to_keep" in x):
        return x
    end = x["input_ids"].shape[-1] - x["logits_to_keep"] + 1
    return {key: x[key][..., :end] for key in ("input_ids", "attention_mask")}


def prompts_of(x: Inputs) -> Prompts:
    """The prompts of a batch, or of a tensor of token ids without padding."""
    x = without_answers(x) if isinstance(x, Mapping) else {"input_ids": x}
    ids, mask = x["input_ids"], x.get("attention_mask")
    mask = torch.ones_like(ids) if mask is None else mask
    return {"input_ids": ids, "attention_mask": mask}


def by_length(prompts: Prompts, left: bool) -> Iterator[tuple[Tensor, Prompts]]:
    """Groups of prompts of similar length, each with its rows in the batch.

    :param left: Pad them on the left, and otherwise on the right.
    """
    real = prompts["attention_mask"] != 0
    lengths = real.sum(1)
    for rows in lengths.argsort(stable=True).split(_AT_ONCE):
        width = max(lengths[rows].tolist(), default=0)
        places = (real[rows] == left).long().argsort(dim=1, stable=True)
        places = places[:, places.shape[1] - width :] if left else places[:, :width]
        yield rows, {key: part[rows].gather(1, places) for key, part in prompts.items()}


def padding_token(network: Any, options: Mapping[str, Any]) -> int:
    """What fills an answer that has ended."""
    settings = {**vars(network.generation_config), **options}
    pad = settings.get("pad_token_id")
    return (
        int(torch.tensor(settings["eos_token_id"] or 0).min()) if pad is None else pad
    )


def in_order(parts: Sequence[Tensor], rows: Sequence[Tensor], pad: int) -> Tensor:
    """Put groups of answers into one batch, each at its ``rows``."""
    width = max(part.shape[1] for part in parts)
    padded = [F.pad(part, (0, width - part.shape[1]), value=pad) for part in parts]
    return torch.cat(padded)[torch.cat(list(rows)).argsort()]


@torch.no_grad()
def decode(network: nn.Module, prompts: Prompts, **options: Any) -> Tensor:
    """The tokens that the network's own ``generate`` gives, without the prompts."""
    model: Any = network
    pad, causal = padding_token(model, options), is_causal(model)
    options = {**GREEDY, "use_cache": True, **options, "pad_token_id": pad}
    groups = list(by_length(batches.move(prompts, model.device), left=causal))
    parts = [
        model.generate(**group, **options)[:, causal * group["input_ids"].shape[1] :]
        for _, group in groups
    ]
    return in_order(parts, [rows for rows, _ in groups], pad)
