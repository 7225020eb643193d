"""The public datasets that a name stands for: their files, and where to get them."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from torchvision import datasets as vision

from ..._errors import IsolationError, refusal
from ..._files import file_hash, staging_folder
from ...subnets.objectives import Classification
from .folders import file_source, read_folder, stamp
from .listing import list_folder
from .source import Source
from .torch_datasets import read_datasets

_PARTS = ("train", "test")
_MD5_DIGITS = 32


@dataclass(frozen=True)
class Known:
    """A public dataset.

    :param paths: The files and folders that it needs, below ``data_root``.
    :param origin: Where a person gets them.
    :param download: Writes ``paths`` below the folder given, checksums verified.
    """

    read: Callable[[str, Path], Source]
    paths: tuple[str, ...]
    origin: str
    download: Callable[[Path], object] | None = None


def read_known(name: str, root: Path, download: bool) -> Source:
    """Read one of :data:`KNOWN`, after fetching it if needed and allowed."""
    known = KNOWN[name]
    place = root.absolute()
    by_hand = f"get it from {known.origin} and put {', '.join(known.paths)} in {place}"
    if missing := [path for path in known.paths if not (root / path).exists()]:
        if not (download and known.download):
            reason = f"{place} has neither {name}.npz nor {missing[0]}"
            offer = "pass download=True, " if known.download else ""
            raise refusal(name, reason, f"check data_root, {offer}or {by_hand}")
        try:
            _fetch(known.download, root, missing)
        except Exception as error:  # The network, the disk, a checksum or an archive.
            reason = f"the download failed ({_brief(error)})"
            raise refusal(name, reason, by_hand) from error
    try:
        return known.read(name, root)
    except IsolationError:
        raise
    except Exception as error:  # torchvision's readers raise many types.
        reason = f"its files cannot be read ({_brief(error)})"
        remedy = f"move the faulty ones away, then {by_hand}"
        raise refusal(name, reason, remedy) from error


def _brief(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def _fetch(download: Callable[[Path], object], root: Path, paths: list[str]) -> None:
    """Download into a hidden folder, then move in the ``paths`` that ``root`` lacks."""
    with staging_folder(root) as stage:
        download(stage)
        for path in paths:
            if not (root / path).exists():
                (root / path).parent.mkdir(parents=True, exist_ok=True)
                (stage / path).rename(root / path)


def download_checked(files: dict[str, str], folder: Path) -> None:
    """Download ``{url: MD5 or SHA-256}``, and unpack each ZIP file once it matches."""
    for url, expected in files.items():
        path = folder / url.rpartition("/")[2]
        vision.utils.download_url(url, folder, path.name)
        algorithm = "md5" if len(expected) == _MD5_DIGITS else "sha256"
        if file_hash(path, algorithm) != expected:
            raise ValueError(f"{path.name} does not match its checksum")
        if path.suffix == ".zip":
            vision.utils.extract_archive(path, remove_finished=True)


def _read_food101(name: str, root: Path) -> Source:
    """Read the two lists in ``meta``, which map each class to its images."""
    folder = root / "food-101"
    lists = [json.loads((folder / f"meta/{p}.json").read_bytes()) for p in _PARTS]
    parts = [
        [(("images", *f"{x}.jpg".split("/")), y) for y in images for x in images[y]]
        for images in lists
    ]
    return file_source(name, folder, parts)


def _read_tiny_imagenet(name: str, root: Path) -> Source:
    """Test on ``val``, as it comes or sorted by class: ``test`` has no labels."""
    folder = root / "tiny-imagenet-200"
    files, train_notes = list_folder(folder / "train")
    train = [(("train", *f), f[0]) for f in files if len(f) > 1]
    classes = {label for _, label in train}
    files, test_notes = list_folder(folder / "val")
    test = [(("val", *f), part) for f in files for part in f[:-1] if part in classes]
    if len(test) < len(files):
        if test:
            raise ValueError("only some of val/ is sorted into class folders")
        rows = _rows(folder / "val" / "val_annotations.txt", "IMAGE CLASS ...")
        test = [(("val", "images", image), label) for image, label, *_ in rows]
    test.sort(key=lambda pair: pair[0][-1])  # The same order in either layout.
    return file_source(name, folder, [train, test], train_notes + test_notes)


def _read_domainnet(name: str, root: Path) -> Source:
    """Read a domain's two lists, whose lines are ``DOMAIN/CLASS/IMAGE LABEL``."""
    folder, domain = root / "domainnet", name.removeprefix("domainnet_")
    splits = []
    for part in _PARTS:
        listing = folder / f"{domain}_{part}.txt"
        rows = _rows(listing, "DOMAIN/CLASS/IMAGE LABEL")
        files = [PurePosixPath(" ".join(row[:-1])).parts for row in rows]
        if stray := [f for f in files if len(f) != 3 or f[0] != domain]:
            reason = f"lists {'/'.join(stray[0])}, not {domain}/CLASS/IMAGE"
            raise ValueError(f"{listing.name} {reason}")
        splits.append([(f, f[1]) for f in files])
    return file_source(name, folder, splits)


