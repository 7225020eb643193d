"""Writing one task as an ordinary model of timm or transformers."""

from __future__ import annotations

import inspect
import json
import os
import warnings
from pathlib import Path
from typing import Any

from avalanche_isolation._errors import refusal
from avalanche_isolation._files import staging_folder
from avalanche_isolation.learner.predicting import Opened
from avalanche_isolation.models.backbones import Backbone, image_processor, quietly
from avalanche_isolation.subnets.io.export import export_subnetwork

_AS_ONNX = "give a path that ends in .onnx"


def export_task(opened: Opened, backbone: Backbone | None, path: Path) -> list[Path]:
    """Write the only task that is open into a new folder."""
    answerer = opened.answerer
    if backbone is None:
        reason = f"{opened.manifest.base} is no model of timm or transformers"
        raise refusal("export", reason, _AS_ONNX)
    if len(answerer.names) > 1:
        reason = "an ordinary model holds one task"
        raise refusal("export", reason, f"pass task=, or {_AS_ONNX}")
    if len(answerer.among) > 1:
        reason = f"it has {len(answerer.among)} parts, which are several networks"
        remedy = f"{_AS_ONNX}, or learn all its data at once under another name"
        raise refusal(f"task {answerer.names[0]!r}", reason, remedy)
    if path.exists() and not (path.is_dir() and not os.listdir(path)):
        raise refusal(str(path), "it exists already", "give a new folder")
    model, names = export_subnetwork(answerer.store, *answerer.among), answerer.classes
    labels = [names[0].get(i, f"unused {i}") for i in range(max(names[0]) + 1)]
    size = opened.manifest.preprocessing.get("image_size")
    size = (size, size) if isinstance(size, int) else size and tuple(size)
    with staging_folder(path.parent) as staging:
        if backbone.library == "timm":
            _save_timm(model, backbone, labels, size, staging / "model")
        else:
            _save_transformers(model, opened, backbone, labels, size, staging / "model")
        os.replace(staging / "model", path)
    return sorted(path.iterdir())


def _save_timm(
    model: Any, backbone: Backbone, labels: list[str], size: Any, folder: Path
) -> None:
    from timm.models import save_for_hf

    config = json.loads((backbone.files() / "config.json").read_bytes())
    arguments = config.get("model_args", {}) | {"num_classes": len(labels)}
    if model.pretrained_cfg.get("fixed_input_size"):
        arguments["img_size"] = size
    # Without what describes the old classes, or another size for testing.
    model.pretrained_cfg = {
        key: value
        for key, value in model.pretrained_cfg.items()
        if not key.startswith(("label_", "test_"))
    } | {"input_size": (len(backbone.mean), *size), "num_classes": len(labels)}
    model.num_classes = len(labels)
    own = {"num_classes": len(labels), "label_names": labels}
    save_for_hf(model, str(folder), own, arguments, safe_serialization=True)


def _save_transformers(
    model: Any,
    opened: Opened,
    backbone: Backbone,
    labels: list[str],
    size: Any,
    folder: Path,
) -> None:
    import transformers

    model.config.id2label = dict(enumerate(labels))
    model.config.label2id = {name: i for i, name in enumerate(labels)}
    with quietly(transformers):
        model.save_pretrained(folder)
        if backbone.modality == "text":
            tokenizer = backbone.tokenizer()
            tokenizer.model_max_length = opened.manifest.preprocessing["max_length"]
            tokenizer.save_pretrained(folder)
            return
        _resized(image_processor(backbone), backbone, size).save_pretrained(folder)
    optional = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    if optional and size != backbone.image_size:
        warnings.warn(
            "The task was learned at another image size than the backbone's, so call "
            "the exported model with interpolate_pos_encoding=True.",
            stacklevel=4,
        )


def _resized(processor: Any, backbone: Backbone, size: Any) -> Any:
    """The image processor, with each of its sizes scaled as the inputs are."""
    own: Any = backbone.image_size
    scales = {"height": size[0] / own[0], "width": size[1] / own[1]}
    rule = processor.to_dict()
    for name in ("size", "crop_size"):
        if rule.get(name):
            rule[name] = {
                side: round(value * scales.get(side, max(scales.values())))
                for side, value in rule[name].items()
                if value
            }
    return type(processor).from_dict(rule)
