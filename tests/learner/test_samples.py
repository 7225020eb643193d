"""Model folders of every format version keep working."""

import json
import shutil
from pathlib import Path

import pytest

from avalanche_isolation import Learner
from tests.learner import helpers as h
from tests.learner.samples import pretrained
from tests.learner.samples.make import inputs

SAMPLES = Path(__file__).with_name("samples")


@pytest.mark.parametrize(
    "version", sorted(file.parent.name for file in SAMPLES.glob("v*/answers.json"))
)
@pytest.mark.parametrize("method", ["graft", "grapa-plus"])
def test_a_stored_folder_answers_the_same_and_learns_on(version, method, tmp_path):
    pytest.importorskip("timm")
    sample = SAMPLES / version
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


@pytest.fixture(params=pretrained.BASES)
def stored(request, tmp_path):
    """A base's name, a learner on a copy of its sample, and the sample's answers."""
    pytest.importorskip("transformers")
    base = request.param
    folder = shutil.copytree(SAMPLES / "v1" / base, tmp_path / "model")
    expected = json.loads((SAMPLES / "v1" / "pretrained.json").read_text())[base]
    return base, Learner(folder, device="cpu"), expected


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
