"""A model folder learns tables of prompts and answers, with the same commands."""

import csv
import io
import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

from avalanche_isolation import IsolationError
from avalanche_isolation.learner.learn import generating
from tests.experiments.helpers import command
from tests.learner.helpers import learner
from tests.sequences import tiny
from tests.sequences.test_export import answers

pytestmark = pytest.mark.slow
PROMPTS = ["fur paw bee", "ink dye hue blue", "wing wing cat"]
ANSWERS = ["small and busy", "cold and far", "large"]


def learn(folder, base, task, *flags):
    """A tiny random base needs a far larger mask than a pretrained one."""
    flags = "--objective", "generation", "--backbone", base, "--device", "cpu", *flags
    with mock.patch.object(generating, "Graft", partial(generating.Graft, budget=0.5)):
        return command("learn", folder, base.with_name(f"{task}.jsonl"), *flags)


@pytest.fixture(scope="module")
def made(folders, tmp_path_factory):
    """A folder for each task, and one into which they are merged."""
    root = tmp_path_factory.mktemp("generators")
    for task in tiny.TASKS:
        done = learn(root / task, folders["llama"], task, "--epochs", 12)
        assert done.status == 0, done.err
        assert "108 samples" in done.out and "exact, on 12 held out" in done.out
    assert learner(root / "both").merge(*(root / task for task in tiny.TASKS))
    return root


def test_predict_generates_without_being_told_the_task(made):
    done = command("predict", made / "both", *PROMPTS, "--device", "cpu")
    rows = list(csv.DictReader(io.StringIO(done.out)))
    assert [row["label"] for row in rows] == ANSWERS
    assert [row["task"] for row in rows] == ["animals", "colours", "animals"]
    model = learner(made / "both")
    assert model.predict(PROMPTS[1], task="animals")[0].label != ANSWERS[1]
    strange, known = model.predict(
        [tiny.STRANGERS[0], PROMPTS[0]], base_if_unknown=True
    )
    assert (strange.task, strange.unknown, known.task) == (None, True, "animals")
    assert "it generates" in command("inspect", made / "both").out


def test_a_stored_folder_still_generates(tmp_path):
    sample = Path(__file__).parents[1] / "learner" / "samples" / "v3-generating"
    model = learner(shutil.copytree(sample, tmp_path / "model"))
    assert [row.label for row in model.predict(PROMPTS)] == ANSWERS


def test_evaluate_scores_the_answers_and_shows_the_worst(made, tmp_path):
    rows = [
        {"input": PROMPTS[0], "output": ["tiny", ANSWERS[0]]},
        {"input": PROMPTS[2], "output": "large <b> cat"},
    ]
    source = tiny.write_rows(tmp_path / "animals.jsonl", rows)
    (found,) = learner(made / "both").evaluate(source, page=tmp_path / "page.html")
    assert (found.rouge_l, found.exact_match, found.routed_rouge_l) == (0.75, 0.5, 0.75)
    assert found.routed == {"animals": 2}
    assert "large &lt;b&gt; cat" in (tmp_path / "page.html").read_text("utf-8")


@pytest.mark.parametrize("adapter", [False, True])
def test_an_export_generates_the_same(adapter, made, folders, tmp_path):
    model, out = learner(made / "both"), tmp_path / "llama"
    model.export(out, task="colours", adapter=adapter)
    alone = tiny.network(folders["llama"] if adapter else out)
    if adapter:
        alone = pytest.importorskip("peft", "0.17").PeftModel.from_pretrained(
            alone, out
        )
    own = [row.label for row in model.predict(PROMPTS, task="colours")]
    assert answers(alone, out, PROMPTS) == own


def test_a_task_is_added_replaced_restored_and_forgotten(made, folders, tmp_path):
    folder, base = (
        shutil.copytree(made / "animals", tmp_path / "model"),
        folders["llama"],
    )
    model, before = learner(folder), learner(folder).predict(PROMPTS, task="animals")
    assert "--replace" in learn(folder, base, "animals").err
    (added,) = model.learn(base.with_name("colours.jsonl"), epochs=1)
    assert added.answers.samples == 12 and not added.overlaps
    assert learn(folder, base, "animals", "--replace", "--epochs", 1).status == 0
    assert model.predict(PROMPTS, task="animals") != before
    with pytest.raises(IsolationError, match="another mask"):
        model.merge(made / "animals")
    model.forget("animals", last=True)
    assert model.predict(PROMPTS, task="animals") == before
    model.forget("colours")
    assert model.tasks == {"animals": []}


def test_what_is_only_for_classes_or_only_for_generation_is_refused(
    made, folders, tmp_path
):
    model, new = learner(made / "both"), learner(tmp_path / "new")
    source = folders["bert"].with_name("animals.jsonl")
    generation = partial(new.learn, source, objective="generation")
    for call, message in (
        (generation, "needs a language model"),
        (partial(generation, backbone=folders["bert"]), "cannot generate text"),
        (partial(model.learn, source, objective="classification"), "is for generation"),
        (partial(model.audit, source), "use evaluate"),
        (partial(model.export, tmp_path / "a.onnx"), "cannot route and generate"),
        (partial(model.export, tmp_path / "a"), "pass task="),
    ):
        with pytest.raises(IsolationError, match=message):
            call()
    assert not list(tmp_path.iterdir())
