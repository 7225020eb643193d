"""Tables that list image files."""

import pytest
from PIL import Image

from avalanche_isolation import IsolationError
from avalanche_isolation.benchmarks import heterogeneous_benchmark
from avalanche_isolation.learner.predict.inputs import items_of
from tests.benchmarks.helpers import tensors

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
COLOURS = ("blue", "red")


def listing(table, folder, header="filename,label", cell="{}.png", start=0):
    """Ten images in ``folder``, and a table of them."""
    folder.mkdir(parents=True, exist_ok=True)
    for n in range(10):
        colour = (200 + start + n, 0, 0) if n % 2 else (0, 0, 200 + start + n)
        Image.new("RGB", (4, 4), colour).save(folder / f"{n}.png")
    rows = [f"{cell.format(n)},{COLOURS[n % 2]}" for n in range(10)]
    table.write_text("\n".join([header, *rows]))
    return table


def build(source, **options):
    return heterogeneous_benchmark([source], image_size=4, **options)


@pytest.mark.parametrize(
    ("folder", "header", "cell"),
    [
        ("", "filename,label", "{}.png"),
        ("images", "picture,class", "{}.png"),
        ("a/b", "path,colour", "a\\b\\{}.png"),
        ("list_images", "id,label", "{}"),
        ("images", "code,label", "{}"),
    ],
)
def test_the_images_are_found_and_keep_their_labels(tmp_path, folder, header, cell):
    table = listing(tmp_path / "list.csv", tmp_path / folder, header, cell)
    benchmark = build(table)
    x, y, _ = tensors(benchmark.train_stream[0].dataset)
    assert benchmark.info.class_names == (dict(enumerate(COLOURS)),)
    assert benchmark.info.sources[0].columns == tuple(header.split(","))
    assert len(y) == 8 and (x[:, 0, 0, 0] > 0).tolist() == y.bool().tolist()
    files = [item.value for item in items_of(table, "image", None)]
    assert files == [tmp_path / folder / f"{n}.png" for n in range(10)]


def test_a_folder_gives_its_train_and_test_tables_each_with_its_own_images(tmp_path):
    listing(tmp_path / "train.csv", tmp_path / "train")
    listing(tmp_path / "test.csv", tmp_path / "test", start=20)
    source = build(tmp_path).info.sources[0]
    assert (source.train, source.test) == (10, 10)


def test_class_folders_win_over_a_table_beside_them(tmp_path):
    listing(tmp_path / "train.csv", tmp_path / "one")
    listing(tmp_path / "train.csv", tmp_path / "two", start=20)
    (tmp_path / "train.csv").write_text("path,label\none/0.png,0\ntwo/0.png,1")
    assert build(tmp_path).info.class_names == ({0: "one", 1: "two"},)


def test_missing_files_and_labels_are_named_or_skipped(tmp_path):
    table = listing(tmp_path / "list.csv", tmp_path / "images")
    (tmp_path / "images/0.png").rename(tmp_path / "0.png")  # No stand-in for it.
    table.write_text(table.read_text().replace("1.png,red", "1.png,?"))
    with pytest.raises(IsolationError, match=r"(?s)row 3: .*0\.png: .*No such file"):
        build(table)
    with pytest.warns(UserWarning, match="skipped 2 unreadable image"):
        assert build(table, skip_unreadable=True).info.sources[0].train == 6


def test_a_corrected_label_is_not_answered_from_the_cache(tmp_path):
    build(table := listing(tmp_path / "list.csv", tmp_path))
    table.write_text(table.read_text().replace("red", "warm"))
    assert build(table).info.class_names == ({0: "blue", 1: "warm"},)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("file,label\n0.png,a", {}, "none of the images that it lists exists"),
        ("left,right,label\n0.png,1.png,a", {}, "no evident column of image files"),
        ("text,label\n0.png,a", {"tokenizer": len}, "lists image files, not texts"),
        ("image,label\n0,a", {"tokenizer": len}, "seems to name files"),
        ("clip,label\n0.wav,a", {"tokenizer": len}, "seems to name files"),
    ],
)
def test_an_unusable_list_is_refused(tmp_path, content, options, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(IsolationError, match=message):
        heterogeneous_benchmark([tmp_path / "a.csv"], **options)
