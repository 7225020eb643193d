"""The public datasets' readers, and downloads from a server of the test's own."""

import gzip
import hashlib
import shutil
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from torchvision import datasets

from avalanche_isolation._errors import IsolationError
from avalanche_isolation.benchmarks import heterogeneous_benchmark, named_benchmark
from avalanche_isolation.benchmarks.catalog import STREAMS
from avalanche_isolation.benchmarks.sources.public_datasets import (
    KNOWN,
    download_checked,
)
from tests.benchmarks import miniatures
from tests.benchmarks.helpers import as_bytes, fingerprint, npz, save, tensors

WRITERS = {  # The writer, and the name of class 3.
    "mnist": (miniatures.mnist, "3"),
    "fashion_mnist": (partial(miniatures.mnist, folder="FashionMNIST"), "Dress"),
    "kmnist": (partial(miniatures.mnist, folder="KMNIST"), "tsu"),
    "qmnist": (miniatures.qmnist, "3"),
    "usps": (miniatures.usps, "3"),
    "svhn": (miniatures.svhn, "3"),
    "cifar10": (miniatures.cifar, "d"),
    "cifar100": (
        partial(miniatures.cifar, dataset=datasets.CIFAR100, key="fine_labels"),
        "d",
    ),
    "food101": (miniatures.food101, "dish_3"),
    "tiny_imagenet": (miniatures.tiny_imagenet, "n3"),
    "domainnet_clipart": (miniatures.domainnet, "d"),
    "pacs_photo": (miniatures.pacs, "kind_3"),
}


def build(name, root, **options):
    return heterogeneous_benchmark([name], data_root=root, image_size=8, **options)


@pytest.mark.parametrize("name", WRITERS)
def test_each_reader_pairs_images_with_their_labels(tmp_path, monkeypatch, name):
    write, third = WRITERS[name]
    write(tmp_path, monkeypatch)
    benchmark = build(name, tmp_path)
    assert benchmark.info.class_names[0][3] == third
    for stream, count in (("train", 20), ("test", 10)):
        x, y, _ = tensors(benchmark.streams[stream][0].dataset)
        assert len(y) == count
        assert (as_bytes(x) - 20 * y.view(-1, 1, 1, 1)).abs().max() <= 1


@pytest.mark.parametrize("name", ["food101", "tiny_imagenet"])
def test_the_real_layouts(data_root, name):
    benchmark = build(name, data_root / "layouts")
    first = {"food101": "apple_pie", "tiny_imagenet": "n01443537"}[name]
    assert benchmark.info.class_names[0][0] == first
    assert tensors(benchmark.train_stream[0].dataset)[1].bincount().tolist() == [4] * 3
    assert tensors(benchmark.test_stream[0].dataset)[1].bincount().tolist() == [2] * 3


@pytest.mark.parametrize("val", ["{}", "{}/images", "images/{}"])
def test_tiny_imagenet_sorted_by_class_equals_the_original(tmp_path, val):
    miniatures.tiny_imagenet(tmp_path / "a", None)
    miniatures.tiny_imagenet(tmp_path / "b", None, val)
    original, by_class = (build("tiny_imagenet", tmp_path / root) for root in "ab")
    assert fingerprint(original) == fingerprint(by_class)


@pytest.mark.parametrize("name", ["tiny_imagenet", "domainnet_clipart"])
def test_list_files_saved_on_windows(tmp_path, name):
    WRITERS[name][0](tmp_path, None)
    clean = fingerprint(build(name, tmp_path))
    for path in tmp_path.rglob("*.txt"):
        text = path.read_text().replace("\n", " \r\n")
        path.write_bytes(f"\ufeff{text}\r\n".encode())
    assert fingerprint(build(name, tmp_path)) == clean


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"oops", "line 1 of clipart_test.txt"),
        (b"../../x.jpg 0", "lists ../../x.jpg"),
        (
            "clipart/a/b.jpg 0".encode("utf-16"),
            "clipart_test.txt is not saved as UTF-8",
        ),
    ],
)
def test_a_faulty_list_is_named(tmp_path, line, message):
    miniatures.domainnet(tmp_path, None)
    (tmp_path / "domainnet" / "clipart_test.txt").write_bytes(line)
    with pytest.raises(IsolationError, match=message):
        build("domainnet_clipart", tmp_path)


