"""Writing one task as an ordinary model of timm, transformers or sentence-transformers.

Each gets the settings with which its library prepares inputs as the task's were.
"""

from __future__ import annotations

import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from avalanche_isolation._errors import refusal
from avalanche_isolation._files import replace_file, staging_folder
from avalanche_isolation.benchmarks.preparation import stored_format
from avalanche_isolation.benchmarks.sources.images import Format
from avalanche_isolation.learner.export.sentences import save_modules
from avalanche_isolation.learner.predict.classifier import Classifier
from avalanche_isolation.models.backbones import Backbone, quietly
from avalanche_isolation.models.backbones.building import interpolates
from avalanche_isolation.subnets.store.copies import export_subnetwork

_AS_ONNX = "give a path that ends in .onnx"
# What the base's old task left in its configuration, and would change the scores.
_STALE = (
    *("sbert_ce_default_activation_function", "sentence_transformers"),
    *("function_to_apply", "task_specific_params", "finetuning_task"),
)


def export_task(classifier: Classifier, path: Path) -> list[Path]:
    """Write the classifier's only task into a new folder."""
    tasks, backbone, among = (
        classifier.tasks,
        classifier.backbone,
        classifier.tasks.choice.among,
    )
    if backbone is None:
        reason = f"{classifier.manifest.base} is no model of timm or transformers"
        raise refusal("export", reason, _AS_ONNX)
    if backbone.fixed_length:
        reason = f"its library would not pad texts as {classifier.manifest.base} needs"
        raise refusal("export", reason, _AS_ONNX)
    if len(tasks.names) > 1:
        reason = "an ordinary model holds one task"
        raise refusal("export", reason, f"pass task=, or {_AS_ONNX}")
    if len(among) > 1:
        reason = f"it has {len(among)} parts, which are several networks"
        remedy = f"{_AS_ONNX}, or learn all its samples again with replace=True"
        raise refusal(f"task {tasks.names[0]!r}", reason, remedy)
    if path.exists() and not (path.is_dir() and not os.listdir(path)):
        raise refusal(str(path), "it exists already", "give a new folder")
    model, names = export_subnetwork(tasks.predictor.store, *among), tasks.classes[0]
    labels = [names.get(i, f"unused {i}") for i in range(max(names) + 1)]
    save = _save_text if backbone.modality == "text" else _save_image_classifier
    save = _save_timm if backbone.library == "timm" else save
    with staging_folder(path.parent) as staging:
        save(model, classifier, backbone, labels, staging / "model")
        replace_file(staging / "model", path)
    return sorted(file for file in path.rglob("*") if file.is_file())


def _majority_format(classifier: Classifier) -> Format:
    """A library crops every image or none, so it does what most of the task's got."""
    form = stored_format(classifier.manifest.preprocessing)
    parts = classifier.manifest.parts(classifier.tasks.names[0])
    stretched = sum(part.altered for part in parts)
    cropped = sum(part.samples or 0 for part in parts) - stretched
    if stretched and cropped:
        warnings.warn(
            f"{stretched:,} of the task's images were too wide or tall to crop, and "
            f"{cropped:,} were not. The exported model prepares all images as the "
            "larger group; an ONNX export has the rule for both.",
            stacklevel=5,
        )
    if stretched > cropped:
        return replace(form, crop=False, resize_to=form.size)
    height, width = (int(side / form.crop_fraction) for side in form.size)
    return replace(form, resize_to=form.resize_to or (height, width))


def _save_timm(
    model: Any,
    classifier: Classifier,
    backbone: Backbone,
    labels: list[str],
    folder: Path,
) -> None:
    from timm.models import save_for_hf

    form, config = _majority_format(classifier), backbone.located().json("config.json")
    arguments = config.get("model_args", {}) | {"num_classes": len(labels)}
    if model.pretrained_cfg.get("fixed_input_size"):
        arguments["img_size"] = form.size
    # Without what describes the old classes, or another size for testing.
    model.pretrained_cfg = {
        key: value
        for key, value in model.pretrained_cfg.items()
        if not key.startswith(("label_", "test_"))
    } | {
        "input_size": (form.channels, *form.size),
        "num_classes": len(labels),
        "crop_mode": "center" if form.crop else "squash",
        "crop_pct": 1.0 if form.resize_to == form.size else backbone.crop_fraction,
    }
    model.num_classes = len(labels)
    own = {"num_classes": len(labels), "label_names": labels}
    save_for_hf(model, str(folder), own, arguments, safe_serialization=True)


def _save_classifier(model: Any, labels: list[str], folder: Path) -> None:
    import transformers

    model.config.id2label = dict(enumerate(labels))
    model.config.label2id = {name: i for i, name in enumerate(labels)}
    model.config.problem_type = "single_label_classification"
    for name in _STALE:
        vars(model.config).pop(name, None)
    with quietly(transformers):
        model.save_pretrained(folder)


def _save_text(
    model: Any,
    classifier: Classifier,
    backbone: Backbone,
    labels: list[str],
    folder: Path,
) -> None:
    tokenizer = backbone.tokenizer()
    tokenizer.model_max_length = classifier.manifest.preprocessing["max_length"]
    tokenizer.init_kwargs["padding_side"] = tokenizer.padding_side  # To be saved.
    if backbone.pooling:
        save_modules(model, backbone, classifier.manifest.preprocessing, labels, folder)
    else:
        _save_classifier(model, labels, folder)
    tokenizer.save_pretrained(folder)


def _save_image_classifier(
    model: Any,
    classifier: Classifier,
    backbone: Backbone,
    labels: list[str],
    folder: Path,
) -> None:
    form = _majority_format(classifier)
    if interpolates(model) and form.size != backbone.image_size:
        _resize_positions(model, *form.size)
    _save_classifier(model, labels, folder)
    _processor(form, classifier.manifest.preprocessing).save_pretrained(folder)


def _processor(form: Format, preprocessing: Any) -> Any:
    """A processor that does just what its settings say, unlike some backbones' own."""
    import transformers
    from PIL import Image

    height, width = form.resize_to or form.size
    settings: dict[str, Any] = {
        "size": {"shortest_edge": max(height, width)}
        if form.crop
        else {"height": height, "width": width},
        "do_center_crop": True,
        "crop_size": {"height": form.size[0], "width": form.size[1]},
        "resample": Image.Resampling[form.resize.upper()].value,
    }
    if form.channel_order == "BGR":  # Only this one can, and it does not normalise.
        return transformers.MobileViTImageProcessor(**settings)
    mean, std = preprocessing["mean"], preprocessing["std"]
    return transformers.BitImageProcessor(image_mean=mean, image_std=std, **settings)


@torch.no_grad()
def _resize_positions(model: Any, height: int, width: int) -> None:
    """Store the position embeddings at the task's size, where the model can."""
    if model.config.model_type not in ("vit", "deit"):
        warnings.warn(
            "The task was learned at another image size than the backbone's, so call "
            "the exported model with interpolate_pos_encoding=True.",
            stacklevel=5,
        )
        return
    layer, patch = model.base_model.embeddings, model.config.patch_size
    _, count, channels = layer.position_embeddings.shape
    count += (height // patch) * (width // patch) - layer.patch_embeddings.num_patches
    resized = layer.interpolate_pos_encoding(
        torch.zeros(1, count, channels), height, width
    )
    layer.position_embeddings = torch.nn.Parameter(resized.contiguous())
    model.config.image_size = height if height == width else [height, width]
