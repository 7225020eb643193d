"""Users' tables through ``learn``, ``predict`` and ``evaluate``."""

import csv
import io
import shutil
import sys

import pandas as pd
import pytest

from avalanche_isolation import IsolationError
from avalanche_isolation._text_table import as_cell
from avalanche_isolation.learner.predict.inputs import items_of
from tests.experiments.helpers import command
from tests.learner import helpers as h


def write(path, header, rows):
    path.parent.mkdir(exist_ok=True, parents=True)
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header.split(","), *rows])
    return path


def samples(**labels):
    """Ten texts of each word, with the word's label."""
    return [(w + " and" * n, label) for w, label in labels.items() for n in range(10)]


def column(ended, name):
    return [row[name] for row in csv.DictReader(io.StringIO(ended.out))]


@pytest.fixture
def model(desk, tmp_path):
    return h.learner(shutil.copytree(desk.folder, tmp_path / "desk"))


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet", "json"])
def test_each_answer_stays_beside_its_row(desk, tmp_path, suffix):
    inbox = pd.DataFrame({"text": ["ant", None, "bee\nand", "text", "ant \N{ANT}"]})
    options = {"orient": "records"} if suffix == "json" else {"index": False}
    path = tmp_path / f"inbox.{suffix}"
    getattr(inbox, f"to_{suffix}".replace("xlsx", "excel"))(path, **options)
    ended = command("predict", desk.folder, path, "--task", "insects")
    assert (ended.status, column(ended, "input")) == (0, list(inbox.text.fillna("")))
    assert column(ended, "label")[:3] == ["ant", "", "bee"]


def test_a_blank_line_of_standard_input_keeps_its_place(desk, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"ant\n\nbee\n")))
    ended = command("predict", desk.folder)
    assert (ended.status, column(ended, "label")) == (0, ["ant", "", "bee"])


def test_half_an_emoji_is_learned_and_answered(model, tmp_path):
    table = pd.DataFrame(samples(ant="a", bee="b"), columns=["text", "label"])
    lines = table.to_json(orient="records", lines=True).replace(" and", r" \ud83d", 1)
    (path := tmp_path / "cut.jsonl").write_text(lines)
    model.learn(path)
    assert [p.error for p in model.predict(path)] == [None] * 20


@pytest.mark.parametrize("kind", [bytes, bytearray, io.BytesIO])
def test_bytes_and_an_open_file_are_one_image(kind):
    given = kind(b"two\nlines")
    assert [item.value for item in items_of(given, "image", None)] == [given]


def test_labels_come_back_as_typed(model, tmp_path):
    rows = samples(ant="-1", bee="1.0", cat="1.1", dog="=A1")
    model.learn(write(tmp_path / "t.csv", "text,label", rows))
    words = ["ant", "bee", "cat", "dog"]
    ended = command("predict", tmp_path / "desk", *words, "--task", "t")
    assert column(ended, "label") == ["-1", "1.0", "1.1", "'=A1"]


@pytest.mark.parametrize(
    "formula", ["-1+A1", "-A1", "+1-2", "@SUM(1)", "\t-1", "-1\n=A1"]
)
def test_what_only_begins_like_a_number_stays_text(formula):
    assert as_cell(formula) == f"'{formula}"


def test_a_task_with_the_class_1_matches_cells_of_1_0(model, tmp_path):
    """Version 0.2.0 named the classes of such cells so."""
    path = tmp_path / "t.csv"
    model.learn(write(path, "text,label", samples(ant="1", bee="2")))
    write(path, "text,label", samples(ant="1.0", bee="2.0", cat="2.5"))
    model.learn(path)
    assert model.tasks["t"] == ["1", "2", "2.5"]
    assert sorted(model.evaluate(path)[0].classes) == ["1", "2", "2.5"]


def test_another_letter_case_in_a_later_source_is_the_known_class(model, tmp_path):
    later = write(tmp_path / "later.csv", "text,label", samples(ant="Ant", bee="BEE"))
    with pytest.warns(UserWarning, match="'Ant' is read as the known class 'ant'"):
        (found,) = model.evaluate(later)
    assert (found.task, found.accuracy) == ("insects", 1)
    with pytest.warns(UserWarning, match="'BEE' is read as the known class 'bee'"):
        model.learn(later, task="insects")
    assert model.tasks["insects"] == ["ant", "bee"]


def test_a_table_of_image_files_is_learned_as_images(made, tmp_path):
    shutil.copytree(made.warm, tmp_path / "images")
    names = sorted(p.relative_to(made.warm) for p in made.warm.glob("*/*.png"))
    rows = [(name, name.parts[0].upper()) for name in names]
    table = write(tmp_path / "list.csv", "filename,label", rows)
    model = h.learner(tmp_path / "model")
    model.learn(table, backbone=made.base)
    assert [p.label for p in model.predict(table)] == [label for _, label in rows]
    assert model.evaluate(table)[0].accuracy == 1


def test_a_model_for_text_never_learns_the_names_of_images(model, tmp_path):
    table = write(tmp_path / "t.csv", "text,label", [("0.png", "a"), ("1.png", "b")])
    with pytest.raises(IsolationError, match="no source of texts"):
        model.learn(table)
