"""Exports give the answers of ``predict``, through other libraries alone."""

import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from avalanche_isolation import IsolationError
from tests.benchmarks import tiny_models
from tests.experiments.helpers import command
from tests.learner import helpers as h


def by_onnx_runtime(path, inputs):
    """Use only what the export wrote."""
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    about = json.loads(path.with_suffix(".json").read_text())
    rule = about["preprocessing"]
    if "tokenizer" in rule:
        from tokenizers import Tokenizer

        texts = Tokenizer.from_file(
            str(path.with_name(rule["tokenizer"]))
        ).encode_batch(inputs)
        fields = {"input_ids": "ids", "token_type_ids": "type_ids"}
        feed = {
            name: np.array([getattr(text, fields.get(name, name)) for text in texts])
            for name in about["inputs"]
        }
    else:
        size, border = (rule["image_size"],) * 2, (1 - rule.get("crop_fraction", 1)) / 2
        method = Image.Resampling[rule["resize"].upper()]
        x = [
            ImageOps.fit(Image.open(p).convert("RGB"), size, method, border)
            for p in inputs
        ]
        x = (np.array(x) / 255 - rule["mean"]) / rule["std"]
        feed = {"pixel_values": x.transpose(0, 3, 1, 2).astype("float32")}
    return about, dict(zip(about["outputs"], session.run(None, feed), strict=True))


def check_onnx(folder, inputs, path, task=None):
    pytest.importorskip("onnxscript")
    ended = command("export", folder, path, *(["--task", task] if task else []))
    assert ended.status == 0, ended.err
    expected = h.answers(folder, inputs, task=task)
    about, found = by_onnx_runtime(path, [p.input for p in expected])
    pairs = zip(found["task"], found["label"], strict=True)
    named = [(about["tasks"][t], about["labels"][t][c]) for t, c in pairs]
    assert named == [(p.task, p.label) for p in expected]
    np.testing.assert_allclose(
        found["probability"], [p.probability for p in expected], atol=1e-3
    )
    np.testing.assert_allclose(found["scores"].sum(1), 1, atol=1e-4)
    if task is None:
        assert found["unknown"].tolist() == [p.unknown for p in expected]
    assert b"avalanche_isolation/" not in path.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("task", [None, "digits"])
def test_onnx_of_a_pretrained_base(rich, tmp_path, task):
    check_onnx(rich.folder, rich.inputs, tmp_path / "zoo.onnx", task)
    assert h.files(tmp_path) == ["zoo.json", "zoo.onnx"]


@pytest.mark.slow
def test_onnx_of_our_own_network(made, scratch, tmp_path):
    check_onnx(scratch, made.inputs, tmp_path / "own.onnx")


@pytest.mark.slow
def test_onnx_of_text(desk, tmp_path):
    texts = ["bee", "cat and and and", "ant and", "bee " * 200]
    check_onnx(desk.folder, texts, tmp_path / "desk.onnx")


def check_probabilities(logits, labels, expected):
    best = logits.softmax(1).max(1)
    assert [labels[i] for i in best.indices.tolist()] == [p.label for p in expected]
    np.testing.assert_allclose(
        best.values, [p.probability for p in expected], atol=1e-3
    )


@pytest.mark.slow
@torch.no_grad()
def test_a_task_that_hides_weights_becomes_a_timm_model(rich, tmp_path):
    timm = pytest.importorskip("timm")
    h.learner(rich.folder).export(tmp_path / "out", task="digits")
    model = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval()
    rule = timm.data.resolve_model_data_config(model) | {"crop_pct": 1.0}
    images = [
        ImageOps.fit(Image.open(path).convert("RGB"), (16, 16), Image.BICUBIC, 0.05)
        for path in sorted(rich.digits.rglob("*.png"))
    ]
    x = torch.stack(list(map(timm.data.create_transform(**rule), images)))
    expected = h.answers(rich.folder, rich.digits, task="digits")
    check_probabilities(model(x), model.pretrained_cfg["label_names"], expected)


def test_a_task_becomes_a_transformers_model(made, desk, tmp_path):
    library = pytest.importorskip("transformers")
    h.learner(desk.folder).export(tmp_path / "pets", task="pets")
    texts = ["cat and", "dog", "ant"]
    found = library.pipeline(
        "text-classification", str(tmp_path / "pets"), device="cpu"
    )(texts)
    expected = h.answers(desk.folder, texts, task="pets")
    assert [row["label"] for row in found] == [p.label for p in expected]
    assert [row["score"] for row in found] == pytest.approx(
        [p.probability for p in expected], abs=1e-4
    )

    learner = h.learner(tmp_path / "zoo")
    learner.learn(made.warm, backbone=tiny_models.vit(tmp_path / "vit"), image_size=8)
    with pytest.warns(UserWarning, match="interpolate_pos_encoding=True"):
        learner.export(out := tmp_path / "warm")
    expected = learner.predict(made.warm)
    x = library.AutoImageProcessor.from_pretrained(out)(
        [Image.open(p.input) for p in expected], return_tensors="pt"
    )
    assert x["pixel_values"].shape[2:] == (8, 8)
    model = library.AutoModelForImageClassification.from_pretrained(out)
    logits = model(**x, interpolate_pos_encoding=True).logits.detach()
    check_probabilities(logits, model.config.id2label, expected)


@pytest.mark.slow
def test_an_export_that_cannot_be_made_replaces_nothing(rich, scratch, tmp_path):
    (tmp_path / "mine.json").write_text("{}")
    for folder, path, task, message in [
        (rich.folder, tmp_path / "out", None, "holds one task"),
        (rich.folder, tmp_path / "out", "warm", "it has 2 parts"),
        (rich.folder, tmp_path, "cold", "exists already"),
        (rich.folder, tmp_path / "mine.onnx", None, "no export wrote"),
        (rich.folder, rich.folder / "model.onnx", None, "inside the model's folder"),
        (scratch, tmp_path / "out", "cold", "no model of timm"),
    ]:
        with pytest.raises(IsolationError, match=message):
            h.learner(folder).export(path, task=task)
    assert h.files(tmp_path) == ["mine.json"]
