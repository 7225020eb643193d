"""Model folders of every format version keep working."""

import json
import shutil
from pathlib import Path

import pytest

from avalanche_isolation.learner.manifest import VERSION
from tests.learner import helpers as h
from tests.learner.samples.make import inputs


@pytest.mark.parametrize("version", range(1, VERSION + 1))
@pytest.mark.parametrize("method", ["graft", "grapa-plus"])
def test_a_stored_folder_answers_the_same_and_learns_on(version, method, tmp_path):
    pytest.importorskip("timm")
    sample = Path(__file__).with_name("samples") / f"v{version}"
    expected = json.loads((sample / "answers.json").read_text())[method]
    learner = h.learner(shutil.copytree(sample / method, tmp_path / "model"))
    found = learner.predict(inputs(tmp_path / "inputs"))
    assert [[p.task, p.label] for p in found] == [row[:2] for row in expected]
    stored = pytest.approx([row[2] for row in expected], abs=5e-3)
    assert [p.probability for p in found] == stored
    learner.learn(h.photos(tmp_path / "new", ["green", "pink"]), epochs=1)
    assert learner.tasks["new"] == ["green", "pink"]
