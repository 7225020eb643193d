"""Building a classifier from a backbone's files."""

from __future__ import annotations

import inspect
import math
import os
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

from avalanche_isolation._errors import refusal
from avalanche_isolation.models.backbones.files import Files
from avalanche_isolation.models.backbones.libraries import library, quietly
from avalanche_isolation.models.backbones.pooling import LAYERS, PooledClassifier
from avalanche_isolation.models.backbones.text import tokenizer_of

CLASSIFIERS = {
    "image": "AutoModelForImageClassification",
    "text": "AutoModelForSequenceClassification",
}


class Built(NamedTuple):
    """A classifier, and the names of the tensors that its files lack."""

    network: nn.Module
    missing: list[str]


def timm_classifier(backbone: Any, files: Files, classes: int, size: Any) -> Built:
    """Build a model of timm, which lacks nothing but its head."""
    timm, options = library("timm", files.name), {}
    config = files.json("config.json")
    fixed = config.get("pretrained_cfg", config).get("fixed_input_size")
    if fixed and size != backbone.image_size:
        options["img_size"] = size  # timm resamples the position embeddings.
    name = f"local-dir:{files.folder}"
    network = timm.create_model(name, pretrained=True, num_classes=classes, **options)
    return Built(network, [])


def library_classifier(backbone: Any, files: Files, classes: int, size: Any) -> Built:
    """Build transformers' own classifier, with the pooling that it comes with."""
    loader = CLASSIFIERS[backbone.modality]
    built = load(files, loader, num_labels=classes, problem_type=None)
    if backbone.modality == "text":
        _set_padding(built.network, backbone, files)
    elif size != backbone.image_size and interpolates(built.network):
        built.network.register_forward_pre_hook(_interpolate, with_kwargs=True)
    if backbone.smooth_positions and math.prod(size) < math.prod(backbone.image_size):
        _smooth_positions(built.network, size)
    return built


@torch.no_grad()
def _smooth_positions(network: Any, size: tuple[int, int]) -> None:
    """Make the library's resizing of the position embeddings an antialiased one.

    DINOv2 samples a few of its 37x37 positions, which on small images costs much of its
    accuracy. The smallest change that gives their averages instead keeps the tensor's
    shape, so stored models and exports need to know nothing of it.
    """
    positions = network.base_model.embeddings.position_embeddings[0, 1:]
    eye = torch.eye(side := math.isqrt(len(positions)), dtype=torch.float64)

    def correction(pixels: int) -> torch.Tensor:
        shape = min(max(pixels // network.config.patch_size, 1), side), side
        sampled, averaged = (
            F.interpolate(eye[None, None], shape, mode="bicubic", antialias=on)[0, 0]
            for on in (False, True)
        )
        return eye + sampled.pinverse() @ (averaged - sampled)

    grid = positions.double().view(side, side, -1)
    rows, columns = map(correction, size)
    positions.copy_(torch.einsum("ai,ijd,bj->abd", rows, grid, columns).flatten(0, 1))


def pooled_classifier(backbone: Any, files: Files, classes: int, size: Any) -> Built:
    """Build a text encoder with a linear head on its embedding."""
    kind = files.json("config.json").get("model_type", "")
    of_t5 = kind in ("t5", "mt5", "umt5", "t5gemma")  # Their encoder stands alone.
    loaded = load(files, "AutoModelForTextEncoding" if of_t5 else "AutoModel")
    encoder: Any = loaded.network
    encoder.config.use_cache = False
    if isinstance(getattr(encoder, "pooler", None), nn.Module):
        encoder.pooler = nn.Identity()  # Nothing reads it, and most never trained it.
    layers = [_layer(files, *layer) for layer in backbone.layers]
    network = PooledClassifier(backbone, encoder, layers, classes).eval()
    _set_padding(network, backbone, files)
    return Built(network, [f"encoder.{name}" for name in loaded.missing])


def interpolates(network: nn.Module) -> bool:
    """Whether it has to be told that its images are of another size."""
    return "interpolate_pos_encoding" in inspect.signature(network.forward).parameters


def _interpolate(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return args, {"interpolate_pos_encoding": True, **kwargs}


def load(files: Files, loader: str, **settings: Any) -> Built:
    """Build a model with one of transformers' auto classes."""
    transformers = library("transformers", files.name)
    options: dict[str, Any] = {}
    if hasattr(transformers.PreTrainedModel, "use_kernels"):
        options["use_kernels"] = False
    # A CUDA kernel is code that no hash of ours covers. Some models, such as YOSO,
    # would fetch one while they are built.
    with quietly(transformers), patch.dict(os.environ, USE_HUB_KERNELS="NO"):
        config = files.load(transformers.AutoConfig)
        config._attn_implementation = None  # The files could name a kernel to fetch.
        for name, value in settings.items():
            setattr(config, name, value)
        network, report = files.load(
            getattr(transformers, loader),
            config=config,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    network.config.name_or_path = files.name
    mismatched = [k if isinstance(k, str) else k[0] for k in report["mismatched_keys"]]
    missing = sorted([*report["missing_keys"], *mismatched])
    if 2 * len(missing) > len(network.state_dict()):
        reason = f"most of its weights do not fit {type(network).__name__}"
        raise refusal(files.name, reason, "give it the config.json of those weights")
    return Built(network, missing)


def _layer(files: Files, kind: str, path: str) -> nn.Module:
    layer = LAYERS[kind](files.json(f"{path}/config.json"))
    if layer.state_dict():
        file = module_weights(files.folder / path)
        safe = file.suffix == ".safetensors"
        read: Any = partial(torch.load, map_location="cpu", weights_only=True)
        layer.load_state_dict(load_file(file) if safe else read(file))
    return layer


def module_weights(folder: Path) -> Path:
    """Where a module of sentence-transformers has its weights, if it has any."""
    safe = folder / "model.safetensors"
    return safe if safe.exists() else folder / "pytorch_model.bin"


def _set_padding(network: Any, backbone: Any, files: Files) -> None:
    if getattr(network.config, "pad_token_id", None) is None:
        network.config.pad_token_id = tokenizer_of(files).pad_token_id
    if backbone.fixed_length:
        hook = partial(_pad_to, backbone.max_length)
        network.register_forward_pre_hook(hook, with_kwargs=True)


def _pad_to(length: int, network: Any, args: Any, kwargs: Any) -> Any:
    """Give a text the same padding in every batch."""
    inputs = dict(zip(("input_ids", "attention_mask"), args, strict=False)) | kwargs
    more = length - inputs["input_ids"].shape[1]
    pad = network.config.pad_token_id
    for name, value in ("input_ids", pad), ("attention_mask", 0), ("token_type_ids", 0):
        if inputs.get(name) is not None:
            inputs[name] = F.pad(inputs[name], (0, more), value=value)
    return (), inputs
