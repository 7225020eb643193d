"""No image of a source is dropped, darkened or doubled without a note."""

import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image, features
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

from avalanche_isolation._errors import IsolationError
from avalanche_isolation.benchmarks import describe, heterogeneous_benchmark
from tests.benchmarks.helpers import (
    COLOURS,
    arrays,
    as_bytes,
    class_folders,
    fingerprint,
    named_colours,
    npz,
    picture,
    save,
    tensors,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
posix = pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
(X, Y), (X_TEST, _) = arrays(), arrays(seed=1)


def build(source, **options):
    return heterogeneous_benchmark([source], image_size=8, **options)


def noted(source, message, **options):
    """Build a benchmark whose notes are all warnings, one of them ``message``."""
    with pytest.warns(UserWarning) as caught:
        benchmark = build(source, **options)
    assert list(benchmark.info.notes) == [str(warning.message) for warning in caught]
    assert any(message in note for note in benchmark.info.notes), benchmark.info.notes
    return benchmark


def total(benchmark):
    source = benchmark.info.sources[0]
    return source.train + source.valid + source.test


def images(benchmark, stream):
    inputs = tensors(benchmark.streams[stream][0].dataset)[0]
    return {x.numpy().tobytes() for x in inputs}


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
@pytest.mark.parametrize("kind", ["png", "tiff", "<u2", ">u2", "int32"])
def test_deep_images_keep_their_contrast_by_one_scale(tmp_path, bits, kind):
    bright = np.arange(64, dtype=np.uint16).reshape(8, 8) * 4
    train, test = bright << bits - 8, (bright // 4) << bits - 8  # The second is dim.
    if kind in ("png", "tiff"):
        source = tmp_path
        save(Image.fromarray(train), source / "train" / "a" / f"0.{kind}")
        save(Image.fromarray(test), source / "test" / "a" / f"0.{kind}")
    else:
        parts = {"x_train": train[None].astype(kind), "x_test": test[None].astype(kind)}
        source = npz(tmp_path / "a.npz", sizes=[1], **parts)
    if 8 < bits < 16:
        benchmark = noted(source, f"{2**bits - 1} is read as white", channels=1)
    else:
        benchmark = build(source, channels=1)
    assert benchmark.info.sources[0].bit_depth == bits
    for stream, expected in (("train", bright), ("test", bright // 4)):
        found = as_bytes(benchmark.streams[stream][0].dataset[0][0])
        assert found[0].tolist() == expected.tolist()


@pytest.mark.parametrize("dim", [X // 16, X % 2, X / 65535])
def test_images_that_stay_dark_are_reported(tmp_path, dim):
    noted(npz(tmp_path / "a.npz", x_train=dim), "most training images are nearly black")


def test_negative_pixels_do_not_wrap_around(tmp_path):
    image = Image.fromarray(np.full((8, 8), -1000, np.int32))
    save(image, class_folders(tmp_path) / "cat" / "scan.tiff")
    with pytest.raises(IsolationError, match="values run from -1000"):
        build(tmp_path)


def test_further_pages_are_reported(tmp_path):
    pages = {"save_all": True, "append_images": [picture((9, 9, 9))]}
    save(picture((99, 9, 9)), class_folders(tmp_path) / "cat" / "stack.tiff", **pages)
    for _ in ("decoded", "cached"):
        noted(tmp_path, "only the first frame of 1 file(s)")


@pytest.mark.parametrize("keys", [("X_test", "Y_test"), ("x_val", "y_val")])
def test_other_spellings_of_the_test_arrays_are_read(tmp_path, keys):
    np.savez(tmp_path / "b.npz", X_train=X, y_train=Y, **{keys[0]: X_TEST, keys[1]: Y})
    expected = fingerprint(build(npz(tmp_path / "a.npz")))
    assert fingerprint(build(tmp_path / "b.npz")) == expected


def test_unused_arrays_are_reported(tmp_path):
    path = npz(tmp_path / "a.npz", x_val=X, y_val=Y, holdout=X)
    noted(path, "3 array(s) are not used: 'x_val', 'y_val', 'holdout'")


@pytest.mark.parametrize(
    ("name", "kind"),
    [("a.jp2", "JPEG2000"), ("a.jpe", "JPEG"), ("a", "PNG"), ("a.jpg.1", "JPEG")],
)
def test_images_under_rare_names_are_read(tmp_path, name, kind):
    if kind == "JPEG2000" and not features.check("jpg_2000"):
        pytest.skip("this Pillow has no JPEG 2000")
    save(picture((99, 9, 9)), class_folders(tmp_path) / "cat" / name, format=kind)
    assert total(build(tmp_path)) == 16


def test_files_of_an_unknown_format_are_reported(tmp_path):
    (class_folders(tmp_path) / "cat" / "scan.dcm").write_bytes(b"DICM")
    noted(tmp_path, "in no known image format: 'cat/scan.dcm'")


@posix
def test_a_class_folder_that_is_a_broken_link_is_reported(tmp_path):
    (class_folders(tmp_path) / "yak").symlink_to(tmp_path / "unmounted")
    noted(tmp_path, "1 link(s) lead nowhere: 'yak'")


@posix
def test_folders_that_link_to_each_other_are_read_once(tmp_path):
    expected = fingerprint(build(class_folders(tmp_path)))
    for name in COLOURS:
        for other in set(COLOURS) - {name}:
            (tmp_path / name / f"also {other}").symlink_to(tmp_path / other)
    assert (
        fingerprint(noted(tmp_path, "6 folder(s) are read under another")) == expected
    )


@posix
def test_splits_may_be_links_to_folders_beside_them(tmp_path):
    class_folders(tmp_path / "raw")
    (tmp_path / "train").symlink_to(tmp_path / "raw")
    class_folders(tmp_path / "test", count=1, start=5)
    source = noted(tmp_path, "through a link: 'raw'").info.sources[0]
    assert (source.train, source.test) == (15, 3)


def test_copies_stay_on_one_side_of_every_split(tmp_path):
    for path in list(class_folders(tmp_path, count=10).rglob("*.png")):
        shutil.copy(path, path.with_stem(f"{path.stem} - Copy"))
    benchmark = noted(tmp_path, "30 image(s) are copies of others", validation=0.25)
    train, valid, test = (images(benchmark, s) for s in ("train", "valid", "test"))
    assert (len(train), len(valid), len(test)) == (18, 6, 6)
    assert len(train | valid | test) == 30 and total(benchmark) == 60


def test_a_copy_under_another_class_is_reported(tmp_path):
    shutil.copy(class_folders(tmp_path) / "cat" / "0.png", tmp_path / "dog" / "9.png")
    noted(tmp_path, "1 image(s) are copies of others, 1 of them with another label")


def test_a_test_part_equal_to_the_training_part_is_reported(tmp_path):
    shutil.copytree(class_folders(tmp_path / "train"), tmp_path / "test")
    noted(tmp_path, "15 of 15 test images are also training images")


def test_a_source_of_nothing_but_copies_is_split_and_reported(tmp_path):
    path = npz(tmp_path / "a.npz", x_train=X[Y * 12], x_test=None, y_test=None)
    noted(path, "6 of 6 test images are also training images")


def test_joined_image_folders_keep_their_classes_apart(tmp_path):
    first = ImageFolder(class_folders(tmp_path / "a", names=["cat", "dog"]))
    names = ["cat", "émeu noir"]
    second = ImageFolder(class_folders(tmp_path / "b", names=names, start=5))
    for joined in (first + second, Subset(first + second, range(19, -1, -1))):
        colours = named_colours(build(joined))
        assert list(colours) == list(COLOURS)
        for name, colour in colours.items():
            assert colour == pytest.approx(COLOURS[name], abs=4)
    unnamed = list(zip(X, Y, strict=True))
    noted(first + second + unnamed, "name their classes differently")


def test_names_that_are_not_utf_8_can_be_printed_and_stored(tmp_path):
    try:
        root = class_folders(tmp_path / os.fsdecode(b"donn\xe9es"))
        (root / "cat").rename(root / os.fsdecode(b"caf\xe9"))
        (root / "dog").rename(root / os.fsdecode(b"caf\xe8"))
        (root / os.fsdecode(b"caf\xe9") / "empty.png").touch()
    except (OSError, UnicodeError):
        pytest.skip("this file system takes only Unicode names")
    benchmark = noted(root, "skipped 1", skip_unreadable=True)
    assert len(set(benchmark.info.class_names[0].values())) == 3
    stored = json.dumps(benchmark.info.to_dict(), ensure_ascii=False).encode()
    assert b"caf" in stored and b"donn" in describe(benchmark).encode()
