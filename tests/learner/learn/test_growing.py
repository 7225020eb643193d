"""The life of a label set: growing, correcting, renaming, removing and undoing."""

import csv
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from avalanche_isolation import IsolationError
from avalanche_isolation.engine.predictor import TaskChoice
from avalanche_isolation.learner.learn import growing
from avalanche_isolation.subnets.io import files
from tests.experiments.helpers import command
from tests.learner import helpers as h
from tests.learner.helpers import WORDS

TOPICS = ["cat", "dog", "owl", "elk"]


def rows(topics=TOPICS[:3], count=20, seed=0):
    """Texts from six words of each topic."""
    draw = random.Random(seed)
    words = {t: WORDS[6 * TOPICS.index(t) :][:6] for t in topics}
    return [
        (" ".join(draw.choices(words[t], k=8)), t) for t in topics for _ in range(count)
    ]


def table(path, pairs):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *pairs])
    return path


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    base = h.wordy_bert((root := tmp_path_factory.mktemp("life")) / "base")
    h.learner(root / "model").learn(rows(), task="t", backbone=base)
    return root


@pytest.fixture
def model(start, tmp_path, monkeypatch):
    """A task ``t`` of three topics, in the folder ``model``."""
    monkeypatch.chdir(tmp_path)
    return h.learner(shutil.copytree(start / "model", tmp_path / "model"))


def answers(learner, topics=TOPICS):
    return learner.predict([text for text, _ in rows(topics, 10, seed=99)])


def labels(learner, topic):
    return {found.label for found in answers(learner, [topic])}


def check_alike(one, other):
    """The same labels for the topics that both know, about as surely."""
    first, second = (
        answers(each, each.tasks["t"] and TOPICS[:2]) for each in (one, other)
    )
    assert [p.label for p in first] == [p.label for p in second]
    sure = [p.probability for p in second]
    assert [p.probability for p in first] == pytest.approx(sure, abs=0.1)


def test_a_grown_source_counts_each_sample_once(model, start):
    grown = rows() + rows(TOPICS, 5, seed=1)
    ended = command("learn", "model", table(Path("t.csv"), grown + grown[:3]))
    assert "Updated t: 4 classes, 80 samples" in ended.out
    assert "20 new, 60 known, 0 relabelled" in ended.out
    assert "on 20 held out" in ended.out
    (once := h.learner("once")).learn("t.csv", backbone=start / "base")
    check_alike(model, once)
    assert labels(model, "elk") == {"elk"}
    assert len(h.manifest("model").tasks["t"]) == 1
    before = answers(model)
    assert str(model.learn("t.csv")[0]).startswith("Nothing new for t")
    model.forget("t", last=True)
    assert answers(model) == before


@pytest.mark.parametrize("whole", [True, False])
def test_corrected_labels_replace_the_old_ones(model, whole):
    swap = {"cat": "dog", "dog": "cat", "owl": "owl"}
    pairs = [(x, swap[y]) for x, y in rows() if whole or y != "owl"]
    (report,) = model.learn(pairs, task="t")
    assert report.changes == (0, 20 * whole, 40)
    assert report.samples == 60
    assert {topic: labels(model, topic) for topic in swap} == {
        a: {b} for a, b in swap.items()
    }


def test_a_class_whose_samples_all_move_is_gone(model):
    model.learn([(text, "bird") for text, label in rows() if label == "owl"], task="t")
    assert model.tasks == {"t": ["cat", "dog", "bird"]}
    assert labels(model, "owl") == {"bird"}
    with pytest.raises(IsolationError, match="only the class 'cat'"):
        model.learn([(text, "cat") for text, _ in rows()], task="t")


def test_copies_that_disagree_are_left_out_and_named(model):
    (text, _), before = rows()[0], answers(model)
    with pytest.warns(UserWarning, match="1 sample.* left out"):
        (report,) = model.learn([*rows(), (text, "dog")], task="t")
    assert report.changes == (0, 59, 0)
    assert answers(model) == before


