"""A task remembers its columns, and is not mixed up with a namesake."""

import shutil

import pytest

from avalanche_isolation import IsolationError
from tests.learner import helpers as h
from tests.learner.test_tables import samples, write


@pytest.fixture
def model(desk, tmp_path):
    return h.learner(shutil.copytree(desk.folder, tmp_path / "desk"))


@pytest.mark.filterwarnings("ignore:.*not used")
def test_every_later_call_reads_the_columns_that_the_task_learned_from(model, tmp_path):
    rows = [(text, "dog", team, "other") for text, team in samples(ant="a", bee="b")]
    path = write(tmp_path / "t.csv", "title,text,team,label", rows)
    model.learn(path, text_column="title", label_column="team")
    assert [p.input for p in model.predict(path, task="t")] == [r[0] for r in rows]
    assert model.predict(path, task="t", column="text")[0].input == "dog"
    assert "pass task= or column=" in model.predict(path)[0].error
    assert model.evaluate(path)[0].classes == {"a": (10, 10), "b": (10, 10)}
    model.learn(path, seed=1)
    assert model.tasks["t"] == ["a", "b"]

    alone = write(tmp_path / "alone.csv", "id,message", [(1, "bee")])
    assert model.predict(alone, task="t")[0].label == "b"
    other = write(tmp_path / "other.csv", "subject,description", [("ant", "dog")])
    assert "lacks the column 'title'" in model.predict(other, task="t")[0].error


def test_sources_of_one_name_are_not_taken_for_one_task(model, tmp_path):
    spam, urgency = (
        write(tmp_path / name / "data.csv", "text,label", samples(**words))
        for name, words in {
            "spam": {"ant": 0, "bee": 1},
            "urgency": {"cat": 0, "dog": 1},
        }.items()
    )
    with pytest.raises(IsolationError, match="would all become the task 'data'"):
        model.learn(spam, urgency)
    model.learn(spam)
    with pytest.raises(IsolationError, match=r"namesake.*task=data to improve"):
        model.learn(urgency)
    model.learn(urgency, task="urgency")
    with pytest.raises(
        IsolationError, match="pass task= with one of 'data', 'urgency'"
    ):
        model.evaluate(urgency)
    assert [report.task for report in model.learn(spam, seed=1)] == ["data"]


def test_a_table_of_texts_and_images_serves_either_model(made, tmp_path):
    files = sorted(made.warm.glob("*/*.png"))
    rows = [(file, "ant", file.parent.name, "other") for file in files]
    path = write(tmp_path / "t.csv", "picture,text,colour,label", rows)
    model = h.learner(tmp_path / "model")
    model.learn(path, backbone=made.base, label_column="colour")
    assert model.evaluate(path)[0].classes == {"orange": (12, 12), "red": (12, 12)}