def _rows(path: Path, form: str) -> list[list[str]]:
    try:
        rows = [line.split() for line in path.read_text("utf-8-sig").splitlines()]
    except UnicodeError as error:
        raise ValueError(f"{path.name} is not saved as UTF-8") from error
    for number, row in enumerate(rows, 1):
        if len(row) == 1:
            raise ValueError(f"line {number} of {path.name} is not {form}")
    return [row for row in rows if row]


def _torchvision(dataset: Any, origin: str, *paths: str) -> Known:
    """A dataset that torchvision holds in memory."""

    def make(root: Path, part: str, download: bool = False) -> Any:
        if dataset is vision.SVHN:
            return dataset(root, split=part, download=download)
        return dataset(root, train=part == "train", download=download)

    def read(name: str, root: Path) -> Source:
        source = read_datasets(name, [make(root, p) for p in _PARTS], Classification())
        places = [root / path for path in paths]
        files = [
            f for p in places for f in (sorted(p.iterdir()) if p.is_dir() else [p])
        ]
        splits = [
            replace(split, stamp=stamp((file, part) for file in files))
            for split, part in zip(source.splits, _PARTS, strict=True)
        ]
        return replace(source, splits=splits, file=str(places[0]))

    return Known(
        read, paths, origin, lambda root: [make(root, p, True) for p in _PARTS]
    )


def _mnist_like(dataset: Any) -> Known:
    folder = f"{dataset.__name__}/raw"
    paths = [f"{folder}/{file.removesuffix('.gz')}" for file, _ in dataset.resources]
    return _torchvision(dataset, f"{dataset.mirrors[0]} (unpacked)", *paths)


def _two_files(dataset: Any) -> Known:
    urls, files, _ = zip(*map(dataset.split_list.get, _PARTS), strict=True)
    return _torchvision(dataset, " and ".join(urls), *files)


def _cifar(dataset: Any) -> Known:
    return _torchvision(dataset, f"{dataset.url} (unpacked)", dataset.base_folder)


def _qmnist() -> Known:
    resources = vision.QMNIST.resources
    urls = [url for part in _PARTS for url, _ in resources[part]]
    paths = [f"QMNIST/raw/{Path(url).stem}" for url in urls]
    origin = f"{urls[0].rpartition('/')[0]}/ (unpacked)"
    return _torchvision(vision.QMNIST, origin, *paths)


def _domainnet(domain: str, archive: str, *checksums: str) -> Known:
    site = "http://csr.bu.edu/ftp/visda/2019/multi-source"
    lists = [f"{domain}_train.txt", f"{domain}_test.txt"]
    urls = [f"{site}/{archive}", *(f"{site}/domainnet/txt/{name}" for name in lists)]
    files = dict(zip(urls, checksums, strict=True))
    return Known(
        _read_domainnet,
        tuple(f"domainnet/{path}" for path in (domain, *lists)),
        f"{urls[0]} (unpacked), {urls[1]} and {urls[2]}",
        lambda root: download_checked(files, root / "domainnet"),
    )