def test_the_domainnet_stream_reads_only_its_ten_classes(tmp_path):
    for domain in ("sketch", "quickdraw", "clipart"):
        miniatures.domainnet(tmp_path, None, domain, STREAMS["domainnet"].classes)
        with open(tmp_path / "domainnet" / f"{domain}_train.txt", "a") as listing:
            listing.write(f"{domain}/zebra/not_there.jpg 343\n")
    info = named_benchmark("domainnet", data_root=tmp_path).info
    assert info.names == tuple(
        f"domainnet_{d}" for d in ("sketch", "quickdraw", "clipart")
    )
    assert (info.scenario, [len(c) for c in info.class_names]) == ("domain", [10] * 3)


def test_digit_sets_from_different_readers_share_their_labels(tmp_path, monkeypatch):
    names = ["mnist", "usps", "svhn"]
    for name in names:
        WRITERS[name][0](tmp_path, monkeypatch)
    benchmark = heterogeneous_benchmark(names, data_root=tmp_path, scenario="domain")
    assert [len(names) for names in benchmark.info.class_names] == [10] * 3
    assert benchmark.n_classes == 10


def test_an_npz_file_takes_precedence(tmp_path):
    miniatures.mnist(tmp_path, None)
    path = npz(tmp_path / "mnist.npz")
    assert build("mnist", tmp_path).info.sources[0].file == str(path)


def test_a_damaged_file_is_reported_and_kept(tmp_path):
    miniatures.usps(tmp_path, None)
    (tmp_path / "usps.bz2").write_text("an error page")
    with pytest.raises(IsolationError, match="usps: its files cannot be read"):
        build("usps", tmp_path)
    assert (tmp_path / "usps.bz2").read_text() == "an error page"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The address of a loopback server for the folder ``mirror``."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "mirror")
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture
def mirror(tmp_path, monkeypatch, site):
    """Point torchvision's MNIST at archives of a miniature."""
    miniatures.mnist(tmp_path / "original", None)
    resources = []
    for name, _ in datasets.MNIST.resources:
        raw = tmp_path / "original" / "MNIST" / "raw" / name.removesuffix(".gz")
        archive = miniatures.write(
            tmp_path / "mirror" / name, gzip.compress(raw.read_bytes())
        )
        resources.append((name, miniatures.md5(archive)))
    monkeypatch.setattr(datasets.MNIST, "mirrors", [site])
    monkeypatch.setattr(datasets.MNIST, "resources", resources)
    return archive.parent


def test_a_download_happens_only_on_request(tmp_path, mirror):
    root = tmp_path / "data"
    with pytest.raises(IsolationError, match="pass download=True"):
        build("mnist", root)
    assert not root.exists()
    fetched = build("mnist", root, download=True)
    assert fingerprint(fetched) == fingerprint(build("mnist", tmp_path / "original"))
    assert [path.name for path in root.iterdir()] == ["MNIST"]


@pytest.mark.parametrize("fault", ["404", "corrupted"])
def test_a_failed_download_leaves_nothing_and_says_what_to_do(tmp_path, mirror, fault):
    last = mirror / "t10k-labels-idx1-ubyte.gz"
    last.unlink() if fault == "404" else last.write_bytes(gzip.compress(b"other"))
    cause = "(404|Error downloading)" if fault == "404" else fault  # By torchvision.
    with pytest.raises(IsolationError, match=f"download failed.*{cause}") as raised:
        build("mnist", tmp_path / "data", download=True)
    remedy = raised.value.problems[0].remedy
    assert f"MNIST/raw/t10k-labels-idx1-ubyte in {tmp_path / 'data'}" in remedy
    assert list((tmp_path / "data").iterdir()) == []


@pytest.mark.parametrize("algorithm", ["md5", "sha256"])
def test_our_own_downloads_are_checked_before_unpacking(
    tmp_path, monkeypatch, site, algorithm
):
    miniatures.tiny_imagenet(tmp_path / "original", None)
    archive, url = tmp_path / "mirror" / "tiny.zip", f"{site}tiny.zip"
    shutil.make_archive(archive.with_suffix(""), "zip", tmp_path / "original")
    files = {url: hashlib.new(algorithm, b"other").hexdigest()}
    known = replace(KNOWN["tiny_imagenet"], download=partial(download_checked, files))
    monkeypatch.setitem(KNOWN, "tiny_imagenet", known)
    root = save(miniatures.picture(0), tmp_path / "data" / "mine.png").parent
    with pytest.raises(IsolationError, match=r"tiny\.zip does not match its checksum"):
        build("tiny_imagenet", root, download=True)
    assert [path.name for path in root.iterdir()] == ["mine.png"]
    files[url] = hashlib.new(algorithm, archive.read_bytes()).hexdigest()
    assert build("tiny_imagenet", root, download=True).info.sources[0].train == 20
