"""Learning, improving, forgetting and merging."""

import shutil
import subprocess
import sys

import pytest

from avalanche_isolation import IsolationError
from tests.benchmarks import tiny_models
from tests.experiments.helpers import command
from tests.learner import helpers as h


def test_each_image_gets_its_task_and_class_by_name(made):
    assert h.learner(made.zoo).tasks == {
        "cold": ["blue", "teal"],
        "warm": ["orange", "red"],
    }
    for source in made.warm, made.cold:
        found = h.answers(made.zoo, source)
        assert {p.task for p in found} == {source.name}
        assert h.accuracy(found) == 1


def test_a_later_task_needs_no_old_data_or_option_and_changes_no_answer(made, tmp_path):
    base, warm = (shutil.copytree(p, tmp_path / p.name) for p in (made.base, made.warm))
    h.learner(tmp_path / "a").learn(warm, backbone=base, image_size=12)
    before = h.answers(tmp_path / "a", made.warm, task="warm")
    shutil.rmtree(base)
    shutil.rmtree(warm)
    moved = (tmp_path / "a").rename(tmp_path / "b")
    (report,) = h.learner(moved).learn(made.cold)
    assert h.answers(moved, made.warm, task="warm") == before
    assert (report.accuracy, report.samples, report.overlaps) == (1, 24, {})
    assert report.bytes == sum(f.stat().st_size for f in moved.glob("tasks/cold.*"))
    assert str(tmp_path) not in (moved / "model.json").read_text()


def test_forgetting_leaves_the_model_that_never_learned(made, zoo, tmp_path):
    h.learner(tmp_path / "one").learn(made.cold, backbone=made.base)
    alone = h.answers(tmp_path / "one", made.inputs)
    assert h.answers(zoo, made.inputs) != alone
    assert command("forget", zoo, "warm").out == "Forgot warm. Tasks: cold\n"
    assert h.answers(zoo, made.inputs) == alone
    assert h.files(zoo) == h.files(tmp_path / "one")


@pytest.mark.slow
def test_merging_equals_learning_in_turn(made, rich, tmp_path):
    a, b, both = (tmp_path / name for name in ("a", "b", "both"))
    h.learner(a).learn(made.warm, backbone=made.base)
    h.learn_by_hiding(a, rich.digits)
    h.learner(a).learn(made.more, task="warm")
    h.learner(b).learn(made.cold, backbone=made.base)
    assert command("merge", b, a, "--out", both).status == 0
    assert h.answers(both, rich.inputs) == h.answers(rich.folder, rich.inputs)
    assert h.manifest(both).tasks == h.manifest(rich.folder).tasks
    assert list(h.learner(b).tasks) == ["cold"]
    assert h.learner(both).merge(a) == []


def test_what_cannot_be_merged_changes_nothing(made, zoo, tmp_path):
    other = tiny_models.timm_model(tmp_path / "other-vit", seed=2)
    h.learner(tmp_path / "a").learn(made.more, backbone=other)
    h.learner(tmp_path / "b").learn(
        made.warm, made.more, backbone=made.base, task="warm"
    )
    h.learner(zoo).learn(h.photos(tmp_path / "green", ["green"]), task="warm")
    before = h.files(zoo)
    h.learner(tmp_path / "c").learn(made.more, backbone=made.base)
    for name, message in ("a", "built on other-vit"), ("b", r"shares 24 sample\(s\)"):
        with pytest.raises(IsolationError, match=message):
            h.learner(zoo).merge(tmp_path / "c", tmp_path / name)
    assert h.files(zoo) == before


def test_more_data_improves_the_task_of_that_name(made, zoo):
    learner, before = h.learner(zoo), h.answers(zoo, made.inputs)
    assert h.accuracy(learner.predict(made.more, task="warm")) <= 0.5
    (report,) = learner.learn(made.more, task="warm")
    assert report.improved
    assert learner.tasks["warm"] == ["orange", "red", "pink"]
    assert h.accuracy(learner.predict([made.warm, made.more], task="warm")) == 1
    learner.forget("warm", last=True)
    assert learner.predict(made.inputs) == before


