"""Streams for regression, multi-label classification and segmentation."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

from avalanche_isolation._errors import IsolationError
from avalanche_isolation.benchmarks import (
    contact_sheet,
    describe,
    heterogeneous_benchmark,
    named_benchmark,
)
from tests.benchmarks.helpers import arrays, as_bytes, fingerprint, save, tensors

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X, Y = arrays()
X[:, :, :, 0] = X[:, :, :, 0] % 3 * 100 + 20  # The red plane spells out the mask.
# Each target can be read off its image, so that a wrong pairing shows.
TARGETS = {
    "classification": lambda x: x[:, 0, 0, 0] // 100,
    "regression": lambda x: x[:, 0, :2, 1] / 4,
    "multilabel": lambda x: x[:, 0, :3, 1] > 127,
    "segmentation": lambda x: x[:, :, :, 0] // 100,
}
OTHERS = list(TARGETS)[1:]


def saved(path, objective, **more):
    np.savez(path, **{"x_train": X, "y_train": TARGETS[objective](X), **more})
    return path


def build(source, objective, **options):
    options = {"image_size": 8, "objective": objective, **options}
    return heterogeneous_benchmark([source], **options)


def pixels(inputs):
    return as_bytes(inputs).permute(0, 2, 3, 1).numpy()


@pytest.mark.parametrize(
    ("objective", "dtype", "outputs"),
    [
        ("regression", torch.float32, 2),
        ("multilabel", torch.float32, 3),
        ("segmentation", torch.int64, 3),
    ],
)
def test_each_image_keeps_its_target_on_every_path(tmp_path, objective, dtype, outputs):
    options = {"validation": 0.2, "train_limit": 25}
    benchmark = build(saved(tmp_path / "a.npz", objective), objective, **options)
    assert (benchmark.info.objective, benchmark.n_classes) == (objective, outputs)
    for stream in benchmark.streams.values():
        assert stream[0].classes_in_this_experience == list(range(outputs))
        dataset = pickle.loads(pickle.dumps(stream[0].dataset)).subset([3, 1, 2])
        general = DataLoader(dataset + dataset, 3, collate_fn=dataset.collate_fn)
        for x, y, _ in (tensors(dataset), *DataLoader(dataset, 3), *general):
            assert y.dtype == dtype
            assert y.tolist() == TARGETS[objective](pixels(x)).tolist()
        assert torch.equal(torch.stack(list(dataset.targets)), y)
    dataset = TensorDataset(torch.tensor(X), torch.tensor(TARGETS[objective](X)))
    assert fingerprint(build(dataset, objective, **options)) == fingerprint(benchmark)


def test_single_numbers_become_a_column_and_classes_names_it(tmp_path):
    path = saved(tmp_path / "a.npz", "regression", y_train=Y * 7, classes=["age"])
    benchmark = build(path, "regression")
    y = tensors(benchmark.train_stream[0].dataset)[1]
    assert y.shape == (29, 1) and y.unique().tolist() == [0, 7, 14]
    assert benchmark.info.class_names == ({0: "age"},)


def test_a_mask_is_shifted_and_mirrored_with_its_image(tmp_path):
    torch.manual_seed(0)
    path = saved(tmp_path / "a.npz", "segmentation")
    dataset = build(path, "segmentation", augment="flip").train_stream[0].dataset
    for x, y, _ in (tensors(dataset), *DataLoader(dataset + dataset, 29)):
        red = pixels(x)[..., 0]
        assert (y == 255).any()
        assert y.tolist() == np.where(red == 0, 255, red // 100).tolist()


def test_a_mask_is_cropped_as_its_image_and_gains_no_class(tmp_path):
    masks = np.full((36, 4, 6), 9)
    masks[:, :, 1:3], masks[:, :, 3:5], masks[:, 0] = 0, 5, 255
    path = saved(
        tmp_path / "a.npz", "segmentation", x_train=X[:, :4, :6, 1], y_train=masks
    )
    benchmark = build(path, "segmentation")
    expected = [[255] * 8] * 2 + [[0] * 4 + [5] * 4] * 6
    assert benchmark.test_stream[0].dataset[0][1].tolist() == expected
    assert benchmark.train_stream[0].classes_in_this_experience == [0, 5]
    assert benchmark.n_classes == 6


def mask_folder(root, rows):
    for row in rows:
        save(Image.fromarray(X[row]), root / "images" / f"{row:02}.bmp")
        mask = Image.fromarray(TARGETS["segmentation"](X)[row])
        mask.putpalette([0, 0, 0, 200, 0, 0, 0, 200, 0])
        save(mask, root / "masks" / f"{row:02}.png")
    return root


def test_a_folder_of_images_and_masks(tmp_path):
    clean = build(saved(tmp_path / "a.npz", "segmentation"), "segmentation")
    root = mask_folder(tmp_path / "whole", range(36))
    assert fingerprint(build(root, "segmentation")) == fingerprint(clean)
    with pytest.warns(UserWarning) as caught:
        build(root, "classification")
    assert "pass objective='segmentation'" in str(caught[0].message)

    root = mask_folder(tmp_path / "split" / "train", range(5)).parent
    mask_folder(root / "val", range(5, 8))
    (root / "val" / "masks" / "07.png").unlink()
    with pytest.warns(UserWarning, match="in no pair: 'val/images/07.bmp'"):
        source = build(root, "segmentation").info.sources[0]
    assert (source.train, source.test) == (5, 2)
    save(Image.new("RGB", (8, 8)), root / "val" / "masks" / "07.png")
    with pytest.raises(IsolationError, match=r"07.bmp: its mask has the shape"):
        build(root, "segmentation")


@pytest.mark.parametrize(
    ("held", "asked"),
    [
        (held, asked)
        for held in TARGETS
        for asked in TARGETS
        if held != asked and (asked != "regression" or held == "segmentation")
    ],
)
def test_unsuited_targets_are_refused_with_the_objective_that_suits(
    tmp_path, held, asked
):
    dataset = TensorDataset(torch.tensor(X), torch.tensor(TARGETS[held](X)))
    for source in (saved(tmp_path / "a.npz", held), dataset):
        with pytest.raises(IsolationError, match=f"pass objective='{held}'"):
            build(source, asked)


@pytest.mark.parametrize(
    ("objective", "changes", "message"),
    [
        ("regression", {"y_train": np.where(Y, Y, np.nan)}, "NaN or infinite"),
        ("regression", {"y_train": Y.astype(str)}, "objective='classification'"),
        ("regression", {"x_test": X, "y_test": Y}, "targets of 1 and of 2 values"),
        ("multilabel", {"classes": ["a"]}, "1 names in classes for 3 output"),
        ("segmentation", {"y_train": X[..., 1] // 128 * 255}, "white is 1"),
        ("segmentation", {"y_train": X[..., 1] / 255}, "more than whole numbers"),
        ("segmentation", {"y_train": X[..., 1].astype(int) - 9}, "255 for ignored"),
        ("segmentation", {"y_train": X[:, :4, :4, 0]}, r"\(4, 4\), not \(8, 8\)"),
    ],
)
def test_bad_targets_are_refused_with_the_cause(tmp_path, objective, changes, message):
    with pytest.raises(IsolationError, match=message):
        build(saved(tmp_path / "a.npz", objective, **changes), objective)


@pytest.mark.parametrize("objective", OTHERS)
def test_options_about_classes_are_refused_by_name(tmp_path, objective):
    path = saved(tmp_path / "a.npz", objective)
    with pytest.raises(IsolationError) as raised:
        build(path, objective, scenario="class", classes=["0"], splits=2)
    assert [p.place for p in raised.value.problems] == ["scenario", "classes", "splits"]


def test_domains_need_the_same_outputs(tmp_path):
    two = saved(tmp_path / "two.npz", "regression")
    three = saved(tmp_path / "three.npz", "multilabel")
    options = {"objective": "regression", "image_size": 8}
    assert heterogeneous_benchmark([two, three], **options).n_classes == 3
    same = heterogeneous_benchmark([two, two], scenario="domain", **options)
    assert [e.task_label for e in same.train_stream] == [0, 0]
    with pytest.raises(IsolationError, match="three: its outputs"):
        heterogeneous_benchmark([two, three], scenario="domain", **options)


@pytest.mark.parametrize("objective", OTHERS)
def test_a_linear_fit_learns_each_digit_task(objective):
    benchmark = named_benchmark(f"digits-{objective}", image_size=8, test_limit=100)
    assert (benchmark.info.objective, benchmark.n_experiences) == (objective, 3)

    def table(experience):
        x, y, _ = tensors(experience.dataset)
        if objective == "segmentation":  # Each pixel by its own colour.
            x = x.permute(0, 2, 3, 1).flatten(0, 2)
            y = torch.nn.functional.one_hot(y.flatten())
        x = x.flatten(1).double()
        return torch.cat([x, x**2, torch.ones(len(x), 1)], 1), y.double()

    for train, test in zip(benchmark.train_stream, benchmark.test_stream, strict=True):
        (x, y), (x_test, y_test) = table(train), table(test)
        weights = torch.linalg.solve(x.T @ x + torch.eye(x.shape[1]), x.T @ y)
        unexplained = (x_test @ weights - y_test).square().mean(0) / y_test.var(0)
        assert unexplained.max() < 0.5


@pytest.mark.parametrize("objective", OTHERS)
def test_describe_and_the_contact_sheet(tmp_path, objective):
    benchmark = build(saved(tmp_path / "a.npz", objective), objective)
    lines = describe(benchmark).splitlines()
    count = 29
    if objective == "multilabel":
        count = int(tensors(benchmark.train_stream[0].dataset)[1][:, 0].sum())
    assert lines[0].endswith(objective) and lines[4].split()[:2] == ["0", str(count)]
    with Image.open(contact_sheet(benchmark, tmp_path / "sheet.png")) as sheet:
        assert (sheet.height > 250) == (objective == "segmentation")