def test_every_sample_is_learned_even_the_only_one_of_its_class(model):
    (report,) = model.learn(rows(["elk"], 1), task="t")
    assert (report.samples, report.accuracy) == (61, None)
    assert "not measured" in str(report)
    assert model.predict(rows(["elk"], 1)[0][0])[0].label == "elk"
    (report,) = model.learn(rows(count=1), task="first shots")
    assert report.samples == 3
    assert model.predict(rows(count=1)[1][0], task="first shots")[0].label == "dog"


def test_the_accuracy_is_not_inflated_by_known_samples(model):
    draw = random.Random(0)
    noise = [(" ".join(draw.choices(WORDS, k=6)), f"c{i % 10}") for i in range(90)]
    model.learn(noise[:30], task="noise")
    (report,) = model.learn(noise, task="noise")
    assert sum(count for _, count in report.by_class.values()) == 60
    assert report.accuracy < 0.25


def test_replacing_learns_from_the_sources_alone(model, start):
    model.learn(rows(["cat", "elk"]), rows(["dog"]), task="t", replace=True)
    assert model.tasks == {"t": ["cat", "elk", "dog"]}
    model.forget("t", last=True)
    assert answers(model) == answers(h.learner(start / "model"))


def test_a_renamed_class_keeps_its_name_in_later_sources(model):
    assert (
        command("rename", "model", "t", "cat", "lynx").out == "Renamed cat to lynx.\n"
    )
    assert labels(model, "cat") == {"lynx"}
    with pytest.warns(UserWarning, match="'cat' is learned as 'lynx'"):
        (report,) = model.learn(rows() + rows(["cat"], 2, seed=5), task="t")
    assert report.changes == (2, 60, 0)
    assert model.evaluate(rows(seed=3))[0].accuracy == 1
    model.rename("t", "lynx", "cat")
    assert model.learn(rows(), task="t")[0].changes == (0, 60, 0)
    assert model.tasks == {"t": ["cat", "dog", "owl"]}


def test_merging_two_classes_equals_learning_them_as_one(model, start):
    assert command("rename", "model", "t", "cat", "dog").out == "Merged cat into dog.\n"
    joined = [(x, "dog" if y == "cat" else y) for x, y in rows()]
    (once := h.learner("once")).learn(joined, task="t", backbone=start / "base")
    assert model.tasks == once.tasks == {"t": ["dog", "owl"]}
    check_alike(model, once)


def test_a_forgotten_class_is_gone_and_can_be_learned_again(model):
    ended = command("forget", "model", "t", "--label", "cat")
    assert ended.out == "Forgot the class cat of t.\n"
    assert model.tasks == {"t": ["dog", "owl"]}
    assert all(found.unknown for found in answers(model, ["cat"]))
    assert labels(model, "dog") == {"dog"}
    assert model.learn(rows(), task="t")[0].changes == (20, 40, 0)


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.learn(rows(["elk"]), rows(seed=4), task="t"),
        lambda model: model.rename("t", "cat", "lynx"),
        lambda model: model.rename("t", "cat", "dog"),
        lambda model: model.forget("t", label="cat"),
    ],
)
@pytest.mark.slow
def test_the_newest_edit_is_undone_and_no_more(model, edit):
    before, held = answers(model), h.files("model")
    edit(model)
    assert answers(model) != before
    assert (
        command("forget", "model", "t", "--last").out
        == "Undid the newest change to t.\n"
    )
    assert (answers(model), h.files("model")) == (before, held)
    with pytest.raises(IsolationError, match="undone already"):
        model.forget("t", last=True)


@pytest.mark.slow
def test_a_folder_keeps_one_copy_for_undoing(model):
    for seed in range(1, 5):
        model.learn(rows(count=2, seed=seed), task="t")
    assert len(list(Path("model/tasks").iterdir())) == 4


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.rename("t", "cta", "lynx"), "write 'cat'"),
        (lambda m: m.rename("t", "cat", "two\nlines"), "no name for a class"),
        (lambda m: m.forget("t", label="cat", last=True), "one of the two"),
        (lambda m: m.forget("u", label="cat"), "no such task"),
        (lambda m: m.learn(rows()), "pass task="),
        (lambda m: m.learn({"a": 1}, task="t"), "is no source"),
        (
            lambda m: m.learn([("w1", None), ("w2", "cat")], task="t"),
            "^source 1.*row 1",
        ),
        (lambda m: m.predict("w1", unknown_rate=5), "unknown_rate: 5 is out of range"),
    ],
)
def test_a_wrong_edit_is_refused_and_changes_nothing(model, edit, message):
    before = h.manifest("model")
    with pytest.raises(IsolationError, match=message):
        edit(model)
    assert h.manifest("model") == before


