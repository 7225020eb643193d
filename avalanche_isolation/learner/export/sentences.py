"""Writing a head on an embedding as a model of sentence-transformers.

No classifier of transformers pools in this way. The head becomes a last ``Dense``
module, so ``encode`` gives the logits, and ``labels.json`` names them.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional as F

from avalanche_isolation._files import write_text
from avalanche_isolation.models.backbones import Backbone, quietly

_Module = tuple[str, dict[str, Any], Mapping[str, Tensor]]  # Kind, settings, weights.


def save_modules(
    model: Any,
    backbone: Backbone,
    preprocessing: Mapping[str, Any],
    labels: list[str],
    folder: Path,
) -> None:
    """Write a ``PooledClassifier``, all but its tokenizer."""
    import transformers

    def write(name: str, content: Any) -> None:
        write_text(folder / name, json.dumps(content, indent=1, ensure_ascii=False))

    with quietly(transformers):
        model.encoder.save_pretrained(folder)
    kinds = {"": "Transformer"}
    for place, (kind, settings, weights) in enumerate(_modules(model, backbone), 1):
        kinds[path := f"{place}_{kind}"] = kind
        write(f"{path}/config.json", settings)
        if weights:
            tensors = {name: each.contiguous() for name, each in weights.items()}
            save_file(tensors, folder / path / "model.safetensors")
    library = "sentence_transformers.models"
    listed = [
        {"idx": place, "name": str(place), "path": path, "type": f"{library}.{kind}"}
        for place, (path, kind) in enumerate(kinds.items())
    ]
    write("modules.json", listed)
    write("labels.json", labels)
    reading = {"max_seq_length": preprocessing["max_length"]}
    reading["do_lower_case"] = preprocessing.get("lowercase", False)
    write("sentence_bert_config.json", reading)
    if prompt := preprocessing.get("prompt"):
        prompts = {"prompts": {"task": prompt}, "default_prompt_name": "task"}
        write("config_sentence_transformers.json", prompts)


def _modules(model: Any, backbone: Backbone) -> list[_Module]:
    head, modes, files = model.classifier, backbone.pooling, backbone.located()
    pooling = {
        "word_embedding_dimension": model.config.hidden_size,
        "pooling_mode": modes[0] if len(modes) == 1 else modes,
        "include_prompt": not backbone.unpooled_tokens,
    }
    layers = [
        (kind, files.json(f"{path}/config.json"), layer.state_dict())
        for (kind, path), layer in zip(backbone.layers, model.layers, strict=True)
    ]
    last = {
        "in_features": model.full_width,
        "out_features": len(head.weight),
        "bias": True,
        "activation_function": "torch.nn.modules.linear.Identity",
    }
    weight = F.pad(head.weight.detach(), (0, model.full_width - head.in_features))
    weights = {"linear.weight": weight, "linear.bias": head.bias.detach()}
    return [("Pooling", pooling, {}), *layers, ("Dense", last, weights)]