def test_one_new_class_can_join_a_task_but_is_no_task(zoo, tmp_path):
    green = h.photos(tmp_path / "green", ["green"])
    with pytest.raises(IsolationError, match="only the class 'green'"):
        h.learner(zoo).learn(green)
    h.learner(zoo).learn(green, task="cold")
    assert h.accuracy(h.answers(zoo, green)) == 1


def test_the_report_names_the_task_that_overlaps(zoo, tmp_path):
    twin = h.photos(tmp_path / "twin", {"ruby": "red", "amber": "orange"}, 60, seed=3)
    ended = command("learn", zoo, twin)
    assert "Learned twin: 2 classes, 120 samples" in ended.out
    assert "% go to warm" in ended.out
    assert "twin: embedding" in ended.err


@pytest.mark.slow
def test_our_own_network_learns_improves_and_forgets(made, scratch, tmp_path):
    learner = h.learner(shutil.copytree(scratch, tmp_path / "own"))
    before = learner.predict(made.cold, task="cold")
    assert h.accuracy(learner.predict([made.warm, made.cold])) > 0.9
    learner.learn(made.more, task="warm", epochs=25)
    assert h.accuracy(learner.predict(made.more)) > 0.9
    learner.forget("warm")
    assert learner.predict(made.cold, task="cold") == before
    assert len(h.files(tmp_path / "own")) == 4
    with pytest.raises(IsolationError, match="share trained weights"):
        learner.merge(scratch)


def test_tables_of_text_are_learned_and_improved(desk, tmp_path):
    learner = h.learner(shutil.copytree(desk.folder, tmp_path / "desk"))
    found = learner.predict(["bee and", "cat and and", "ant"])
    assert [p[1:3] for p in found] == [
        ("insects", "bee"),
        ("pets", "cat"),
        ("insects", "ant"),
    ]
    learner.learn(tiny_models.table(tmp_path / "pets.csv", ["cat", "bee"]))
    assert learner.tasks["pets"] == ["cat", "dog", "bee"]


def test_a_bad_source_does_not_lose_the_others(made, zoo, tmp_path):
    ended = command("learn", zoo, tmp_path / "absent", made.more, "--jobs", 1)
    assert ended.status == 2
    assert "absent: is not a path" in ended.err
    assert "Learned more" in ended.out
    assert "more" in h.learner(zoo).tasks


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--backbone cnn", "built on tiny-vit"),
        ("--backbone timm/resnet18.a1_in1k", "not on timm/resnet18.a1_in1k"),
        ("--image-size 20", "the model's is 16, not 20"),
        ("--epochs 0", "epochs: 0 is out of range"),
        ("--text-column body", "is for text"),
    ],
)
def test_options_that_do_not_fit_are_refused(made, zoo, flags, message):
    ended = command("learn", zoo, made.more, *flags.split())
    assert ended.status == 2
    assert message in ended.err
    assert h.files(zoo) == h.files(made.zoo)


def test_swapped_arguments_and_the_wrong_kind_of_source_are_refused(made, desk, zoo):
    before = h.files(made.warm)
    assert "give the model's folder first" in command("learn", made.warm, zoo).err
    assert h.files(made.warm) == before
    assert "no source of images" in command("learn", zoo, desk.pets).err


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["joblib", "ray"])
def test_sources_learned_at_once_give_the_same_folder(made, tmp_path, backend):
    program = [sys.executable, "-m", "avalanche_isolation", "learn", tmp_path / "zoo"]
    flags = ["--backbone", made.base, "--backend", backend, "--device", "cpu"]
    flags += ["--jobs", "2" if backend == "joblib" else "1"]
    subprocess.run([*program, made.cold, made.warm, *flags], check=True)
    assert h.files(tmp_path / "zoo") == h.files(made.zoo)
    at_once, in_turn = (h.answers(f, made.inputs) for f in (tmp_path / "zoo", made.zoo))
    assert [p[:3] for p in at_once] == [p[:3] for p in in_turn]
