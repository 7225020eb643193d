"""Decoding once, and again only when something changed."""

import json
import os
import pickle
import tracemalloc

import numpy as np
import pytest

from avalanche_isolation._errors import IsolationError
from avalanche_isolation.benchmarks import heterogeneous_benchmark
from avalanche_isolation.benchmarks.sources import cache
from tests.benchmarks.helpers import class_folders, fingerprint, npz, picture, save


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("AVALANCHE_ISOLATION_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "v2"


@pytest.fixture
def photos(tmp_path):
    return class_folders(tmp_path / "photos")


@pytest.fixture
def decodes(monkeypatch):
    """Build a benchmark, and return the number of images that it decoded."""
    calls, original = [], cache.to_pixels
    monkeypatch.setattr(cache, "to_pixels", lambda *a: calls.append(1) or original(*a))

    def count(source, **options):
        calls.clear()
        heterogeneous_benchmark([source], **options)
        return len(calls)

    return count


def test_only_options_that_change_pixels_decode_again(photos, decodes):
    assert decodes(photos) == 15
    assert decodes(photos, seed=1, train_limit=6, splits=3, augment=True) == 0
    assert decodes(photos, image_size=16) == decodes(photos, channels=1) == 15
    assert decodes(photos, classes=["cat", "dog"]) == 10


def test_a_changed_source_is_decoded_again(tmp_path, photos, decodes):
    before = fingerprint(heterogeneous_benchmark([photos]))
    path = photos / "cat" / "0.png"
    old = path.stat()
    save(picture((1, 2, 3)), path)
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))  # As `cp -p` leaves it.
    assert fingerprint(heterogeneous_benchmark([photos])) != before
    path.unlink()
    assert decodes(photos) == 14
    assert [decodes(npz(tmp_path / "a.npz", sizes=[n])) for n in (3, 4)] == [6, 8]


@pytest.mark.parametrize("pattern", ["*.u8", "*.json"])
def test_a_damaged_cache_is_rebuilt(photos, folder, pattern):
    before = fingerprint(heterogeneous_benchmark([photos]))
    (path,) = folder.glob(pattern)
    os.truncate(path, 20)
    assert fingerprint(heterogeneous_benchmark([photos])) == before


def test_a_zeroed_cache_is_rebuilt(photos, folder):
    before = fingerprint(heterogeneous_benchmark([photos]))
    (path,) = folder.glob("*.u8")
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert fingerprint(heterogeneous_benchmark([photos])) == before


def test_a_failure_is_tried_again(photos, decodes, monkeypatch):
    original = cache.to_pixels

    def without_a_decoder(image, *options):
        return original(None if image.name == "0.png" else image, *options)

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="skipped 3"):
        patch.setattr(cache, "to_pixels", without_a_decoder)
        assert [decodes(photos, skip_unreadable=True) for _ in range(2)] == [15, 3]
    source = heterogeneous_benchmark([photos]).info.sources[0]
    assert (source.train + source.test, source.skipped) == (15, ())


def test_a_source_too_large_for_the_disk_is_refused_undecoded():
    class Endless:
        def __len__(self):
            return 10**15

        def __getitem__(self, row):
            raise AssertionError

    with pytest.raises(IsolationError, match=r"GB are needed.*lower image_size"):
        heterogeneous_benchmark([Endless()])


def test_an_interruption_leaves_no_file(tmp_path, folder, monkeypatch):
    remaining, original = list(range(40)), cache.to_pixels

    def interrupted(*arguments):
        if not remaining.pop():
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(cache, "to_pixels", interrupted)
    with pytest.raises(KeyboardInterrupt):
        heterogeneous_benchmark([npz(tmp_path / "a.npz", sizes=[99])])
    assert list(folder.iterdir()) == []


def test_an_unwritable_cache_names_the_setting(photos, folder):
    folder.parent.touch()
    with pytest.raises(IsolationError, match="set AVALANCHE_ISOLATION_CACHE"):
        heterogeneous_benchmark([photos])


def test_a_terminal_gets_a_progress_bar(tmp_path, monkeypatch, capsys):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    heterogeneous_benchmark([class_folders(tmp_path / "[bold]x")])
    assert "Decoding [bold]x" in capsys.readouterr().err


def test_pixels_are_neither_held_in_memory_nor_pickled(tmp_path):
    images = np.zeros((600, 128, 128, 3), np.uint8)  # 29 MB
    path = npz(
        tmp_path / "a.npz", sizes=[600], x_train=images, x_test=None, y_test=None
    )
    tracemalloc.start()
    try:
        benchmark = heterogeneous_benchmark([path], image_size=128)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < images.nbytes / 3
    assert len(pickle.dumps(benchmark)) < 100_000


def test_the_format_of_version_2(tmp_path, folder):
    images = np.arange(16, dtype=np.uint8).reshape(4, 2, 2)
    np.savez(tmp_path / "a.npz", x_train=images, y_train=[7, 7, 5, 5])
    heterogeneous_benchmark([tmp_path / "a.npz"], image_size=2, channels=1)
    (index,) = folder.glob("*.json")
    name = "be45cb2605bf36bebde684841a28f0fd43c69850a3dce5fedba69928ee3a8991.u8"
    assert json.loads(index.read_text()) == {
        "file": name,
        "shape": [4, 1, 2, 2],
        "classes": ["7", "5"],
        "labels": [0, 0, 1, 1],
        "aspects": [1.0, 1.0, 1.0, 1.0],
        "unreadable": {},
        "peak": 0,
        "more_frames": [],
    }
    assert (folder / name).read_bytes() == bytes(range(16))
