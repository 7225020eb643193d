import json
import math
import re
import shutil
from html.parser import HTMLParser
from unittest import mock

import pytest

from avalanche_isolation import IsolationError
from avalanche_isolation.experiments import (
    load_runs,
    paired_differences,
    summarise,
    task_details,
)
from avalanche_isolation.experiments.reporting import html_report, tables
from avalanche_isolation.experiments.reporting.table import latex_document
from avalanche_isolation.experiments.results import Group, Run
from tests.experiments.helpers import SAMPLE, command, rows

HOSTILE = "=<b>x</b> | $y_1$ & 5% [red]\\input{z}\x1b[2J"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "results")


def runs_with(accuracies, stream="s", **group):
    """Runs whose final accuracies are ``{method: {seed: accuracy}}``."""
    like = load_runs(SAMPLE)[0].result
    return [
        Run(
            "study",
            Group(stream=stream, model="m", method=method, cells={}, **group),
            like.model_copy(
                update={
                    "cell": like.cell.model_copy(update={"seed": seed}),
                    "matrix": [[accuracy]],
                }
            ),
        )
        for method, seeds in accuracies.items()
        for seed, accuracy in seeds.items()
    ]


def test_differences_are_paired_by_seed():
    runs = runs_with(
        {
            "base": {0: 50, 1: 60, 2: 70},
            "new": {2: 73, 0: 51, 1: 62, 7: 0},
            "one": {1: 59},
        }
    )
    summaries = summarise(runs)
    assert summaries[0]["acc"] == (60, 10)
    new, one = paired_differences(summaries, "base")
    assert (new.by_seed, new.mean) == ({0: 1, 1: 2, 2: 3}, 2)
    half = 4.302653 / math.sqrt(3)  # Student's t for two degrees of freedom.
    assert new.interval == pytest.approx((2 - half, 2 + half))
    assert (one.mean, one.interval) == (-1, None)
    table = tables.summary_table(summaries)
    assert [row[-1] for row in table.rows] == ["3", "4", "1"]
    with pytest.raises(IsolationError, match="write 'base'"):
        paired_differences(summaries, "baase")


def test_latex_has_one_table_across_streams_with_the_best_in_bold():
    first = runs_with({"a": {0: 50}, "b": {0: 60}, "c": {0: 60.001}}, "one")
    second = runs_with({"b": {0: 9}, "a": {0: 70}}, "two_%")
    assert not tables.across_streams(summarise(first), False)
    across = tables.across_streams(summarise(first + second), False)
    one = tables.summary_table(summarise(first))
    source = latex_document([*across, one, one])
    assert r"a & 50.00 & \textbf{70.00} \\" in source
    assert r"b & \textbf{60.00} & 9.00 \\" in source
    assert r"c & \textbf{60.00} & n/a \\" in source
    assert source.count(r"\textbf") == 3 + 2 + 2
    assert source.count(r"\resizebox") == source.count(r"\end{tabular}}") == 3
    labels = re.findall(r"\\label{(.*)}", source)
    assert labels == ["tab:study", "tab:study:one:m", "tab:study:one:m:2"]


@pytest.mark.parametrize(
    ("grid", "chosen", "end"),
    [
        ([0.7, 0.5, 0.9], 0.5, "lowest"),
        ([1, 100, 10], 100, "highest"),
        ([0.7, 0.5, 0.9], 0.7, None),
        ([0, 1, 2], 0, None),
        ([True, False], True, None),
        (["adam", "sgd"], "sgd", None),
    ],
)
def test_a_tuned_value_at_the_edge_of_its_grid_is_named(folder, grid, chosen, end):
    path = folder / "studies/sample.json"
    study = json.loads(path.read_text())
    tuning = [{"values": {"knob": value, "one": 3}, "acc": 1} for value in grid]
    study["groups"][0] |= {"tuning": tuning, "chosen": {"knob": chosen, "one": 3}}
    path.write_text(json.dumps(study))
    with mock.patch.object(html_report, "write_report"):
        said = " ".join(command("report", folder).err.split())
    assert said.count("extend the grid") == bool(end)
    assert not end or f"knob={chosen}, the {end} value" in said


def test_results_of_format_1_still_open_under_their_keys():
    runs = load_runs(SAMPLE)
    stored = sorted(path.stem for path in (SAMPLE / "cells").iterdir())
    assert sorted(run.result.cell.key for run in runs) == stored
    result = runs[0].result
    assert result.acc == pytest.approx(sum(result.matrix[2]) / 3)
    records = task_details.unpack_records(result)
    assert [len(record.votes) for record in records] == [0, 2, 4]
    owners = task_details.unpack_ownership(result.ownership["hidden2.weight"])
    owned = [task["owned"][1] for task in result.tasks]
    assert [(owners == task).sum() for task in range(3)] == owned


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"version": 2}', "upgrade"),
        ('{"version": 1', "cannot be read"),
        ("[]", "read"),
    ],
)
def test_a_damaged_or_newer_result_is_named(folder, content, message):
    path = next((folder / "cells").iterdir())
    path.write_text(content)
    ended = command("report", folder)
    assert ended.status == 2
    assert path.name in ended.err
    assert message in ended.err


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Glyph")
def test_the_report_is_whole_and_names_stay_text(folder):
    path = folder / "studies/sample.json"
    study = json.loads(path.read_text())
    study["title"] = study["groups"][0]["method"] = HOSTILE
    study["groups"].append({**study["groups"][0], "method": "late", "cells": {0: "no"}})
    path.write_text(json.dumps(study))
    ended = command("report", folder)
    assert ended.status == 0
    assert "[red]" in ended.out
    assert "\x1b" not in ended.out

    page = Page((folder / "report.html").read_text(encoding="utf-8"))
    assert HOSTILE in page.text
    assert not page.tags & {"b", "script", "link"}
    assert re.search("missing or failed: .* / late", page.text)
    drawn = sorted(path.stem for path in (folder / "figures").glob("*.pdf"))
    assert len(page.links) == len(drawn)
    assert all(link.startswith("data:image/svg+xml") for link in page.links)
    assert {name.rpartition("_")[2].split("-")[0] for name in drawn} == {
        *("differences", "bytes", "curves", "matrices", "capacity", "keep"),
        *("ownership", "probes", "votes", "routing", "sweep"),
    }

    source = (folder / "tables/results.tex").read_text(encoding="utf-8")
    assert r"\$y\_1\$ \& 5\% {[}red]\textbackslash{}input\{z\}" in source
    assert source.isascii()
    markdown = (folder / "tables/results.md").read_text(encoding="utf-8")
    assert r"| =\<b\>x\</b\> \| \$y\_1\$" in markdown
    for name in ("results.csv", "tables/summary.csv"):
        assert rows(folder / name)[0]["method"] == f"'{HOSTILE}"


def test_a_report_replaces_no_file_of_the_users(folder, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    for arguments in (["report", folder], ["run", "--methods", "naive"]):
        ended = command(*arguments, "--out", tmp_path)
        assert "its results.csv did not come from a study" in ended.err
    assert (tmp_path / "results.csv").read_text() == "mine"


def test_an_empty_folder_or_an_unknown_study_is_refused(folder, tmp_path):
    assert "it holds no study" in command("report", tmp_path).err
    assert "write 'sample'" in command("report", folder, "--study", "sampel").err