def _pacs(domain: str) -> Known:
    return Known(
        lambda name, root: read_folder(name, root / "PACS" / domain),
        (f"PACS/{domain}",),
        "https://dali-dl.github.io/project_iccv2017.html (rename its kfold folder)",
    )


_TINY_IMAGENET = "http://cs231n.stanford.edu/tiny-imagenet-200.zip"

KNOWN: dict[str, Known] = {
    "mnist": _mnist_like(vision.MNIST),
    "qmnist": _qmnist(),
    "fashion_mnist": _mnist_like(vision.FashionMNIST),
    "kmnist": _mnist_like(vision.KMNIST),
    "usps": _two_files(vision.USPS),
    "svhn": _two_files(vision.SVHN),
    "cifar10": _cifar(vision.CIFAR10),
    "cifar100": _cifar(vision.CIFAR100),
    "food101": Known(
        _read_food101,
        ("food-101",),
        "http://data.vision.ee.ethz.ch/cvl/food-101.tar.gz (unpacked)",
        partial(vision.Food101, download=True),
    ),
    "tiny_imagenet": Known(
        _read_tiny_imagenet,
        ("tiny-imagenet-200",),
        f"{_TINY_IMAGENET} (unpacked)",
        # The checksum is the one in Avalanche's own reader.
        partial(download_checked, {_TINY_IMAGENET: "90528d7ca1a48142e341f4ef8d21d0de"}),
    ),
    **{f"pacs_{d}": _pacs(d) for d in ("photo", "art_painting", "cartoon", "sketch")},
    # The checksums of the images and the two lists are those of TensorFlow Datasets.
    "domainnet_clipart": _domainnet(
        "clipart",
        "groundtruth/clipart.zip",
        "f8f248a3e8bbc9868c523ae24e6601b4c2ad102afc60c0efeb4f3255df22354d",
        "affdadf5f95a7583e6b98030a3d35007e2613ee4dd942393c5a705ec2b429312",
        "62c8e36aaba1c41ad9e249099739707220a44c08f167b37ef420f34a31628a6b",
    ),
    "domainnet_infograph": _domainnet(
        "infograph",
        "infograph.zip",
        "891e14f476317e97b6f06d6498c11d0a5b8d0c8b57210765ed9beb072da611fa",
        "36b44cbd41a2915e0dc73b4f4be8862a6f3c220f93c8d63fb2439beeae3aefda",
        "413cfa54ac92e7e6b242f4f09fbd9c8ace85c4deaf3cb6c81ff6b68264460136",
    ),
    "domainnet_painting": _domainnet(
        "painting",
        "groundtruth/painting.zip",
        "fa47e6d405503ea0286cabd767f176bd30e988b63ddd7b9db16cf030c9770015",
        "f1da38d50a702fddf1329f85bc607d7a2abcae7e6aec75e1fd49cc1bd340d47b",
        "11472b13b5188e09f06918b12eebb660588c97a20e43e268d9b02e3e37eb8f97",
    ),
    "domainnet_quickdraw": _domainnet(
        "quickdraw",
        "quickdraw.zip",
        "9f37df2a8c3733703dbb35ad9964202a65f675ca30137756457537536b485d84",
        "3a5edd3bc215772010eebc87f158707703dd7e48091d13b816af81326a9d1c0f",
        "2a00a60650a453c65c356da748fec54084a197272137c440e7d52d08947357bf",
    ),
    "domainnet_real": _domainnet(
        "real",
        "real.zip",
        "d7fe010b430c5b510f85d657d38c4a1924822695fabea4fef57bd00dba251d63",
        "19d483256d24aef19e581b65eda8333fd918aef3eb733fe499ff384120e3a289",
        "2b3f75bcde309aeb5931292084b2162e936b5f189e3bb1ad716f0f74c460864c",
    ),
    "domainnet_sketch": _domainnet(
        "sketch",
        "sketch.zip",
        "23a7dbae7016b343e934399beaa8a68728fb5e570ebe2c71df9b75cf91c499fc",
        "72f4bc6afa5702a1ccba800d0053c1427de87439dfaf246dbc9a2e71abfec54f",
        "3fb48fca18c507c4321f007c3f62b308ec232ff6928cbfe2af64e76ec366e840",
    ),
}
