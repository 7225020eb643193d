"""The named streams, on miniatures that stand in for the real sources."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from avalanche_isolation._errors import IsolationError
from avalanche_isolation.benchmarks import (
    assembly,
    contact_sheet,
    describe,
    heterogeneous_benchmark,
    named_benchmark,
)
from avalanche_isolation.benchmarks.appending import benchmark_like
from avalanche_isolation.benchmarks.catalog import STREAMS
from tests.benchmarks.helpers import npz, tensors

FAMILIES = {
    "mfkt": ["mnist", "fashion_mnist", "kmnist", "tiny_imagenet"],
    "qscf": ["qmnist", "svhn", "cifar10", "food101"],
    "mucf": ["mnist", "usps", "cifar10", "food101"],
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("root")
    for name in {name for names in FAMILIES.values() for name in names}:
        npz(folder / f"{name}.npz", sizes=[3] * 10)
    return folder


def inputs(benchmark):
    return [tensors(experience.dataset)[0] for experience in benchmark.train_stream]


def classes(benchmark):
    return [e.classes_in_this_experience for e in benchmark.train_stream]


@pytest.mark.parametrize("family", FAMILIES)
def test_c_is_four_tasks_and_r1_and_r2_order_twenty(family, root):
    sources = FAMILIES[family]
    whole, r1, r2 = (
        named_benchmark(f"{family}-{kind}", data_root=root)
        for kind in ("c", "r1", "r2")
    )
    assert named_benchmark(family, data_root=root).info == whole.info
    assert list(whole.info.names) == sources
    assert list(r1.info.names) == [f"{s} {n}" for s in sources for n in range(1, 6)]
    assert list(r2.info.names) == [f"{s} {n}" for n in range(1, 6) for s in sources]
    assert [e.task_labels for e in r2.test_stream] == [[t] for t in range(20)]
    assert r1.info.class_names[1] == r2.info.class_names[4] == {0: "2", 1: "3"}


def test_mnist_strong_is_plain_permuted_and_inverted(root):
    benchmark = named_benchmark("mnist-strong", data_root=root)
    plain, permuted, inverted = inputs(benchmark)
    assert plain.shape == (30, 1, 32, 32)
    assert torch.allclose(inverted, -plain, atol=1e-6)
    assert not torch.equal(permuted, plain)
    # Each position holds the same 30 values as one original position: one permutation.
    assert sorted(permuted.flatten(1).T.tolist()) == sorted(plain.flatten(1).T.tolist())
    assert [e.task_labels for e in benchmark.train_stream] == [[0]] * 3


def test_mnist_mild_turns_each_image_by_0_to_45_degrees(tmp_path):
    bars = np.zeros((36, 32, 32), np.uint8)
    bars[:, 15:17, 4:28] = 255
    npz(tmp_path / "mnist.npz", x_train=bars)
    ink = inputs(named_benchmark("mnist-mild", data_root=tmp_path))[2][:, 0] + 1
    down, across = torch.meshgrid(*[torch.arange(32) - 15.5] * 2, indexing="ij")
    moments = [(ink * m).sum((1, 2)) for m in (-2 * across * down, across**2 - down**2)]
    angles = torch.rad2deg(torch.atan2(*moments) / 2)
    assert -1 < angles.min() < 8 and 37 < angles.max() < 46


def test_fifty_permuted_tasks_share_one_copy_of_the_pixels(root):
    benchmark = named_benchmark("permuted-mnist", data_root=root, n_experiences=50)
    assert len({x[0].numpy().tobytes() for x in inputs(benchmark)}) == 50
    stores = {id(e.dataset.direct.renderer.pixels) for e in benchmark.train_stream}
    assert len(stores) == 1
    assert benchmark.train_stream[49].task_labels == [49]
    short = named_benchmark(
        "permuted-mnist", data_root=root, n_experiences=2, scenario="domain"
    )
    assert torch.equal(inputs(short)[1], inputs(benchmark)[1])
    assert short.train_stream[1].task_labels == [0]


def test_split_mnist_of_any_length_and_scenario(root):
    def split(**options):
        return classes(named_benchmark("split-mnist", data_root=root, **options))

    assert split() == [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9]]
    assert split(n_experiences=3) == [[0, 1, 2, 3], [4, 5, 6], [7, 8, 9]]
    assert split(scenario="domain") == split(scenario="task") == [[0, 1]] * 5
    with pytest.raises(IsolationError, match="10 classes cannot fill 11"):
        split(n_experiences=11)


def test_a_stream_names_each_missing_source_and_swaps_in_no_other(tmp_path):
    for name in FAMILIES["mucf"]:
        npz(tmp_path / f"{name}.npz")
    with pytest.raises(IsolationError) as raised:
        named_benchmark("qscf", data_root=tmp_path, n_experiences=3)
    places = [problem.place for problem in raised.value.problems]
    assert places == ["n_experiences", "qmnist", "svhn"]


def test_a_misspelt_stream_gets_the_nearest_name():
    with pytest.raises(IsolationError, match="write 'mnist-strong'"):
        named_benchmark("mnist_strong")
    with pytest.raises(IsolationError, match="use one of digits, "):
        named_benchmark("split-flowers")


def test_an_absurd_length_is_refused(root, monkeypatch):
    with pytest.raises(IsolationError, match="from 1 to 10,000"):
        named_benchmark("permuted-mnist", data_root=root, n_experiences=10**9)
    monkeypatch.setattr(assembly, "_MAX_SAMPLES", 599)
    with pytest.raises(IsolationError, match="would hold 600 samples"):
        named_benchmark("permuted-mnist", data_root=root)


def test_the_digit_tasks_differ_in_classes_and_the_domains_share_them():
    tasks = named_benchmark("digits")
    assert [len(names) for names in tasks.info.class_names] == [10, 4, 2]
    assert json.loads(json.dumps(tasks.info.to_dict()))["input_shape"] == [3, 32, 32]
    assert classes(named_benchmark("digits-domains")) == [list(range(10))] * 3


def test_the_catalogue_imports_no_torch():
    code = (
        "import sys; from avalanche_isolation.benchmarks.catalog import STREAMS; "
        "print(len(STREAMS), 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.split() == [str(len(STREAMS)), "False"]


def test_describe_counts_each_class_and_defuses_control_characters(tmp_path):
    npz(tmp_path / "mnist.npz", sizes=(10, 20), classes=["[b]a", "\x1b[2Jb"])
    benchmark = named_benchmark("mnist-strong", data_root=tmp_path, validation=0.2)
    rows = [line.split() for line in describe(benchmark).splitlines()]
    assert rows[2:7] == [
        ["Experience", "0:", "mnist", "(task", "label", "0)"],
        ["id", "train", "valid", "test", "class"],
        ["0", "16", "4", "20", r"\x1b[2Jb"],
        ["1", "8", "2", "10", "[b]a"],
        ["24", "6", "30", "(all)"],
    ]


def test_the_contact_sheet_shows_each_experience(tmp_path):
    red = np.full((36, 8, 8, 3), (255, 0, 0), np.uint8)
    npz(tmp_path / "mnist.npz", x_train=red, classes=["$\\frac$", "b" * 99, "c"])
    benchmark = named_benchmark("mnist-strong", data_root=tmp_path, channels=3)
    with Image.open(contact_sheet(benchmark, tmp_path / "new" / "sheet.png")) as sheet:
        counts = {c: n for n, c in sheet.convert("RGB").getcolors(1 << 16)}
    # Nine red images in each of two experiences, and nine inverted ones.
    assert counts[255, 0, 0] == pytest.approx(2 * counts[0, 255, 255], rel=0.05)
    with pytest.raises(IsolationError, match="not the name of a picture"):
        contact_sheet(benchmark, tmp_path / "mnist.npz")


def test_the_contact_sheet_turns_reversed_channels_back(tmp_path):
    red = np.full((36, 8, 8, 3), (255, 0, 0), np.uint8)
    source = npz(tmp_path / "a.npz", x_train=red)
    stored = heterogeneous_benchmark([source]).info.preprocessing
    benchmark = benchmark_like(stored | {"channel_order": "BGR"}, source)
    assert benchmark.train_stream[0].dataset[0][0][:, 0, 0].tolist() == [-1, -1, 1]
    with Image.open(contact_sheet(benchmark, tmp_path / "sheet.png")) as sheet:
        colours = {colour for _, colour in sheet.convert("RGB").getcolors(1 << 16)}
    assert (255, 0, 0) in colours and (0, 0, 255) not in colours
