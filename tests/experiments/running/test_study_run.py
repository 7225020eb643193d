import json
import shutil

import numpy as np
import pytest

from avalanche_isolation.experiments import load_runs, summarise
from avalanche_isolation.experiments.protocol.catalog import METHODS
from avalanche_isolation.experiments.running.cell_training import CellTraining
from tests.experiments.helpers import (
    DOMAINS,
    MODEL,
    SAMPLE,
    STREAM,
    TINY,
    cells,
    command,
    rows,
    run,
    untimed,
)

pytestmark = pytest.mark.slow
BASE = TINY + STREAM + MODEL
BRITTLE = """
from avalanche_isolation.training.baselines import FineTuning

class Brittle(FineTuning):
    def __init__(self, *, breaks=True, **kwargs):
        super().__init__(**kwargs)
        self.breaks = breaks

    def backward(self):
        if self.breaks:
            raise RuntimeError("it broke")
        super().backward()
"""


def results(out, study=None):
    return {run.group.method: run.result for run in load_runs(out, study)}


def test_a_study_gives_a_table_and_a_row_for_each_run(tmp_path):
    text = BASE + 'seeds = [0, 1]\nmethods = ["independent", "packnet-private"]'
    ended = run(tmp_path, text)
    assert ended.status == 0
    table = rows(tmp_path / "out/results.csv")
    assert list(table[0])[:9] == [
        *("method", "stream", "model", "seed", "acc", "bwt", "fwt"),
        *("used_params", "train_seconds"),
    ]
    assert [(row["bwt"], row["fwt"]) for row in table] == [("0.0", "")] * 4
    assert table[0]["steps"] == str(3 * 2 * 4)
    body = 192 * 16 + 16 + 16 * 16 + 16
    heads = 17 * (10 + 4 + 2)
    assert table[0]["used_params"] == str(3 * body + heads)
    assert table[0]["stored_bytes"] == str(4 * (3 * body + heads))
    accuracies = [float(row["acc"]) for row in table[:2]]
    assert min(accuracies) > 35
    assert accuracies[0] != accuracies[1]
    assert f"{np.mean(accuracies):.2f} ± {np.std(accuracies, ddof=1):.2f}" in ended.out


def test_a_result_has_the_keys_of_its_format_version(tmp_path):
    def keys(folder):
        stored = json.loads(next(iter(cells(folder).values())))
        return set(stored["sources"][0]), set(stored["cell"]), stored["version"]

    run(tmp_path, BASE + 'methods = ["naive"]', "--epochs", 1)
    sources, *rest = keys(SAMPLE)
    assert keys(tmp_path / "out") == (sources | {"bit_depth"}, *rest)


def test_protocols_share_equal_cells_and_changed_settings_keep_old_ones(tmp_path):
    out = tmp_path / "out"
    run(tmp_path, BASE + 'methods = ["naive"]')
    first = cells(out)
    relabelled = BASE + 'methods = [{name = "naive", label = "mine"}]'
    assert run(tmp_path, relabelled, name="other").err == ""
    assert cells(out) == first
    assert list(results(out, "other")) == ["mine"]
    run(tmp_path, BASE.replace("epochs = 2", "epochs = 1") + 'methods = ["naive"]')
    assert len(cells(out)) == 2
    assert first.items() <= cells(out).items()
    assert results(out, "study")["naive"].cell.settings.epochs == 1
    listed = {(row["method"], row["epochs"]) for row in rows(out / "results.csv")}
    assert listed == {("naive", "1"), ("naive", "2"), ("mine", "2")}


def test_data_counts_by_content_and_not_by_place(tmp_path):
    def save(name, seed):
        x = np.random.default_rng(seed).integers(256, size=(40, 8, 8), dtype=np.uint8)
        y = np.arange(40) % 2
        np.savez(tmp_path / name, x_train=x, y_train=y, x_test=x, y_test=y)

    def count(source):
        stream = f'streams = [{{name = "mine", sources = ["{source}"]}}]\n'
        assert run(tmp_path, TINY + stream + MODEL + 'methods = ["naive"]').status == 0
        return len(cells(tmp_path / "out"))

    save("a.npz", 0)
    shutil.copy(tmp_path / "a.npz", tmp_path / "b.npz")
    assert (count("a.npz"), count("b.npz")) == (1, 1)
    save("a.npz", 1)
    assert count("a.npz") == 2


def test_tuning_chooses_on_validation_once_and_then_trains_on_everything(tmp_path):
    method = 'methods = [{name = "independent", tune = {lr = [1e-7, 0.02]}}]'
    ended = run(tmp_path, BASE + "seeds = [3, 4]\nvalidation = 0.25\n" + method)
    assert "independent (lr=0.02)" in ended.out
    stored = [json.loads(text) for text in cells(tmp_path / "out").values()]
    summary = sorted(
        (c["settings"]["evaluate_on"], c["settings"]["lr"], c["seed"], train)
        for c, train in ((r["cell"], r["sources"][0]["train"]) for r in stored)
    )
    assert summary == [
        ("test", 0.02, 3, 128),
        ("test", 0.02, 4, 128),
        ("validation", 1e-7, 3, pytest.approx(96, abs=4)),
        ("validation", 0.02, 3, pytest.approx(96, abs=4)),
    ]


