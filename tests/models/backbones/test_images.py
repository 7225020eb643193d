"""Images are prepared as the model's own library does, and none loses a large part."""

import io
import os
import threading
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from avalanche_isolation import IsolationError
from avalanche_isolation.benchmarks import heterogeneous_benchmark, prepare
from avalanche_isolation.benchmarks.sources import images
from avalanche_isolation.models import Backbone
from tests.benchmarks import tiny_models
from tests.benchmarks.helpers import class_folders, save, tensors

pytestmark = pytest.mark.filterwarnings("ignore:.* copies", "ignore:.* also training")
SHAPES = [(83, 120), (121, 90), (64, 64), (20, 27)]
CROP = {"crop_size": {"height": 32, "width": 32}}
PLAIN = {"crop": "central square", "resize": "bicubic", "image_size": 8}
PLAIN |= {"channels": 3, "mean": 0.0, "std": 1.0}


def photo(height, width):
    """Detail so fine that a shift by one pixel shows."""
    coarse = np.random.RandomState(0).randint(60, 200, (16, 16, 3), "u1")
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def check_inputs(folder, own, tmp_path):
    source = class_folders(tmp_path / "photos")
    rule = heterogeneous_benchmark([source], backbone=folder).info.to_dict()
    rule = rule["preprocessing"]
    for image in (photo(*shape) for shape in SHAPES):
        apart = (prepare(image, rule)[0] - own(image)).abs().amax((1, 2))
        levels = 255 * apart * torch.tensor(rule["std"])
        assert levels.max() < 2.5, image.size


