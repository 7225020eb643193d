"""Scenarios, limits, subsets, order and validation."""

import hashlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from avalanche_isolation._errors import IsolationError
from avalanche_isolation.benchmarks import heterogeneous_benchmark
from avalanche_isolation.benchmarks.sources.sampling import limit
from tests.benchmarks.helpers import arrays, as_bytes, fingerprint, npz, tensors


@pytest.fixture
def build(tmp_path):
    npz(tmp_path / "a.npz", sizes=(60, 30, 10), classes=["dog", "cat", "emu"])
    npz(tmp_path / "b.npz", sizes=(10, 20), classes=["emu", "cat"])

    def build(**options):
        options = {"data_root": tmp_path, "image_size": 8, **options}
        return heterogeneous_benchmark(["a", "b"], **options)

    return build


def counts(experience):
    return torch.bincount(tensors(experience.dataset)[1]).tolist()


def images(experience):
    return {x.numpy().tobytes() for x in tensors(experience.dataset)[0]}


def test_the_task_scenario_counts_classes_from_zero_in_each_task(build):
    benchmark = build()
    assert benchmark.info.class_names[1] == {0: "emu", 1: "cat"}
    assert tensors(benchmark.test_stream[1].dataset)[2].tolist() == [1] * 30
    assert (benchmark.n_experiences, benchmark.n_classes) == (2, 3)


def test_first_label_appends_tasks(build):
    benchmark = build(first_label=3, order="reversed")
    assert [e.task_labels for e in benchmark.train_stream] == [[3], [4]]
    assert tensors(benchmark.test_stream[1].dataset)[2].tolist() == [4] * 100


def test_the_class_scenario_grows_one_label_space(build):
    benchmark = build(scenario="class")
    second = benchmark.train_stream[1]
    assert counts(second) == [0, 0, 0, 10, 20]
    assert (second.task_labels, second.previous_classes) == ([0], [0, 1, 2])
    assert benchmark.train_stream[0].future_classes == [3, 4]
    assert second.benchmark.info.class_names[1] == {3: "emu", 4: "cat"}


def test_domains_match_by_name_and_a_missing_class_shifts_no_label(build):
    with pytest.warns(UserWarning, match="b: no image of 'dog'"):
        benchmark = build(scenario="domain", order="reversed")
    assert [counts(e) for e in benchmark.train_stream] == [[20, 0, 10], [30, 60, 10]]
    assert benchmark.info.class_names[0] == {0: "cat", 2: "emu"}
    assert benchmark.info.notes == ("b: no image of 'dog'",)


def test_pixels_keep_their_labels_under_one_fixed_normalisation(build):
    x, y, _ = tensors(build().train_stream[0].dataset)
    found = zip(as_bytes(x).permute(0, 2, 3, 1).numpy(), y.tolist(), strict=True)
    assert {(i.tobytes(), label) for i, label in found} == {
        (i.tobytes(), label) for i, label in zip(*arrays((60, 30, 10)), strict=True)
    }


def test_limits_are_per_source_seeded_and_in_proportion(build):
    benchmark = build(train_limit=20, test_limit=10)
    assert [counts(e) for e in benchmark.train_stream] == [[12, 6, 2], [7, 13]]
    assert counts(benchmark.test_stream[0]) == [6, 3, 1]
    assert fingerprint(benchmark) == fingerprint(build(train_limit=20, test_limit=10))
    other = build(train_limit=20, seed=1)
    assert images(other.train_stream[0]) != images(benchmark.train_stream[0])


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=8), st.integers(0, 200))
def test_a_limit_is_met_exactly_and_loses_no_class(sizes, extra):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    count = len(sizes) + extra
    rows = limit(np.arange(len(labels)), labels, count, np.random.RandomState(0))
    assert len(set(rows)) == len(rows) == min(count, len(labels))
    assert len(set(labels[rows])) == len(sizes)


