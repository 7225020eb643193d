"""``run --save-models``."""

import pytest

from avalanche_isolation import IsolationError
from tests.experiments import helpers as e
from tests.learner import helpers as h


def saved(tmp_path, text):
    ended = e.run(tmp_path, text, "--save-models")
    assert ended.status == 0, ended.err
    rows = e.rows(tmp_path / "out/results.csv")
    return {r["method"]: (tmp_path / "out/models" / r["cell"], r) for r in rows}


@pytest.fixture
def sources(tmp_path):
    for name, classes in ("low", (0, 1, 2)), ("high", (7, 8, 9)):
        h.digits(tmp_path / name / "train", slice(0, 300), classes)
        h.digits(tmp_path / name / "test", slice(1500, None), classes)
    return tmp_path / "low", tmp_path / "high"


def stream(scenario):
    own = 'name = "mine", sources = ["low", "high"]'
    return f'streams = [{{{own}, scenario = "{scenario}"}}]\n'


@pytest.mark.slow
def test_a_saved_model_scores_as_its_cell_did_and_learns_on(made, sources, tmp_path):
    text = "epochs = 3\nimage_size = 8\n" + stream("task") + e.MODEL
    text += 'methods = ["grapa-plus", {name = "wsn", router = false}, "naive"]'
    assert e.run(tmp_path, text).status == 0
    assert not (tmp_path / "out/models").exists()
    before, models = e.cells(tmp_path / "out"), saved(tmp_path, text)
    assert e.cells(tmp_path / "out") == before
    assert h.files(models.pop("naive")[0]) == ["strategy.safetensors"]
    gains = {
        name: 50 * sum(each.accuracy for each in h.learner(folder).evaluate(*sources))
        - float(row["acc"])
        for name, (folder, row) in models.items()
    }
    assert gains["wsn"] == pytest.approx(0, abs=0.01)
    assert gains["grapa-plus"] > 0  # A folder adds its router's scores of the classes.
    h.learner(models["grapa-plus"][0]).learn(made.warm, epochs=1)
    assert list(h.learner(models["grapa-plus"][0]).tasks) == ["high", "low", "warm"]
    with pytest.raises(IsolationError, match="does not continue wsn"):
        h.learner(models["wsn"][0]).learn(made.warm)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no image of")
@pytest.mark.parametrize("scenario", ["class", "domain"])
def test_a_stream_without_task_labels_is_one_task(made, sources, tmp_path, scenario):
    text = "epochs = 2\n" + stream(scenario) + f'models = ["{made.base.as_posix()}"]\n'
    method = "graft" if scenario == "class" else "adaptcl"
    folder, row = saved(tmp_path, f'{text}methods = ["{method}"]')[method]
    assert h.learner(folder).tasks == {"all": ["0", "1", "2", "7", "8", "9"]}
    found = [each.accuracy for each in h.learner(folder).evaluate(*sources)]
    assert 50 * sum(found) == pytest.approx(float(row["acc"]), abs=0.01)
    if method == "graft":
        h.learner(folder).merge(made.zoo)
        assert list(h.learner(folder).tasks) == ["all", "cold", "warm"]
        assert {p.task for p in h.answers(folder, made.warm)} == {"warm"}
        assert h.learner(folder).evaluate(sources[0])[0].routed.keys() == {"all"}
        h.learner(folder).learn(made.more, task="warm")
        assert h.accuracy(h.answers(folder, made.more)) > 0.9


@pytest.mark.slow
def test_an_online_stream_is_saved_with_the_parts_that_it_found(sources, tmp_path):
    text = "online = true\nepochs = 1\nimage_size = 8\n" + stream("class") + e.MODEL
    folder, row = saved(tmp_path, text + 'methods = ["grapa-plus"]')["grapa-plus"]
    found = [each.accuracy for each in h.learner(folder).evaluate(*sources)]
    assert 50 * sum(found) == pytest.approx(float(row["acc"]), abs=0.01)
