"""How a model's own library prepares its images, as fields of a ``Backbone``."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from PIL import Image

from avalanche_isolation.models.backbones.files import Files
from avalanche_isolation.models.backbones.libraries import library, quietly

_CONVNEXT_STRETCHES_FROM = 384  # Its processor crops only for smaller sides.
_DIGITS = 6  # Those that float32 keeps of a mean or a deviation.


def describe_timm(files: Files) -> dict[str, Any]:
    """Read the settings of timm's transform."""
    config = files.json("config.json")
    data = library("timm.data", files.name).resolve_data_config(
        pretrained_cfg=config.get("pretrained_cfg", config)
    )
    return {
        "image_size": tuple(data["input_size"][1:]),
        "mean": tuple(data["mean"]),
        "std": tuple(data["std"]),
        "resize": data["interpolation"],
        "crop": data["crop_mode"] == "center",
        "crop_fraction": data["crop_pct"],
        "crop_rounding": "even",
    }


def describe_processor(files: Files) -> dict[str, Any]:
    """Find what the image processor does by running it on plain images.

    Its settings do not tell: several processors do more than those say, such as
    normalising twice, or resizing to 8/7 of the stated size.
    """
    with quietly(transformers := library("transformers", files.name)):
        processor = files.load(transformers.AutoImageProcessor)

    def run(colour: str, width: int = 64, **options: Any) -> np.ndarray:
        image = Image.new("RGB", (width, 64), colour)
        outputs = processor(image, return_tensors="pt", **options)
        return outputs["pixel_values"][0].double().numpy()

    height, width = run("black").shape[1:]
    resized = run("black", do_center_crop=False).shape[1:]
    crop = run("black", 128, do_center_crop=False).shape[1:] != resized
    fraction = height / resized[0]
    if height / fraction < resized[0]:  # Rounding down must give that side again.
        fraction = math.nextafter(fraction, 0)
    if "ConvNext" in type(processor).__name__ and height < _CONVNEXT_STRETCHES_FROM:
        crop, fraction = True, processor.crop_pct  # It crops within its resizing.
    black, white, red = (
        run(colour)[:, height // 2, width // 2] for colour in ("black", "white", "red")
    )
    return {
        "image_size": (height, width),
        "mean": tuple((0 - black / (white - black)).round(_DIGITS).tolist()),
        "std": tuple((1 / (white - black)).round(_DIGITS).tolist()),
        "resize": Image.Resampling(getattr(processor, "resample", 3)).name.lower(),
        "crop": crop,
        "crop_fraction": fraction,
        "crop_rounding": "down",
        "channel_order": "RGB" if red[0] != black[0] else "BGR",
    }