def test_validation_comes_out_of_training_and_keeps_task_labels(build):
    whole, cut = build(train_limit=50), build(train_limit=50, validation=0.2)
    train, valid = images(cut.train_stream[0]), images(cut.valid_stream[0])
    assert train | valid == images(whole.train_stream[0]) and not train & valid
    assert counts(cut.valid_stream[0]) == [6, 3, 1]
    assert cut.valid_stream[1].task_labels == [1] == [cut.valid_stream[1].dataset[0][2]]
    assert images(cut.test_stream[0]) == images(whole.test_stream[0])
    assert not hasattr(whole, "valid_stream")


def test_class_subsets_for_all_sources_or_for_each(build):
    both = build(classes=["emu", "cat"])
    assert [counts(e) for e in both.train_stream] == [[10, 30], [10, 20]]
    each = build(classes=[["cat", "dog"], None], train_limit=9)
    assert each.info.class_names[0] == {0: "cat", 1: "dog"}
    assert counts(each.train_stream[0]) == [3, 6]
    with pytest.raises(IsolationError, match=r"b: has no class 'dog'.*'emu', 'cat'"):
        build(classes=["dog", "cat"])
    with pytest.raises(IsolationError, match="the stream: has no class 'yak'"):
        build(classes=["dog", "yak"], scenario="domain")


def test_splits_and_order(build):
    plain, moved = build(splits=[2, 1]), build(splits=[2, 1], order=[2, 0, 1])
    assert moved.info.names == ("b", "a 1", "a 2")
    assert moved.info.class_names[1:] == ({0: "dog", 1: "cat"}, {0: "emu"})
    assert [e.task_label for e in moved.train_stream] == [0, 1, 2]
    assert images(moved.train_stream[1]) == images(plain.train_stream[0])


def test_info_records_each_file_with_its_counts_and_hash(build, tmp_path):
    assert build(train_limit=40, validation=0.25).info.to_dict()["sources"][0] == {
        "name": "a",
        "file": str(tmp_path / "a.npz"),
        "sha256": hashlib.sha256((tmp_path / "a.npz").read_bytes()).hexdigest(),
        "train": 30,
        "valid": 10,
        "test": 100,
        "skipped": [],
        "bit_depth": 8,
        "columns": [],
    }


def test_one_error_lists_every_bad_option_and_source():
    options = {
        "scenario": "tasks",
        "channels": 2,
        "augment": "crop",
        "image_size": 10**6,
        "seed": -1,
        "train_limit": 0,
        "test_limit": 1.5,
        "validation": 1,
        "test_fraction": float("nan"),
        "classes": "cat",
        "order": [0, 0, 1],
    }
    with pytest.raises(IsolationError) as raised:
        heterogeneous_benchmark(["cifar-10", 7, "digits"], **options)
    problems = raised.value.problems
    assert [p.place for p in problems] == [*options, "cifar-10", "source 1"]
    assert "cifar10" in problems[-2].remedy


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_limit": 2}, "train_limit=2 cannot hold its 3 classes"),
        ({"first_label": 3, "scenario": "class"}, "first_label: the class scenario"),
        ({"first_label": -1}, "first_label: -1 is out of range"),
        ({"splits": 10**9, "order": [0]}, "splits: 1000000000 is out of range"),
        ({"order": range(10**12)}, "is not an order of 2"),
        ({"classes": range(10**12)}, "names no subset"),
        ({"image_size": 10**400}, "from 1 to 1,024"),
        ({"objective": "ranking"}, "objective: 'ranking' is not a choice"),
        ({"splits": [1]}, "1 entries for 2 source"),
        ({"splits": 3}, "b: its 2 classes cannot fill 3"),
        ({"train_limit": 3, "validation": 0.5}, "a: has no valid image"),
    ],
)
def test_options_that_the_data_cannot_meet(build, options, message):
    with pytest.raises(IsolationError, match=message):
        build(**options)


@pytest.mark.parametrize("sources", ["digits", [], (torch.zeros(2), torch.zeros(2))])
def test_sources_must_be_a_list(sources):
    with pytest.raises(IsolationError, match="give a list"):
        heterogeneous_benchmark(sources)
