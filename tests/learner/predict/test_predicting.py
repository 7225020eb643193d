"""``predict``, ``evaluate`` and ``inspect``."""

import csv
import io
import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from avalanche_isolation import IsolationError
from tests.experiments.helpers import command
from tests.learner import helpers as h


def table(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_what_no_task_has_seen_is_unknown(made, tmp_path):
    green = h.photos(tmp_path / "green", ["green"])
    assert all(p.unknown for p in h.answers(made.zoo, green))
    assert np.mean([p.unknown for p in h.answers(made.zoo, made.cold)]) < 0.2
    assert {p.unknown for p in h.answers(made.zoo, green, task="cold")} == {None}
    told = h.answers(made.zoo, made.warm, task="cold", unknown=True)
    assert {(p.task, p.unknown) for p in told} == {("cold", True)}


def test_rows_keep_their_order_and_an_unreadable_file_loses_no_other(made, tmp_path):
    (broken := tmp_path / "broken.png").write_text("no image")
    red, blue = made.warm / "red/00.png", made.cold / "blue/00.png"
    given = [red, broken, blue, tmp_path / "absent.png", red]
    ended = command("predict", made.zoo, *given)
    assert ended.status == 1
    assert [row["input"] for row in table(ended.out)] == list(map(str, given))
    assert [row["label"] for row in table(ended.out)] == ["red", "", "blue", "", "red"]
    assert [f"Skipped {path}" in ended.err for path in given[:4]] == [0, 1, 0, 1]


def test_images_come_as_paths_lists_arrays_or_lines(made, tmp_path, monkeypatch):
    red = shutil.copy(made.warm / "red/00.png", tmp_path / "a b.png")
    (tmp_path / "list.csv").write_text("id,file\n7,a b.png\n")
    with Image.open(red) as image:
        for given in str(red), tmp_path / "list.csv", image, np.array(image), [image]:
            assert [p.label for p in h.answers(made.zoo, given)] == ["red"]
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO(f"{red}\r\n".encode()))
    )
    row = json.loads(command("predict", made.zoo, "--format", "jsonl").out)
    assert list(row) == [
        "input",
        "task",
        "label",
        "probability",
        "unknown",
        "familiarity",
    ]
    assert (row["input"], row["label"]) == (str(red), "red")


def test_texts_keep_their_order_and_stay_text_in_a_spreadsheet(desk, tmp_path):
    texts = ["bee and and and", "=cat", "ant", "cat and"]
    (inbox := tmp_path / "inbox.csv").write_text("\n".join(["message", *texts]))
    assert (
        command("predict", desk.folder, inbox, "--out", tmp_path / "a.csv").status == 0
    )
    rows = table((tmp_path / "a.csv").read_text())
    assert [row["input"] for row in rows] == [texts[0], "'=cat", *texts[2:]]
    assert [rows[i]["label"] for i in (0, 2, 3)] == ["bee", "ant", "cat"]
    assert (
        "one of the inputs"
        in command("predict", desk.folder, inbox, "--out", inbox).err
    )
    shown = command("predict", desk.folder, "bee and", "--format", "table").out
    assert shown.startswith(
        "input    task     label  probability  unknown  familiarity\nbee and  insects"
    )


def test_inputs_are_read_only_as_they_are_answered(made, desk):
    image = made.warm / "red/00.png"
    for folder, given in (made.zoo, image), (desk.folder, "bee"):
        taken = itertools.count()
        endless = (given for _ in taken)
        assert (
            len(list(itertools.islice(h.learner(folder).stream(endless), 600))) == 600
        )
        assert next(taken) <= 1024


@pytest.mark.slow
def test_predicting_imports_no_avalanche_and_inspecting_no_torch(made):
    script = (
        "import sys; from avalanche_isolation.cli.app import app\n"
        "app(['inspect', sys.argv[1]], standalone_mode=False)\n"
        "assert 'torch' not in sys.modules\n"
        "app(['predict', *sys.argv[1:]], standalone_mode=False)\n"
        "assert 'torch' in sys.modules and 'avalanche' not in sys.modules"
    )
    arguments = [sys.executable, "-c", script, made.zoo, made.warm / "red/00.png"]
    ended = subprocess.run(arguments, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert ",warm,red," in ended.stdout


def test_a_wrong_task_or_folder_is_refused(made, tmp_path):
    assert (
        "write 'warm'" in command("predict", made.zoo, made.warm, "--task", "Warm").err
    )
    assert "no such model" in command("predict", tmp_path / "none", made.warm).err
    assert "no such model" in command("forget", tmp_path / "none", "warm").err
    assert not (tmp_path / "none").exists()


def test_evaluate_counts_each_class_and_shows_the_mistakes(made, tmp_path):
    source = tmp_path / "checked"
    h.photos(source / "train", ["red", "orange"])
    h.photos(
        source / "test", {"red": "red", "orange": "orange", "<b>": "red"}, 4, seed=5
    )
    shutil.move(source / "test/red/00.png", source / "test/orange/wrong.png")
    (source / "test/red/broken.png").touch()
    page = tmp_path / "page.html"
    with pytest.raises(IsolationError, match="pass task="):
        h.learner(made.zoo).evaluate(source)
    with pytest.warns(UserWarning, match="has not learned '<b>'|broken.png"):
        (found,) = h.learner(made.zoo).evaluate(source, task="warm", page=page)
    assert found.classes == {"<b>": (0, 4), "orange": (4, 5), "red": (3, 3)}
    assert found.confusion["orange", "red"] == 1
    assert found.accuracy == found.routed_accuracy == 7 / 12
    assert [Path(place).name for place in found.skipped] == ["broken.png"]
    text = page.read_text()
    assert text.count("data:image/jpeg") == 5
    assert "orange/wrong.png" in text and '"row">&lt;b&gt;' in text


def test_evaluate_finds_each_sources_task_and_shows_sentences(desk, tmp_path):
    (other := tmp_path / "checked.csv").write_text("text,label\nbee and,ant\nant,ant")
    ended = command(
        "evaluate", desk.folder, desk.pets, other, "--out", tmp_path / "a.html"
    )
    assert "pets: 100.0% of 20 samples" in ended.out
    assert "insects: 50.0% of 2 samples" in ended.out
    assert (
        "<td>bee and</td><td>ant</td><td>bee</td>" in (tmp_path / "a.html").read_text()
    )
    wrong = command("evaluate", desk.folder, other, "--task", "pets")
    assert "none of its classes" in wrong.err
    assert (
        "end it in .html" in command("evaluate", desk.folder, other, "--out", other).err
    )


def test_inspect_lists_a_folders_tasks(made):
    lines = command("inspect", made.zoo).out.splitlines()
    size = sum(file.stat().st_size for file in made.zoo.glob("tasks/warm.*"))
    assert lines[0].startswith("graft on tiny-vit")
    assert " ".join(lines[-1].split()) == f"warm 1 24 100.0% {size:,} 2: orange, red"