@pytest.mark.slow
def test_audit_finds_wrong_labels_that_the_task_has_learned(model):
    pairs = rows(count=30, seed=2)
    for row, label in (3, "dog"), (40, "owl"), (77, "cat"):
        pairs[row] = pairs[row][0], label
    model.learn(table(Path("t.csv"), pairs))
    found = model.audit("t.csv")
    assert {row[:2] for row in found[:3]} == {pairs[3], pairs[40], pairs[77]}
    assert {(row.truth, row.label) for row in found[:3]} == {
        ("dog", "cat"),
        ("owl", "dog"),
        ("cat", "owl"),
    }
    assert pairs[3][0] in command("audit", "model", "t.csv").out
    assert pairs[3][0] in Path("audit.html").read_text()


@pytest.mark.slow
def test_the_unknown_rate_sets_the_share_of_genuine_inputs_that_is_flagged(model):
    model.learn(rows(count=60, seed=1), task="t")
    genuine = [text for text, _ in rows(count=200, seed=7)]
    for rate, least, most in (None, 0.01, 0.07), (0.3, 0.22, 0.38):
        found = model.predict(genuine, unknown_rate=rate)
        assert least < np.mean([p.unknown for p in found]) < most
        assert all(p.unknown == (p.familiarity < 0) for p in found)
    header, row = command("predict", "model", "w90 w91 w92").out.splitlines()
    assert header.endswith("unknown,familiarity")
    assert ",true,-" in row


def test_a_lenient_task_does_not_spoil_the_check_of_another():
    each, task = torch.tensor([[-1.0, -2.0, 3.0]]), torch.tensor([0])
    choice = TaskChoice([[0, 1], [2]], [[0, 1]] * 2)
    assert choice.familiarity(each, task).tolist() == [-1]


@pytest.mark.slow
def test_folders_that_grew_one_task_apart_are_merged(model, start):
    more = rows(["elk", "cat"], seed=3)
    (other := h.learner("other")).learn(more, task="t", backbone=start / "base")
    (copy := h.learner(shutil.copytree("model", "copy"))).learn(more, task="t")
    assert model.merge("other") == ["t"]
    assert model.tasks == copy.tasks
    check_alike(model, copy)
    assert model.learn(rows() + more, task="t")[0].changes == (0, 100, 0)
    assert other.merge("copy") == ["t"]  # It has all of the other's samples.
    assert answers(other) == answers(copy)


@pytest.mark.slow
def test_frames_and_datasets_are_read_as_their_files_are(model):
    pandas, pairs = pytest.importorskip("pandas"), rows(TOPICS, 4, seed=6)
    frame = pandas.DataFrame(pairs, columns=["body", "kind"]).assign(id=range(16))
    (other := h.learner(shutil.copytree("model", "other"))).learn(
        table(Path("t.csv"), pairs)
    )
    model.learn(frame, task="t", text_column="body", label_column="kind")
    assert answers(model) == answers(other)
    assert [p.label for p in model.predict(frame)] == [label for _, label in pairs]
    datasets = pytest.importorskip("datasets")
    encoded = datasets.Dataset.from_pandas(frame).class_encode_column("kind")
    assert model.learn(encoded, task="t")[0].changes == (0, 16, 0)
    assert model.evaluate(datasets.DatasetDict(train=encoded))[0].accuracy == 1


@pytest.mark.slow
def test_images_in_memory_are_the_samples_of_their_files(made, zoo):
    paths = sorted(made.warm.glob("*/*"))
    kinds = [str, Image.open, Path.read_bytes, lambda path: np.array(Image.open(path))]
    pairs = [(kinds[i % 4](path), path.parent.name) for i, path in enumerate(paths)]
    assert h.learner(zoo).learn(pairs, task="warm")[0].changes == (0, 24, 0)
    pairs[1] = pairs[1][0], "red"
    assert h.learner(zoo).audit(pairs, task="warm")[0].input is pairs[1][0]


