"""Image folders as people keep them."""

import shutil
import struct
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image

from avalanche_isolation._errors import IsolationError
from avalanche_isolation.benchmarks import describe, heterogeneous_benchmark
from tests.benchmarks.helpers import (
    COLOURS,
    as_bytes,
    class_folders,
    fingerprint,
    named_colours,
    picture,
    save,
    tensors,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def build(root, **options):
    return heterogeneous_benchmark([root], image_size=8, **options)


def split_folders(root, train="train", test="test"):
    class_folders(root / train)
    class_folders(root / test, count=2, start=5)
    return root


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return build(split_folders(tmp_path_factory.mktemp("clean")))


def assert_same(benchmark, clean):
    assert fingerprint(benchmark) == fingerprint(clean)
    assert benchmark.info.class_names == clean.info.class_names
    assert benchmark.info.sources[0].sha256 == clean.info.sources[0].sha256


def test_train_and_test_folders_are_the_split(clean):
    assert (clean.info.sources[0].train, clean.info.sources[0].test) == (15, 6)
    for name, colour in named_colours(clean, "test").items():
        assert colour == pytest.approx(COLOURS[name], abs=4)


def test_a_folder_without_them_gets_a_seeded_stratified_split(tmp_path):
    class_folders(tmp_path, count=10, names=["cat"])
    class_folders(tmp_path, count=20, names=["dog"])

    def sides(**options):
        streams = build(tmp_path, **options).streams.values()
        return [
            {(image.numpy().tobytes(), y) for image, y, _ in stream[0].dataset}
            for stream in streams
        ]

    train, test = sides()
    assert sorted(y for _, y in test) == [0, 0, 1, 1, 1, 1]
    assert len(train) == 24 and not train & test
    assert sides()[1] == test != sides(seed=1)[1]
    assert len(sides(test_fraction=0.5)[1]) == 15


@pytest.mark.parametrize(
    "names", [("Train", "Test"), ("train", "val"), ("TRAINING", "valid")]
)
def test_other_names_for_the_split(tmp_path, clean, names):
    assert_same(build(split_folders(tmp_path, *names)), clean)


def test_clutter_is_ignored_and_nothing_is_touched(tmp_path, clean):
    root = split_folders(tmp_path / "Mes données [1]" / "unzipped")
    for folder in (root.parent, root, root / "train", root / "train" / "cat"):
        for name in ("Thumbs.db", ".DS_Store", "._0.png", "notes.txt"):
            (folder / name).write_text("not an image")
        for name in (".ipynb_checkpoints", "__MACOSX"):
            save(picture((0, 0, 0)), folder / name / "cat" / "0.png")
    (root / "train" / "cat" / "again").symlink_to(root)
    (root / "test" / "dog" / "5.png").rename(root / "test" / "dog" / "5 é copy.PNG")
    emu = root / "test" / "émeu noir"
    emu.rename(emu.with_name(unicodedata.normalize("NFD", emu.name)))

    def state():
        paths = sorted(tmp_path.rglob("*"))
        return [(path, path.lstat().st_ctime_ns) for path in paths]

    before = state()
    assert_same(build(root.parent), clean)
    assert state() == before


RAMP = np.arange(64, dtype=np.uint8).reshape(8, 8) * 4
GREY = Image.fromarray(RAMP)
COLOUR = Image.fromarray(np.dstack([RAMP, RAMP.T, 255 - RAMP]))
SIDEWAYS = Image.Exif()
SIDEWAYS[0x0112] = 6
WIDE = Image.new("RGB", (12, 8), "white")
WIDE.paste(COLOUR, (2, 0))
KEPT = {
    "grey.png": (GREY, GREY),
    "grey-alpha.png": (GREY.convert("LA"), GREY),
    "palette.png": (COLOUR.quantize(64), COLOUR),
    "palette.gif": (COLOUR.quantize(64), COLOUR),
    "rgba.png": (COLOUR.convert("RGBA"), COLOUR),
    "clear.png": (Image.new("RGBA", (8, 8)), Image.new("RGB", (8, 8), "white")),
    "cmyk.tif": (COLOUR.convert("CMYK"), COLOUR),
    "cmyk.JPG": (picture((0, 90, 160)).convert("CMYK"), picture((0, 90, 160))),
    "16-bit.png": (Image.fromarray(RAMP.astype(np.uint16) * 257), GREY),
    "16-bit.tiff": (Image.fromarray((RAMP.astype("u2") * 257).astype(">u2")), GREY),
    "wide.bmp": (WIDE, COLOUR),
    "large.jpeg": (Image.new("RGB", (900, 600), (0, 90, 160)), picture((0, 90, 160))),
    "exif.png": (COLOUR.rotate(90), COLOUR),
    "exif.jpg": (GREY.rotate(90), GREY),
}


@pytest.mark.parametrize("name", KEPT)
def test_every_kind_of_image_gives_the_clean_pixels(tmp_path, name):
    kept, expected = KEPT[name]
    options = {"exif": SIDEWAYS} if "exif" in name else {}
    save(kept, tmp_path / "train" / "a" / name, quality=100, **options)
    save(picture((0, 99, 0), size=(7, 11)), tmp_path / "test" / "a" / "other size.png")
    found = as_bytes(build(tmp_path).train_stream[0].dataset[0][0]).permute(1, 2, 0)
    error = np.abs(found.numpy().astype(int) - np.asarray(expected.convert("RGB")))
    assert error.max() <= (2 if ".jp" in name.lower() else 0)


@pytest.mark.parametrize("side", ["train", "test"])
def test_a_class_missing_from_one_split_shifts_no_label(tmp_path, clean, side):
    shutil.rmtree(split_folders(tmp_path) / side / "cat")
    with pytest.warns(UserWarning, match=f"no {side} image of 'cat'"):
        benchmark = build(tmp_path)
    assert benchmark.info.class_names == clean.info.class_names
    assert set(tensors(benchmark.streams[side][0].dataset)[1].tolist()) == {1, 2}
    assert named_colours(benchmark, side)["dog"] == named_colours(clean, side)["dog"]


def test_unused_images_are_reported(tmp_path, clean):
    class_folders(split_folders(tmp_path) / "val", count=1)
    save(picture((0, 0, 0)), tmp_path / "logo.png")
    with pytest.warns(UserWarning, match="4 image.*'logo.png', 'val'"):
        assert_same(build(tmp_path), clean)


def test_split_folders_of_unknown_names_are_not_silently_classes(tmp_path):
    with pytest.warns(UserWarning, match="name the outer folders train and test"):
        build(split_folders(tmp_path, "fit", "check"))


def test_train_may_be_a_class_and_numbers_sort_by_value(tmp_path):
    for name in ("train", "10", "9"):
        for index in range(2):
            save(picture((0, 99, len(name)), index), tmp_path / name / f"{index}.png")
    assert build(tmp_path).info.class_names == ({0: "9", 1: "10", 2: "train"},)


@pytest.mark.parametrize("files", [[], ["0.png"], ["train/0.png", "test/0.png"]])
def test_a_folder_without_classes_is_refused(tmp_path, files):
    for file in files:
        save(picture((0, 0, 0)), tmp_path / file)
    with pytest.raises(IsolationError, match="has no class folders with images"):
        build(tmp_path)


def test_unreadable_images_are_all_named_or_skipped_and_counted(tmp_path, clean):
    first, second = split_folders(tmp_path / "a"), split_folders(tmp_path / "b")
    bad = [first / "train/cat/empty.jpg", first / "test/dog/cut.png"]
    bad += [second / "train/cat/gone.png"]
    bad[0].touch()
    bad[1].write_bytes((first / "train/cat/0.png").read_bytes()[:50])
    bad[2].symlink_to(tmp_path / "nowhere")
    with pytest.raises(IsolationError, match="skip_unreadable=True") as raised:
        heterogeneous_benchmark([first, second], image_size=8)
    assert [problem.place for problem in raised.value.problems] == list(map(str, bad))
    with pytest.warns(UserWarning, match="skipped 2 unreadable"):
        skipped = build(first, skip_unreadable=True)
    assert_same(skipped, clean)
    assert skipped.info.sources[0].skipped == tuple(map(str, bad[:2]))
    assert f"skipped {bad[1]}" in describe(skipped)


@pytest.mark.parametrize("side", [13100, 60000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    path = split_folders(tmp_path) / "train" / "cat" / "0.png"
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    path.write_bytes(
        data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    )
    with pytest.raises(IsolationError, match=r"0.png: .*limit of 170,000,000 pixels"):
        build(tmp_path)
