"""``.npz`` files and PyTorch datasets."""

import os
import shutil
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from avalanche_isolation._errors import IsolationError
from avalanche_isolation.benchmarks import heterogeneous_benchmark
from tests.benchmarks.helpers import (
    COLOURS,
    arrays,
    class_folders,
    fingerprint,
    named_colours,
    npz,
)

(X, Y), (X_TEST, _) = arrays(), arrays(seed=1)


def build(source, **options):
    return heterogeneous_benchmark([source], image_size=8, **options)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return fingerprint(build(npz(tmp_path_factory.mktemp("clean") / "a.npz")))


IMAGES = {
    "channels first": lambda x: x.transpose(0, 3, 1, 2),
    "by column": np.asfortranarray,
    "float32": lambda x: (x / 255).astype(np.float32),
    "float64": lambda x: x / 255,
    "int64": lambda x: x.astype(np.int64),
    "16 bits": lambda x: x.astype(np.uint16) * 257,
    "alpha": lambda x: np.concatenate([x, np.full_like(x[..., :1], 255)], axis=3),
}
LABELS = {
    "N x 1": (Y[:, None], "012"),
    "from 1": (Y + 1, "123"),
    "gaps": (Y * 6 - 2, ["-2", "4", "10"]),
    "floats": (Y.astype(np.float32), "012"),
    "names": (np.array(list("abé"))[Y], "abé"),
    "bytes": (np.array([b"a", b"b", "é".encode()])[Y], "abé"),
}


@pytest.mark.parametrize("form", IMAGES)
def test_arrays_in_any_layout_give_the_clean_pixels(tmp_path, clean, form):
    change = IMAGES[form]
    path = npz(tmp_path / "a.npz", x_train=change(X), x_test=change(X_TEST))
    assert fingerprint(build(path)) == clean


def test_grey_arrays_with_or_without_a_channel(tmp_path):
    grey = X[..., 0]
    found = {
        fingerprint(build(npz(tmp_path / "a.npz", x_train=x)))
        for x in (grey, grey[:, None], grey[..., None], np.stack([grey] * 3, 3))
    }
    assert len(found) == 1


@pytest.mark.parametrize("form", LABELS)
def test_labels_in_any_form_give_the_clean_ids(tmp_path, clean, form):
    labels, names = LABELS[form]
    benchmark = build(npz(tmp_path / "a.npz", y_train=labels, y_test=labels))
    assert fingerprint(benchmark) == clean
    assert benchmark.info.class_names == (dict(enumerate(names)),)


def test_names_for_labels_from_one_and_namesakes(tmp_path, clean):
    path = npz(tmp_path / "a.npz", y_train=Y + 1, y_test=Y + 1, classes=list("zaz"))
    assert build(path).info.class_names == ({0: "z (0)", 1: "a", 2: "z (2)"},)
    assert fingerprint(build(path)) == clean


def test_arrays_without_a_test_part_are_split(tmp_path):
    source = build(npz(tmp_path / "a.npz", x_test=None, y_test=None)).info.sources[0]
    assert (source.train, source.test) == (30, 6)


def test_a_pickled_file_is_refused_unopened(tmp_path):
    class Trace:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    with pytest.raises(IsolationError, match="classes is pickled"):
        build(npz(tmp_path / "a.npz", classes=np.array([Trace()])))
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_test": None}, "needs x_test and y_test, but holds x_train"),
        ({"x_train": X.reshape(36, -1)}, r"x_train has the shape \(36, 192\)"),
        ({"x_train": X.reshape(36, 8, 2, 12)}, "not that of an image"),
        ({"x_train": X * 1.0}, "values run from .* to 25., not 0 to 1"),
        ({"x_train": X * np.nan}, "values run from nan"),
        ({"y_train": np.eye(3)[Y]}, "one-hot"),
        ({"y_train": Y / 2}, "not whole numbers"),
        ({"y_train": Y.astype(str)}, "names in one part and numbers in the other"),
        ({"classes": ["a", "b"]}, "2 names in classes for 3 labels"),
    ],
)
def test_bad_arrays_are_refused_with_the_cause(tmp_path, changes, message):
    with pytest.raises(IsolationError, match=message):
        build(npz(tmp_path / "a.npz", **changes))


def test_a_cut_file_and_a_huge_image_are_refused(tmp_path):
    path = npz(tmp_path / "a.npz")
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(IsolationError, match=r"not a readable \.npz"):
        build(path)
    np.savez(path, y_train=[0])
    header = {"descr": "|u1", "fortran_order": False, "shape": (1, 10**5, 10**5)}
    with zipfile.ZipFile(path, "a") as archive, archive.open("x_train.npy", "w") as x:
        np.lib.format.write_array_header_1_0(x, header)
    with pytest.raises(IsolationError, match="past the limit"):
        build(path)


class Pictures(Dataset):
    def __init__(self, images):
        self.images = images

    def __len__(self):
        return len(self.images)

    def __getitem__(self, row):
        return Image.fromarray(self.images[row]), Y[row]


class Streamed(IterableDataset):
    def __init__(self, images):
        self.images = images

    def __iter__(self):
        return zip(self.images, Y, strict=True)


def as_tensors(images, labels=Y):
    return TensorDataset(
        torch.tensor(images).permute(0, 3, 1, 2) / 255, torch.tensor(labels)
    )


def as_subset(images):
    backwards = as_tensors(images[::-1].copy(), Y[::-1].copy())
    backwards.targets = Y[::-1]
    return Subset(backwards, range(35, -1, -1))


def as_list(images):
    return list(zip(images, Y, strict=True))


@pytest.mark.parametrize("make", [Pictures, Streamed, as_tensors, as_subset, as_list])
def test_any_dataset_gives_the_clean_result(clean, make):
    assert fingerprint(build((make(X), make(X_TEST)))) == clean


def test_a_single_dataset_is_split_and_takes_a_class_subset():
    source = build(Pictures(X), classes=[2, 0]).info.sources[0]
    assert (source.train, source.test) == (20, 4)
    with pytest.raises(IsolationError, match="has no class '7'"):
        build(Pictures(X), classes=[2, 7])


def test_each_dataset_names_its_own_labels(tmp_path):
    train, test = class_folders(tmp_path / "a"), class_folders(tmp_path / "b")
    shutil.rmtree(test / "cat")  # ImageFolder now calls a dog 0.
    with pytest.warns(UserWarning, match="no test image of 'cat'"):
        benchmark = build((ImageFolder(train), Subset(ImageFolder(test), range(10))))
    assert benchmark.info.class_names[0] == dict(enumerate(COLOURS))
    assert named_colours(benchmark, "test")["dog"] == pytest.approx(
        COLOURS["dog"], abs=4
    )


def test_random_transforms_neither_vary_nor_use_the_global_stream(tmp_path):
    dataset = ImageFolder(class_folders(tmp_path), transforms.ColorJitter(0.5))
    state = torch.get_rng_state()
    first = fingerprint(build(dataset))
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    assert fingerprint(build(dataset)) == first


def test_normalised_images_and_samples_without_a_label_are_refused():
    images, labels = as_tensors(X).tensors
    with pytest.raises(IsolationError, match="leave out any Normalize"):
        build(TensorDataset(images * 2 - 1, labels))
    with pytest.raises(IsolationError, match="sample 0 cannot be read"):
        build(TensorDataset(images))
