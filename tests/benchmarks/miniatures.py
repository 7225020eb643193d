"""Writers of each public dataset's on-disk format, as torchvision's readers parse it.

Every image is flat, with the grey level ``20 * label``.
"""

import bz2
import hashlib
import json
import pickle

import numpy as np
from PIL import Image
from scipy.io import savemat
from torchvision import datasets

from tests.benchmarks.helpers import save

LABELS = {"train": np.arange(20) % 10, "test": np.arange(10)}


def flat(labels, *shape):
    return np.stack([np.full(shape, 20 * label, np.uint8) for label in labels])


def picture(label):
    return Image.fromarray(flat([label], 12, 12, 3)[0])


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def idx(array):
    kind = 0x08 if array.dtype == np.uint8 else 0x0C
    header = bytes([0, 0, kind, array.ndim]) + np.array(array.shape, ">i4").tobytes()
    return header + array.tobytes()


def mnist(root, patch, folder="MNIST"):
    for prefix, labels in zip(("train", "t10k"), LABELS.values(), strict=True):
        raw = root / folder / "raw"
        write(raw / f"{prefix}-images-idx3-ubyte", idx(flat(labels, 28, 28)))
        write(raw / f"{prefix}-labels-idx1-ubyte", idx(labels.astype(np.uint8)))


def qmnist(root, patch):
    for part, labels in LABELS.items():
        columns = np.full((len(labels), 8), 77, ">i4")
        columns[:, 0] = labels
        raw = root / "QMNIST" / "raw"
        write(raw / f"qmnist-{part}-images-idx3-ubyte", idx(flat(labels, 28, 28)))
        write(raw / f"qmnist-{part}-labels-idx2-int", idx(columns))


def usps(root, patch):
    for name, labels in zip(("usps.bz2", "usps.t.bz2"), LABELS.values(), strict=True):
        lines = [  # LIBSVM's format: labels from 1, and pixels from -1 to 1.
            f"{y + 1} " + " ".join(f"{i}:{y * 40 / 255 - 1:f}" for i in range(1, 257))
            for y in labels
        ]
        write(root / name, bz2.compress("\n".join(lines).encode()))


def svhn(root, patch):
    for part, labels in LABELS.items():
        url, name, _ = datasets.SVHN.split_list[part]
        images = flat(labels, 32, 32, 3).transpose(1, 2, 3, 0)
        savemat(root / name, {"X": images, "y": np.where(labels, labels, 10)[:, None]})
        patch.setitem(datasets.SVHN.split_list, part, [url, name, md5(root / name)])


def cifar(root, patch, dataset=datasets.CIFAR10, key="labels"):
    folder = root / dataset.base_folder
    for part, labels in LABELS.items():
        files = [name for name, _ in getattr(dataset, f"{part}_list")]
        listing = []
        for name, own in zip(files, np.array_split(labels, len(files)), strict=True):
            batch = pickle.dumps({"data": flat(own, 3072), key: own.tolist()})
            listing.append([name, md5(write(folder / name, batch))])
        patch.setattr(dataset, f"{part}_list", listing)
    names = pickle.dumps({dataset.meta["key"]: list("abcdefghij")})
    meta = write(folder / dataset.meta["filename"], names)
    patch.setitem(dataset.meta, "md5", md5(meta))


def food101(root, patch):
    for part, labels in LABELS.items():
        listing = {}
        for row, label in enumerate(labels):
            name = f"dish_{label}/{part}{row}"
            save(picture(label), root / "food-101" / "images" / f"{name}.jpg")
            listing.setdefault(f"dish_{label}", []).append(name)
        write(root / "food-101" / "meta" / f"{part}.json", json.dumps(listing).encode())


def tiny_imagenet(root, patch, val="images"):
    folder = root / "tiny-imagenet-200"
    for row, y in enumerate(LABELS["train"]):
        save(picture(y), folder / "train" / f"n{y}" / "images" / f"n{y}_{row}.JPEG")
        write(folder / "train" / f"n{y}" / f"n{y}_boxes.txt", b"")
    for y in LABELS["test"]:
        save(picture(y), folder / "val" / val.format(f"n{y}") / f"val_{9 - y}.JPEG")
    lines = [f"val_{9 - y}.JPEG\tn{y}\t0\t1\t52\t48\n" for y in LABELS["test"]]
    write(folder / "val" / "val_annotations.txt", "".join(lines).encode())


def domainnet(root, patch, domain="clipart", classes=tuple("abcdefghij")):
    for part, labels in LABELS.items():
        lines = []
        for row, y in enumerate(labels):
            name = f"{domain}/{classes[y]}/{domain}_{y + 1:03}_{part}{row}.jpg"
            save(picture(y), root / "domainnet" / name)
            lines.append(f"{name} {y}\n")
        write(root / "domainnet" / f"{domain}_{part}.txt", "".join(lines).encode())


def pacs(root, patch, domain="photo"):
    for row, y in enumerate(np.concatenate(list(LABELS.values()))):
        save(picture(y), root / "PACS" / domain / f"kind_{y}" / f"pic_{row}.jpg")