def test_a_failed_cell_is_reported_and_the_others_finish(tmp_path):
    (tmp_path / "mine.py").write_text(BRITTLE)
    methods = """methods = [
        {name = "mine.py:Brittle", label = "broken"},
        {name = "mine.py:Brittle", label = "tuned", tune = {breaks = [true, false]}},
        "naive",
    ]"""
    ended = run(tmp_path, BASE + methods)
    assert ended.status == 1
    assert "Failed: digits / mlp / broken / seed 0: RuntimeError: it broke" in ended.err
    found = results(tmp_path / "out")
    assert list(found) == ["tuned", "naive"]
    assert found["tuned"].matrix == found["naive"].matrix
    (tmp_path / "mine.py").write_text(BRITTLE.replace("if self.breaks", "if False"))
    assert run(tmp_path, BASE + methods).status == 0
    assert results(tmp_path / "out", "study")["tuned"].cell != found["tuned"].cell


def test_avalanches_strategies_and_a_users_model_run_by_import_path(tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def linear(num_classes, units=3):\n"
        "    return nn.Sequential(\n"
        "        nn.Flatten(), nn.Linear(192, units), nn.Linear(units, num_classes))"
    )
    text = """models = [{name = "net.py:linear", units = 5}]
        methods = [{name = "avalanche.training:Replay", mem_size = 20}]"""
    assert run(tmp_path, TINY + STREAM + text).status == 0
    (result,) = results(tmp_path / "out").values()
    assert result.used_params == 193 * 5 + 6 * (10 + 4 + 2)


@pytest.mark.parametrize("method", ["ewc", "grapa", "adaptcl"])
def test_ways_of_measuring_do_not_change_the_numbers(tmp_path, method):
    sweep = 'sweep = {curves = [false, true], matrix = ["full", "ends"]}'
    text = TINY + DOMAINS + MODEL + f'methods = [{{name = "{method}", {sweep}}}]'
    run(tmp_path, text)
    full, ends, curves, both = results(tmp_path / "out").values()
    assert full.matrix == curves.matrix == curves.curves[1::2]
    assert full.fwt is not None
    assert ends.matrix == both.matrix
    assert ends.matrix[1] == [None, full.matrix[1][1], None]
    assert (ends.acc, ends.bwt, ends.fwt) == (full.acc, full.bwt, None)


def test_a_baseline_trains_once_for_both_kinds_of_statistics(tmp_path):
    text = TINY.replace("epochs = 2", "epochs = 6") + DOMAINS + 'models = ["cnn8"]\n'
    sweep = 'methods = [{name = "naive", sweep = {batch_statistics = [false, true]}}]'
    assert "[1/1]" in run(tmp_path, text + sweep).err
    stored, batch = results(tmp_path / "out").values()
    assert batch.bwt > stored.bwt + 2
    run(tmp_path, text + 'methods = ["naive"]', out="alone")
    assert results(tmp_path / "alone")["naive"].matrix == stored.matrix


@pytest.mark.parametrize("method", ["grapa", "ewc"])
def test_a_cell_resumes_at_its_last_finished_experience(tmp_path, monkeypatch, method):
    text = TINY + DOMAINS + MODEL + f'curves = true\nmethods = ["{method}"]'
    run(tmp_path, text, out="unbroken")
    train, trained = CellTraining._train, []

    def fail_once(session, experience, index):
        trained.append(index)
        if trained == [0, 1, 2]:
            raise MemoryError
        train(session, experience, index)

    monkeypatch.setattr(CellTraining, "_train", fail_once)
    assert [run(tmp_path, text).status for _ in range(2)] == [1, 0]
    assert trained == [0, 1, 2, 2]
    timed = {"train_seconds", "cpu_seconds", "task_cpu_seconds"}
    resumed, unbroken = (results(tmp_path / o)[method] for o in ("out", "unbroken"))
    assert resumed.model_dump(exclude=timed) == unbroken.model_dump(exclude=timed)
    assert [path.name for path in (tmp_path / "out/partial").iterdir()] == [
        ".gitignore"
    ]


def test_only_methods_that_need_it_learn_the_length_of_the_stream(tmp_path):
    methods = """methods = [
        "packnet-star",
        "grapa-plus",
        {name = "grapa-plus", label = "stream", expected_tasks = "stream"},
        {name = "grapa-plus", label = "three", expected_tasks = 3},
    ]"""
    run(tmp_path, BASE + methods)
    owned = {
        name: [sum(task["owned"]) for task in result.tasks]
        for name, result in results(tmp_path / "out").items()
    }
    assert owned["stream"] == owned["three"] != owned["grapa-plus"]
    assert owned["packnet-star"] == pytest.approx([(192 + 16) * 16 / 3] * 3, rel=0.01)


@pytest.mark.parametrize("scenario", ["domain", "class"])
def test_every_method_runs_without_task_labels(tmp_path, scenario):
    stream = DOMAINS.replace("}", f', scenario = "{scenario}"}}')
    model = MODEL.replace("16", "64")
    small = '{name = "ranpac", expansion = 200}'
    methods = json.dumps(list(METHODS)).replace('"ranpac"', small)
    text = TINY + stream + model + f"methods = {methods}"
    ended = run(tmp_path, text, "--epochs", 6)
    assert ended.status == 0, ended.err
    assert len(untimed(tmp_path / "out/results.csv")) == len(METHODS)
    for summary in summarise(load_runs(tmp_path / "out")):
        learned = summary.first.matrix[-1 if summary.group.method == "joint" else 0]
        assert learned[0] > 25, summary.group.method


def test_joint_training_takes_as_many_steps_and_has_no_transfer(tmp_path):
    ended = run(tmp_path, "curves = true" + BASE + 'methods = ["joint", "naive"]')
    assert ended.status == 0, ended.err
    joint, naive = map(results(tmp_path / "out").get, ["joint", "naive"])
    assert joint.steps == naive.steps
    assert len(joint.curves) == len(naive.curves)
    assert None not in joint.curves[-2] + joint.matrix[-1]
    assert joint.bwt is None
    assert command("report", tmp_path / "out").status == 0
