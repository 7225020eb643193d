"""Model folders of every format version keep working."""

import json
import shutil
from dataclasses import fields

import pytest

from avalanche_isolation import Learner
from avalanche_isolation.learner.folder import manifest
from avalanche_isolation.learner.folder.base import OPTIONS
from avalanche_isolation.models import Backbone
from tests.learner import helpers as h
from tests.learner.samples import pretrained
from tests.learner.samples.make import inputs

pytestmark = pytest.mark.slow
VERSIONS = [f"v{version}" for version in range(1, manifest.VERSION + 1)]
# A change to these needs a new version of the format, with samples of its own.
KEYS = {
    manifest.Manifest: "format version method base preprocessing network tasks "
    "route previous",
    manifest.BaseEntry: "name kind modality revision sha256 options drawn outputs "
    "objective",
    manifest.PartEntry: "id subnetwork memory grows classes renamed samples altered "
    "accuracy bit_depths columns folder",
}
BACKBONE_DEFAULTS = {
    **dict.fromkeys(["image_size", "crop_rounding", "max_length", "token_limit"]),
    **{"mean": (), "std": (), "resize": "bicubic", "crop": True, "crop_fraction": 1},
    **{"channel_order": "RGB", "prompt": "", "lowercase": False, "padding_side": None},
    **{"fixed_length": False, "pooling": (), "unpooled_tokens": 0, "layers": ()},
    **{"embedding_width": None, "smooth_positions": False},
}


def test_the_keys_of_model_json_are_those_of_its_version():
    assert manifest.VERSION == 3
    assert {kind: " ".join(kind.model_fields) for kind in KEYS} == KEYS
    assert set(OPTIONS) == {"library", *BACKBONE_DEFAULTS}


def test_every_field_of_a_backbone_is_stored_and_an_absent_one_keeps_its_meaning():
    in_the_entry = "name", "modality", "revision", "local", "trust_remote_code"
    assert {each.name for each in fields(Backbone)} == {*OPTIONS, *in_the_entry}
    assert {k: getattr(Backbone, k) for k in BACKBONE_DEFAULTS} == BACKBONE_DEFAULTS


@pytest.mark.parametrize("version", VERSIONS)
def test_a_stored_manifest_is_written_back_as_it_was(version):
    files = list(h.SAMPLES.glob(f"{version}/*/model.json"))
    assert len(files) == 5
    for file in files:
        parsed = manifest.Manifest.parse(file.read_bytes(), file.name)
        stored = json.loads(file.read_bytes())
        stored["base"].setdefault("modality", "image")
        assert json.loads(parsed.text()) == stored
        assert f"v{parsed.version}" == version


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("method", ["graft", "grapa-plus"])
def test_a_stored_folder_answers_the_same_and_learns_on(version, method, tmp_path):
    pytest.importorskip("timm")
    sample = h.SAMPLES / version
    expected = json.loads((sample / "answers.json").read_text())[method]
    learner = h.learner(shutil.copytree(sample / method, tmp_path / "model"))
    found = learner.predict(inputs(tmp_path / "inputs"))
    assert [[p.task, p.label] for p in found] == [row[:2] for row in expected]
    stored = pytest.approx([row[2] for row in expected], abs=5e-3)
    assert [p.probability for p in found] == stored
    learner.learn(h.photos(tmp_path / "new", ["green", "pink"]), epochs=1)
    assert learner.tasks["new"] == ["green", "pink"]


def check_answers(found, expected):
    for asked, rows in expected.items():
        for row, (task, label, probability, unknown) in zip(
            found[asked], rows, strict=True
        ):
            assert row == [task, label, pytest.approx(probability, abs=2e-3), unknown]


@pytest.fixture(params=[f"{v}/{base}" for v in VERSIONS for base in pretrained.BASES])
def stored(request, tmp_path):
    """A base's name, a learner on a copy of its sample, and the sample's answers."""
    pytest.importorskip("transformers")
    sample = h.SAMPLES / request.param
    folder = shutil.copytree(sample, tmp_path / "model")
    expected = json.loads(sample.with_name("pretrained.json").read_text())[sample.name]
    return sample.name, Learner(folder, device="cpu"), expected


def test_a_folder_with_masks_and_parts_answers_the_same(stored):
    base, learner, expected = stored
    assert learner.tasks == pretrained.CLASSES
    check_answers(pretrained.answers(learner, base), expected)


def test_a_folder_with_masks_and_parts_learns_on(stored, tmp_path):
    base, learner, expected = stored
    new = pretrained.source(base, tmp_path, "new", ["fox", "gnu"])
    learner.learn(new, epochs=1)
    assert learner.evaluate(new)[0].accuracy > 0.6
    for task in pretrained.CLASSES:  # A new task changes only the routed answers.
        found = pretrained.answers(learner, base)[task]
        assert [row[1] for row in found] == [row[1] for row in expected[task]]

    more = pretrained.source(base, tmp_path, "more", ["elk", "hen"], seed=2)
    learner.learn(more, task="large", epochs=1)
    reopened = Learner(tmp_path / "model", device="cpu")
    assert reopened.tasks["large"] == ["dog", "elk", "hen"]
    assert reopened.tasks["small"] == pretrained.CLASSES["small"]
    assert reopened.evaluate(more, task="large")[0].confusion["hen", "hen"] > 0
