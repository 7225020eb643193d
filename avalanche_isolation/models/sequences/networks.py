"""Building a backbone as a language model, or as a tagger of tokens."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from avalanche_isolation._errors import refusal
from avalanche_isolation.models.backbones import Backbone, building
from avalanche_isolation.models.backbones.libraries import library


def is_causal(backbone: Backbone) -> bool:
    """Tell a causal model from an encoder-decoder, without loading its weights.

    :raises IsolationError: If it is neither.
    """
    if backbone.modality == "text":
        transformers, files = library("transformers", backbone.name), backbone.located()
        with files.loading():
            config = files.load(transformers.AutoConfig)
        kind = type(config)
        if config.is_encoder_decoder:
            return False
        if "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ()):
            return True
        encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not encoder:
            forward = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[kind].forward
            if "logits_to_keep" not in inspect.signature(forward).parameters:
                reason = "this release of transformers gives it no logits_to_keep"
                raise refusal(backbone.name, reason, "upgrade transformers")
            return True
    remedy = "give a causal or an encoder-decoder model, such as google-t5/t5-small"
    raise refusal(backbone.name, "it cannot generate text", remedy)


def language_model(backbone: Backbone) -> building.Built:
    """The library's own model, with its vocabulary head, in float32."""
    loader = "AutoModelForCausalLM" if is_causal(backbone) else "AutoModelForSeq2SeqLM"
    built = _built(backbone, loader)
    if built.missing:
        reason = f"its files lack {built.missing[0]}, so it cannot generate text"
        raise refusal(backbone.name, reason, f"give a model that {loader} has saved")
    return built


def tagger(backbone: Backbone, tags: int) -> building.Built:
    """The library's own classifier of tokens, in float32."""
    return _built(backbone, "AutoModelForTokenClassification", num_labels=tags)


def _built(backbone: Backbone, loader: str, **settings: Any) -> building.Built:
    files = backbone.located().with_weights()
    with files.loading(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        built = building.load(files, loader, **settings)
    built.network.float()
    return built