@pytest.mark.slow
def test_a_masked_task_grows_and_is_tested_only_on_samples_that_are_new(rich, tmp_path):
    learner = h.learner(folder := shutil.copytree(rich.folder, tmp_path / "rich"))
    mask = files.read(h.task_file(folder, "digits"))["subnetwork"]["changes"]
    source = shutil.copytree(rich.digits, tmp_path / "digits")
    min((source / "0").iterdir()).rename(source / "1" / "moved.png")
    h.digits(source / "later", slice(400, 450))
    for file in source.glob("later/*/*"):
        file.rename(source / file.parent.name / f"later {file.name}")
    shutil.rmtree(source / "later")
    (report,) = learner.learn(source)
    assert report.changes.relabelled == 1
    assert sum(count for _, count in report.by_class.values()) == report.changes.new > 0
    after = files.read(h.task_file(folder, "digits"))["subnetwork"]["changes"]
    assert mask
    assert files.checksum(after) == files.checksum(mask)


@pytest.mark.slow
def test_a_mask_is_tried_only_where_the_base_fails_on_large_classes(model, monkeypatch):
    tried, draw = [], random.Random(0)
    monkeypatch.setattr(growing, "_masked", lambda job, *_: tried.append(job.task))
    noise = [(" ".join(draw.choices(WORDS, k=6)), f"c{i % 2}") for i in range(60)]
    for task, pairs in ("easy", rows(count=30)), ("small", noise[:20]), ("hard", noise):
        model.learn(pairs, task=task)
    model.learn(noise, task="small")
    model.learn(rows(), task="asked", epochs=1)
    assert tried == ["hard", "asked"]


def test_class_names_are_stored_once_and_checked(model):
    path = Path("model/model.json")
    content = json.loads(path.read_text())
    assert not any(b"dog" in f.read_bytes() for f in Path("model/tasks").iterdir())
    content["tasks"]["t"][0]["classes"]["0"] = "lynx"
    path.write_text(json.dumps(content))
    assert labels(model, "cat") == {"lynx"}
    del content["tasks"]["t"][0]["classes"]["1"]
    path.write_text(json.dumps(content))
    with pytest.raises(IsolationError, match="lists other classes"):
        answers(model)
    content["preprocessing"]["max_length"] = "x"
    path.write_text(json.dumps(content))
    with pytest.raises(IsolationError, match=r"damaged \(max_length"):
        answers(model)


def test_predicting_and_exporting_need_no_fingerprint_or_scatter(model):
    before = answers(model)
    (memory,) = Path("model/tasks").glob("*.samples.*")
    assert files.read(memory).keys() >= {"fingerprints", "growth"}
    memory.unlink()
    fresh = h.learner("model")
    assert answers(fresh) == before
    assert fresh.export("exported")
    with pytest.raises(IsolationError, match="it is missing"):
        fresh.learn(rows(seed=1), task="t")
    fresh.learn(rows(seed=1), task="t", replace=True)


@pytest.mark.slow
def test_a_network_from_scratch_renames_and_refuses_what_it_cannot(
    made, scratch, tmp_path
):
    learner = h.learner(shutil.copytree(scratch, tmp_path / "own"))
    before = learner.predict(made.warm)
    assert learner.learn(made.warm)[0].changes == (0, 22, 0)
    learner.rename("warm", "red", "ruby")
    assert {p.label for p in learner.predict(made.warm)} == {"orange", "ruby"}
    learner.forget("warm", last=True)
    assert learner.predict(made.warm) == before
    swapped = h.photos(tmp_path / "warm", {"orange": "red", "red": "orange"})
    for edit in (
        lambda: learner.learn(swapped),
        lambda: learner.learn(made.warm, replace=True),
        lambda: learner.audit(made.warm),
    ):
        with pytest.raises(IsolationError, match="Fix: forget"):
            edit()
    assert learner.predict(made.warm) == before
