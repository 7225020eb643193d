"""Which values of a table are classes, and how they are spelled."""

import json

import pandas as pd
import pytest

from avalanche_isolation import IsolationError
from avalanche_isolation.benchmarks import heterogeneous_benchmark
from avalanche_isolation.benchmarks.sources.labelled_tables import Reading
from avalanche_isolation.benchmarks.sources.labels import respelled
from avalanche_isolation.benchmarks.sources.resolve import open_source


@pytest.fixture
def read(tmp_path):
    def read(labels, known=()):
        table = pd.DataFrame({"text": "a", "label": list(labels)})
        table.to_csv(tmp_path / "a.csv", index=False)
        return open_source(tmp_path / "a.csv", Reading("text", known=known))

    return read


@pytest.mark.parametrize(
    "labels",
    [
        ["a", "b", "a,b"],
        ["a", "a,b", "a,c"],
        ["news, sport", "sport, tv", "news, tv"],
        ["bug", "ui", "bug; ui"],
        ["Drama", "Drama|War", "War"],
        ["0", "1", "2", "0,2"],
        ["[0, 1, 1]", "[1, 0, 0]"],
        ["[0 1 1]", "[1 0 0]"],
        ["0,1,1", "1,0,0"],
        ["['a']", "['a', 'b']", "[]"],
    ],
    ids=str,
)
def test_several_labels_in_a_cell_are_refused_with_the_way(read, labels):
    with pytest.raises(IsolationError, match=r"several labels.*a column of yes and no"):
        read(labels)


@pytest.mark.parametrize("write", [pd.DataFrame.to_json, pd.DataFrame.to_parquet])
def test_a_list_of_one_label_is_that_label_and_a_longer_one_is_refused(tmp_path, write):
    path = tmp_path / write.__name__.replace("_", ".")
    write(pd.DataFrame({"text": "a", "labels": [["x"], ["y"]]}), path)
    assert open_source(path, Reading("text")).classes == ("x", "y")
    write(pd.DataFrame({"text": "a", "labels": [["x"], ["x", "y"]]}), path)
    with pytest.raises(IsolationError, match=r"several labels.*\['x', 'y'\]"):
        open_source(path, Reading("text"))


@pytest.mark.parametrize(
    "labels",
    [
        ["Food, drink", "Home, garden", "Toys"],
        ["Paris, France", "Paris, Texas", "Lyon, France", "Austin, Texas"],
        ["Yes", "Yes, always", "Yes, sometimes", "No"],
        ["Seattle, Washington", "Washington, D.C."],
        ["Toys", "Toys|Cars", "Toys|Dolls"],
        ["1", "1,5", "5"],
        ["1,000-5,000", "5,000-9,000"],
        ["[0, 10]", "(10, 20]", "(20, 30]"],
        ["[bug]", "[idea]"],
        ["-1", "1.0", "1.1", "1.10"],
        ["1.0", "2.0"],
        ["01", "1", "007"],
        ["None", "Mild", "unknown"],
        ["NA", "EU"],
        ["INF", "PAST"],
        ["+", "-"],
        [".", "?", "!"],
        [str(n) for n in range(1, 200)],
        [str(n / 2) for n in range(21)] * 3,
    ],
    ids=lambda labels: str(labels[:3]),
)
def test_real_classes_stay_as_typed(read, labels):
    source = read(labels)
    assert [label for _, label in source.splits[0].samples()] == labels


def test_the_spellings_of_one_number_are_one_class_in_the_order_of_numbers(read):
    assert read(["10.0", "2.00", "2.0", "0.5"]).classes == ("2.0", "10.0", "0.5")


@pytest.mark.parametrize("mark", ["N/A", "NaN", "null", "?", "NA", "-", "unlabeled"])
def test_a_mark_for_not_labelled_is_no_class_unless_it_is_known(read, mark):
    source = read(["spam", mark, "ham"])
    assert source.classes == ("ham", "spam")
    assert f"not labelled by {mark!r}" in next(iter(source.unreadable.values()))
    assert mark in read(["spam", mark], known=[mark]).classes


def test_infinity_among_numbers_is_no_class(read):
    assert read(["1", "2", "-inf", "Infinity"]).classes == ("1", "2")


@pytest.mark.parametrize(
    "numbers",
    [
        [n / 7 for n in range(12)],
        [n / 10 for n in range(60)] * 9,
        [f"${n / 4}" for n in range(12)],
        [f"{n},5 kg" for n in range(12)],
        [n * n for n in range(30)],
        [*(n / 7 for n in range(12)), "N/A"],
    ],
)
def test_measurements_are_refused_by_name(read, numbers):
    with pytest.raises(IsolationError, match="column 'label' holds measurements"):
        read(numbers)


def test_a_task_that_has_learned_combinations_still_reads_them(read):
    labels = ("a", "a,b", "b")
    assert read(labels, known=labels).classes == labels


@pytest.mark.parametrize(
    ("own", "known"),
    [(["A"], ["a"]), (["Spam", "spam"], ["spam"]), (["US"], ["us", "Us"])],
)
def test_a_letter_case_that_seems_meant_is_kept_apart_and_reported(read, own, known):
    source = respelled(read(own), known)
    assert source.classes == tuple(own) and "kept apart" in source.notes[0]


def test_subsets_and_domains_match_a_number_however_it_is_spelled(tmp_path):
    for name, kind in {"a": int, "b": float}.items():
        rows = [{"text": f"{name}{n}", "label": kind(n % 3)} for n in range(12)]
        (tmp_path / f"{name}.json").write_text(json.dumps(rows))

    def class_names(**options):
        return heterogeneous_benchmark(
            [tmp_path / "a.json", tmp_path / "b.json"],
            tokenizer=lambda texts: {"input_ids": [[1]] * len(texts)},
            **options,
        ).info.class_names

    assert class_names()[1] == {0: "0.0", 1: "1.0", 2: "2.0"}
    assert class_names(classes=[2, 1]) == ({0: "2", 1: "1"},) * 2
    assert class_names(scenario="domain") == ({0: "0", 1: "1", 2: "2"},) * 2


def test_labels_outside_a_chosen_subset_do_not_matter(tmp_path):
    (path := tmp_path / "a.csv").write_text('text,label\nw,a\nx,b\ny,"a,b"\nz,N/A')
    assert open_source(path, Reading("text", subset=True)).unreadable == {}
