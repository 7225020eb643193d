"""The public datasets that a name stands for: their files, and where to get them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torchvision import datasets as vision

from ..._errors import IsolationError, refusal
from . import public_layouts
from .downloads import download_checked, fetch
from .folders import read_folder
from .source import Source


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
            fetch(known.download, root, known.paths)
        except Exception as error:  # The network, the disk, a checksum or an archive.
            raise refusal(
                name, f"the download failed ({_brief(error)})", by_hand
            ) from error
    try:
        return known.read(name, root)
    except IsolationError:
        raise
    except Exception as error:  # torchvision's readers raise many types.
        reason = f"its files cannot be read ({_brief(error)})"
        raise refusal(
            name, reason, f"move the faulty ones away, then {by_hand}"
        ) from error


def _brief(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def _torchvision(dataset: Any, origin: str, *paths: str) -> Known:
    def make(root: Path, part: str, download: bool = False) -> Any:
        if dataset is vision.SVHN:
            return dataset(root, split=part, download=download)
        return dataset(root, train=part == "train", download=download)

    return Known(
        partial(public_layouts.read_torchvision, make=make, paths=paths),
        paths,
        origin,
        lambda root: [make(root, part, download=True) for part in ("train", "test")],
    )


def _mnist_like(dataset: Any) -> Known:
    folder = f"{dataset.__name__}/raw"
    paths = [f"{folder}/{file.removesuffix('.gz')}" for file, _ in dataset.resources]
    return _torchvision(dataset, f"{dataset.mirrors[0]} (unpacked)", *paths)


def _two_files(dataset: Any) -> Known:
    urls, files, _ = zip(
        dataset.split_list["train"], dataset.split_list["test"], strict=True
    )
    return _torchvision(dataset, " and ".join(urls), *files)


def _cifar(dataset: Any) -> Known:
    return _torchvision(dataset, f"{dataset.url} (unpacked)", dataset.base_folder)


def _qmnist() -> Known:
    resources = vision.QMNIST.resources
    urls = [url for part in ("train", "test") for url, _ in resources[part]]
    paths = [f"QMNIST/raw/{Path(url).stem}" for url in urls]
    origin = f"{urls[0].rpartition('/')[0]}/ (unpacked)"
    return _torchvision(vision.QMNIST, origin, *paths)


def _domainnet(domain: str, archive: str, *checksums: str) -> Known:
    site = "http://csr.bu.edu/ftp/visda/2019/multi-source"
    lists = [f"{domain}_train.txt", f"{domain}_test.txt"]
    urls = [f"{site}/{archive}", *(f"{site}/domainnet/txt/{name}" for name in lists)]
    files = dict(zip(urls, checksums, strict=True))
    return Known(
        public_layouts.read_domainnet,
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
        public_layouts.read_food101,
        ("food-101",),
        "http://data.vision.ee.ethz.ch/cvl/food-101.tar.gz (unpacked)",
        partial(vision.Food101, download=True),
    ),
    "tiny_imagenet": Known(
        public_layouts.read_tiny_imagenet,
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
