"""Exports give the answers of ``predict``, through other libraries alone."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from avalanche_isolation import IsolationError
from avalanche_isolation.benchmarks import prepare
from avalanche_isolation.learner.export.onnx import VERSION
from avalanche_isolation.learner.folder.base import Base
from avalanche_isolation.learner.folder.model_folder import ModelFolder
from avalanche_isolation.learner.folder.tasks import TaskFiles
from avalanche_isolation.models import IsolatedModel
from avalanche_isolation.subnets.heads import pad_outputs
from avalanche_isolation.subnets.store.copies import head_alone
from tests.benchmarks import tiny_models
from tests.experiments.helpers import command
from tests.learner import helpers as h

TEXTS = ["BEE", "cat and and and", "ant and dog", "bee cat " * 20]


def pixel_values(path, rule):
    """Prepare an image as ``docs/learner.md`` says, for a square size."""
    image, side = Image.open(path).convert("RGB"), rule["image_size"]
    method, shorter = Image.Resampling[rule["resize"].upper()], min(image.size)
    if max(image.size) / shorter > rule.get("max_aspect", math.inf):
        image = image.resize((side, side), method)
    else:
        least = rule.get("resize_to", [side])[0]
        sides = [least * own // shorter for own in image.size]
        sides = [least, least] if rule["crop"] == "none" else sides
        whole = round if rule.get("crop_rounding") == "even" else math.floor
        left, top = (whole((own - side) / 2) for own in sides)
        image = image.resize(sides, method).crop((left, top, left + side, top + side))
    x = np.array(image)[..., :: -1 if rule.get("channel_order") == "BGR" else 1]
    return ((x / 255 - rule["mean"]) / rule["std"]).transpose(2, 0, 1).astype("f4")


def by_onnx_runtime(path, inputs):
    """Use only what the export wrote."""
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    about = json.loads(path.with_suffix(".json").read_text())
    rule = about["preprocessing"]
    if "tokenizer" in rule:
        from tokenizers import Tokenizer

        texts = [rule.get("prompt", "") + text for text in inputs]
        texts = [text.lower() if rule.get("lowercase") else text for text in texts]
        tokenizer = Tokenizer.from_file(str(path.with_name(rule["tokenizer"])))
        encoded = tokenizer.encode_batch(texts)
        fields = {"input_ids": "ids", "token_type_ids": "type_ids"}
        feed = {
            name: np.array([getattr(text, fields.get(name, name)) for text in encoded])
            for name in about["inputs"]
        }
    else:
        feed = {"pixel_values": np.stack([pixel_values(p, rule) for p in inputs])}
    return about, dict(zip(about["outputs"], session.run(None, feed), strict=True))


def check_description(path, name):
    """A change of its keys needs a new version, with samples of its own."""
    sample = h.SAMPLES / "onnx" / f"v{VERSION}-{name}.json"
    assert json.loads(path.read_text()) == json.loads(sample.read_text())


def export_onnx(folder, path, task=None):
    pytest.importorskip("onnxscript")
    ended = command("export", folder, path, *(["--task", task] if task else []))
    assert ended.status == 0, ended.err
    assert b"avalanche_isolation/" not in path.read_bytes()
    return path


def check_onnx(path, expected):
    about, found = by_onnx_runtime(path, [p.input for p in expected])
    pairs = zip(found["task"], found["label"], strict=True)
    named = [(about["tasks"][t], about["labels"][t][c]) for t, c in pairs]
    assert named == [(p.task, p.label) for p in expected]
    np.testing.assert_allclose(
        found["probability"], [p.probability for p in expected], atol=1e-3
    )
    np.testing.assert_allclose(found["scores"].sum(1), 1, atol=1e-4)
    flags = found["unknown"].tolist() if "unknown" in found else [None] * len(named)
    assert flags == [p.unknown for p in expected]


@pytest.fixture(scope="module", params=[None, "digits", "warm"])
def fronts(request, rich, tmp_path_factory):
    """All the tasks, the one with a mask, or the one that has grown, in four forms."""
    task, root = request.param, tmp_path_factory.mktemp("fronts")
    manifest = ModelFolder(rich.folder).manifest()
    names = [task] if task else list(manifest.tasks)
    network = Base.read(rich.folder, manifest, trust=False).network()
    predictor = TaskFiles.read(rich.folder, manifest, names).load(network).predictor
    model = IsolatedModel(network).eval()
    model.engine.adopt(predictor)
    only_heads = [head_alone(predictor.store, i) is not None for i in model.subnetworks]
    assert only_heads == [n != "digits" for n in names for _ in manifest.tasks[n]]
    sources = [*rich.inputs, patterns(root / "wide", 16, 50, count=2)]
    sources.append(patterns(root / "usual", 21, 30, count=2))
    return SimpleNamespace(
        task=task,
        names=names,
        manifest=manifest,
        images=[sorted(source.rglob("*.png")) for source in sources],
        learner=h.learner(rich.folder),
        model=model,
        torch_export=model.export(),
        onnx=export_onnx(rich.folder, root / "out" / "zoo.onnx", task),
    )


@pytest.mark.slow
def test_onnx_of_a_pretrained_base(fronts):
    images = [image for source in fronts.images for image in source]
    check_onnx(fronts.onnx, fronts.learner.predict(images, task=fronts.task))
    assert h.files(fronts.onnx.parent) == ["zoo.json", "zoo.onnx"]
    if fronts.task is None:
        check_description(fronts.onnx.with_suffix(".json"), "images")


@pytest.mark.slow
@settings(max_examples=12, deadline=None)
@given(data=st.data(), count=st.integers(1, 70), window=st.integers(1, 70))
def test_the_model_the_learner_and_both_exports_answer_alike(
    fronts, data, count, window
):
    image = st.sampled_from(fronts.images).flatmap(st.sampled_from)
    images = data.draw(st.lists(image, min_size=count, max_size=count))
    found = list(fronts.learner.stream(images, task=fronts.task, window=window))
    check_onnx(fronts.onnx, found)

    model, x = fronts.model, prepare(images, fronts.manifest.preprocessing)
    with torch.no_grad():
        logits, exported = model(x), fronts.torch_export(x)
        routed = model.route_scores(x).softmax(1)
    logits = pad_outputs(logits, exported.shape[1])
    torch.testing.assert_close(
        exported.softmax(1), logits.softmax(1), atol=1e-4, rtol=0
    )
    labels = torch.tensor(list(model.subnetworks.values()))
    for answer, scores, shares in zip(found, logits.softmax(1), routed, strict=True):
        task = fronts.names[label := labels[shares.argmax()]]
        name = fronts.manifest.classes(task)[int(scores.argmax())]
        probability = float(shares[labels == label].sum() * scores.max())
        assert answer[1:4] == (task, name, pytest.approx(probability, abs=1e-3))
    if fronts.task is None:
        each = model.predictor.familiarity(x, list(model.subnetworks))
        own = each[range(count), routed.argmax(1)].tolist()
        assert [p.familiarity for p in found] == pytest.approx(own, abs=0.05, rel=0.01)


@pytest.mark.slow
def test_onnx_of_our_own_network(made, scratch, tmp_path):
    path = export_onnx(scratch, tmp_path / "own.onnx")
    check_onnx(path, h.answers(scratch, made.inputs))


@pytest.mark.slow
def test_onnx_of_text(desk, tmp_path):
    texts = ["bee", "cat and and and", "ant and", "bee " * 200]
    path = export_onnx(desk.folder, tmp_path / "desk.onnx")
    check_onnx(path, h.answers(desk.folder, texts))


@pytest.mark.slow
def test_onnx_of_a_sentence_model(prompted, tmp_path):
    path = export_onnx(prompted, tmp_path / "desk.onnx")
    check_onnx(path, h.answers(prompted, TEXTS))
    check_description(tmp_path / "desk.json", "text")


def check_probabilities(logits, labels, expected):
    best = logits.softmax(1).max(1)
    assert [labels[i] for i in best.indices.tolist()] == [p.label for p in expected]
    np.testing.assert_allclose(
        best.values, [p.probability for p in expected], atol=2e-3
    )
    assert best.values.min() < 0.99  # Or any preparation would pass.


def check_pipeline(kind, folder, inputs, expected, **options):
    run = pytest.importorskip("transformers").pipeline(kind, str(folder), device="cpu")
    found = [r[0] if isinstance(r, list) else r for r in run(inputs, **options)]
    assert [row["label"] for row in found] == [p.label for p in expected]
    scores = [p.probability for p in expected]
    assert [row["score"] for row in found] == pytest.approx(scores, abs=5e-3)
    assert min(scores) < 0.99


def patterns(folder, height, width, count=10):
    """Two classes that differ little, so that every pixel moves the probabilities."""
    random = np.random.RandomState(0)
    for index in range(2 * count):
        pixels = random.randint(40, 180, (6, 6, 3), "u1")
        pixels[..., index % 2] += 4
        image = Image.fromarray(pixels).resize((width, height), Image.BICUBIC)
        (folder / str(index % 2)).mkdir(parents=True, exist_ok=True)
        image.save(folder / str(index % 2) / f"{index:02}.png")
    return folder


@torch.no_grad()
def check_timm(folder, expected):
    timm = pytest.importorskip("timm")
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    x = torch.stack([transform(Image.open(p.input).convert("RGB")) for p in expected])
    check_probabilities(model(x), model.pretrained_cfg["label_names"], expected)


@pytest.mark.slow
def test_a_task_that_hides_weights_becomes_a_timm_model(rich, tmp_path):
    h.learner(rich.folder).export(tmp_path / "out", task="digits")
    check_timm(tmp_path / "out", h.answers(rich.folder, rich.digits, task="digits"))


@pytest.mark.parametrize("library", ["timm", "transformers"])
@pytest.mark.parametrize(
    ("shape", "size"),
    [((21, 30), None), ((30, 23), 24), ((21, 30), (8, 12)), ((16, 60), None)],
)
def test_an_image_task_answers_alike_in_its_library(library, shape, size, tmp_path):
    if library == "timm":
        base = tiny_models.timm_model(tmp_path / "base", crop_pct=0.875)
    else:
        rule = {"size": {"shortest_edge": 16}, "crop_pct": 0.875}
        base = tiny_models.vit(tmp_path / "base", "ConvNextImageProcessor", **rule)
        stale(base, problem_type="multi_label_classification")
    learner, source = h.learner(tmp_path / "zoo"), patterns(tmp_path / "a", *shape)
    learner.learn(source, backbone=base, image_size=size, epochs=1)
    learner.export(out := tmp_path / "out")
    expected = learner.predict(source)
    if library == "timm":
        check_timm(out, expected)
    else:
        inputs = [p.input for p in expected]
        check_pipeline("image-classification", out, inputs, expected)


def test_a_task_of_wide_and_other_images_says_which_rule_it_exports(made, tmp_path):
    learner, source = h.learner(tmp_path / "zoo"), patterns(tmp_path / "a", 16, 16)
    patterns(source, 16, 60, count=2)
    learner.learn(source, backbone=made.base, epochs=1)
    with pytest.warns(UserWarning, match="too wide or tall to crop, and 1. were not"):
        learner.export(tmp_path / "out")


def doubtful(path):
    """A table with some wrong labels, so that no answer is certain."""
    tiny_models.table(path)
    text = (
        path.read_text().replace("t and and,", "x,").replace("ant and,ant", "ant,bee")
    )
    path.write_text(text.replace("bee and,bee", "bee and,cat"))
    return path


def stale(base, **settings):
    """Leave the settings of an old task in a base's configuration."""
    config = json.loads((base / "config.json").read_text()) | settings
    (base / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
@pytest.mark.parametrize("old", ["regression", "multi_label_classification"])
def test_a_task_on_a_text_classifier_becomes_a_transformers_model(kind, old, tmp_path):
    loader = "AutoModelForSequenceClassification"
    base = tiny_models.text_model(tmp_path / "base", kind, loader, "left", num_labels=1)
    stale(base, problem_type=old, sbert_ce_default_activation_function="torch.nn.Tanh")
    learner = h.learner(tmp_path / "desk")
    learner.learn(doubtful(tmp_path / "a.csv"), backbone=base, max_length=6, epochs=1)
    learner.export(out := tmp_path / "out")
    options = {"truncation": True, "batch_size": 4}
    check_pipeline("text-classification", out, TEXTS, learner.predict(TEXTS), **options)
    assert "Tanh" not in (out / "config.json").read_text()


@pytest.fixture(scope="module")
def prompted(tmp_path_factory):
    """A folder whose base has a prompt, lower case, and layers after its pooling."""
    modules = pytest.importorskip("sentence_transformers.models")
    root = tmp_path_factory.mktemp("prompted")
    options = {"prompts": {"a": "and and "}, "default_prompt_name": "a"}
    options |= {"include_prompt": False, "truncate_dim": 5}
    layers = modules.Dense(8, 6), modules.Normalize()
    base = tiny_models.sentence_model(root / "base", *layers, **options)
    (base / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    table = doubtful(root / "animals.csv")
    h.learner(root / "desk").learn(table, backbone=base, max_length=12, epochs=1)
    return root / "desk"


@pytest.mark.parametrize("base", ["prompted", "bert", "t5"])
def test_a_pooled_task_becomes_a_sentence_model(base, request, tmp_path):
    library, folder = pytest.importorskip("sentence_transformers"), tmp_path / "desk"
    if base == "prompted":
        folder = request.getfixturevalue("prompted")
    else:
        base = tiny_models.text_model(tmp_path / "base", base, side="left")
        h.learner(folder).learn(doubtful(tmp_path / "a.csv"), backbone=base, epochs=1)
    h.learner(folder).export(out := tmp_path / "out")
    model = library.SentenceTransformer(str(out), device="cpu")
    logits = model.encode(TEXTS, convert_to_tensor=True)
    labels = json.loads((out / "labels.json").read_text())
    check_probabilities(logits, labels, h.answers(folder, TEXTS))


@pytest.mark.slow
def test_an_export_that_cannot_be_made_replaces_nothing(rich, scratch, tmp_path):
    (tmp_path / "mine.json").write_text("{}")
    for folder, path, task, message in [
        (rich.folder, tmp_path / "out", None, "holds one task"),
        (h.SAMPLES / "v1/graft", tmp_path / "out", "warm", "it has 2 parts"),
        (rich.folder, tmp_path, "cold", "exists already"),
        (rich.folder, tmp_path / "mine.onnx", None, "no export wrote"),
        (rich.folder, rich.folder / "model.onnx", None, "inside the model's folder"),
        (scratch, tmp_path / "out", "cold", "no model of timm"),
    ]:
        with pytest.raises(IsolationError, match=message):
            h.learner(folder).export(path, task=task)
    assert h.files(tmp_path) == ["mine.json"]