@pytest.mark.parametrize(
    ("model", "processor", "settings"),
    [
        ("ViT", "ViT", {"size": {"height": 24, "width": 32}}),
        ("Dinov2", "Bit", {"size": {"shortest_edge": 37}, **CROP}),
        ("ResNet", "ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.875}),
        ("ConvNext", "ConvNext", {"size": {"shortest_edge": 384}}),
        ("MobileViT", "MobileViT", {"size": {"shortest_edge": 36}, **CROP}),
        ("EfficientNet", "EfficientNet", {"size": {"height": 32, "width": 32}}),
        ("EfficientNet", "EfficientNet", {"rescale_offset": True}),
        ("Levit", "Levit", {"size": {"shortest_edge": 32}, **CROP}),
        ("PoolFormer", "PoolFormer", {"size": {"shortest_edge": 32}, **CROP}),
        ("DeiT", "DeiT", {}),
        ("MobileNetV2", "MobileNetV2", {}),
        ("CLIP", "CLIP", {}),
        ("Siglip", "Siglip", {}),
    ],
)
def test_inputs_are_those_of_the_image_processor(model, processor, settings, tmp_path):
    library, folder = pytest.importorskip("transformers"), tmp_path / "model"
    getattr(library, f"{model}Config")().save_pretrained(folder)
    getattr(library, f"{processor}ImageProcessor")(**settings).save_pretrained(folder)
    own = library.AutoImageProcessor.from_pretrained(folder)
    check_inputs(
        folder, lambda x: own(x, return_tensors="pt").pixel_values[0], tmp_path
    )


@pytest.mark.parametrize(
    "data",
    [
        {"crop_pct": 0.875},
        {"crop_pct": 0.95, "interpolation": "bilinear"},
        {"crop_pct": 0.8, "crop_mode": "squash"},
        {"crop_pct": 0.9, "input_size": (3, 16, 18)},
    ],
)
def test_inputs_are_those_of_timms_transform(data, tmp_path):
    folder, timm = tiny_models.timm_model(tmp_path / "vit", **data), __import__("timm")
    data = timm.data.resolve_model_data_config(Backbone.open(folder).classifier(2))
    check_inputs(folder, timm.data.create_transform(**data), tmp_path)


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("pretrained", [True, False])
def test_a_wide_or_tall_image_is_stretched_and_counted(pretrained, cache, tmp_path):
    for index, shape in enumerate([(16, 64), (64, 16), (24, 32)] * 4):
        pixels = np.full((*shape, 3), 100 + index, np.uint8)
        pixels[: shape[0] // 9, : shape[1] // 9] = 255  # A crop loses this corner.
        save(Image.fromarray(pixels), tmp_path / "a" / str(index % 2) / f"{index}.png")
    backbone = tiny_models.timm_model(tmp_path / "vit") if pretrained else None
    with pytest.warns(UserWarning, match="a: 8 of 12 images were too wide or tall"):
        benchmark = heterogeneous_benchmark(
            [tmp_path / "a"], backbone=backbone, cache=cache
        )
    streams = benchmark.train_stream, benchmark.test_stream
    x = torch.cat([tensors(stream[0].dataset)[0] for stream in streams])
    assert (x[:, 0, 0, 0] > x[:, 0, 8, 8] + 0.5).sum() == 8
    rule, wide = benchmark.info.preprocessing, tmp_path / "a" / "0" / "0.png"
    assert any(torch.equal(prepare(wide, rule)[0], row) for row in x)
    cropped = prepare(wide, {k: v for k, v in rule.items() if k != "max_aspect"})
    assert cropped[0, 0].unique().numel() == 1  # As a model of 0.2.0 has it stored.


def piped(data):
    reading, writing = os.pipe()

    def write():
        with open(writing, "wb") as file:
            file.write(data)

    threading.Thread(target=write).start()
    return open(reading, "rb")


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff"])
def test_a_photo_is_upright_however_it_is_given(suffix, tmp_path):
    exif, path, upright = Image.Exif(), tmp_path / f"a.{suffix}", photo(24, 32)
    exif[274] = 6  # A phone that was held upright.
    options = {"quality": 100, "subsampling": 0} if suffix == "jpg" else {}
    upright.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, **options)
    data = path.read_bytes()
    with open(path, "rb") as file, piped(data) as pipe, Image.open(path) as opened:
        given = [path, data, bytearray(data), io.BytesIO(data), file, pipe, opened]
        batch = prepare([*given, opened], PLAIN)
        assert not file.closed
    assert all(torch.equal(row, batch[0]) for row in batch)
    assert (batch[0] - prepare(upright, PLAIN)).abs().max() < 0.02


def test_an_image_past_the_limit_is_refused_however_it_is_given(monkeypatch):
    photo(40, 40).save(data := io.BytesIO(), "PNG")
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    for given in data.getvalue(), data, Image.open(data), np.zeros((40, 40)):
        with pytest.raises(IsolationError, match="past the limit"):
            prepare([given], PLAIN)
    with pytest.raises(IsolationError, match="image 0: it cannot be read"):
        prepare(b"no image", PLAIN)


@pytest.mark.parametrize("size", [(8, 12), (32, 32)])
def test_dinov2_averages_its_positions_for_small_images_alone(
    size, tmp_path, monkeypatch
):
    library = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = library.Dinov2Config(image_size=64, patch_size=4, **sizes)
    library.Dinov2Model(config).save_pretrained(tmp_path)
    library.BitImageProcessor(size={"shortest_edge": 32}, **CROP).save_pretrained(
        tmp_path
    )
    backbone, x = Backbone.open(tmp_path), torch.zeros(1, 3, *size)
    ours, plain = (
        replace(backbone, smooth_positions=on).classifier(2, size).dinov2.embeddings
        for on in (backbone.smooth_positions, False)
    )
    found, sampled = ours(x), plain(x)
    smooth = partial(torch.nn.functional.interpolate, antialias=True)
    monkeypatch.setattr(torch.nn.functional, "interpolate", smooth)
    assert not torch.allclose(plain(x), sampled, atol=1e-3)
    torch.testing.assert_close(found, plain(x) if size[0] < 32 else sampled)
