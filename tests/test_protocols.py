"""Each protocol at a paper's scale runs, on miniatures of the public datasets."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from avalanche_isolation.benchmarks.catalog import STREAMS
from avalanche_isolation.cli import request
from avalanche_isolation.experiments import load_runs
from avalanche_isolation.experiments.protocol.parsing import (
    parse_protocol,
    read_document,
)
from benchmarks.protocols import vit_in21k
from tests.benchmarks import miniatures
from tests.experiments.helpers import run

PROTOCOLS = sorted(Path(__file__).parents[1].glob("benchmarks/protocols/papers/*.toml"))
FULL = [path for path in PROTOCOLS if not path.stem.endswith("-small")]


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    for folder in "MNIST", "FashionMNIST", "KMNIST":
        miniatures.mnist(tmp_path, monkeypatch, folder)
    for name in "qmnist", "svhn", "cifar", "food101", "tiny_imagenet":
        getattr(miniatures, name)(tmp_path, monkeypatch)
    for domain in "sketch", "quickdraw", "clipart":
        miniatures.domainnet(tmp_path, None, domain, STREAMS["domainnet"].classes)
    for food in "bread", "apple":
        miniatures.pacs(tmp_path, None, food)
        (tmp_path / "PACS" / food).rename(tmp_path / food)
    return tmp_path


def shrunk(entry):
    """An entry with a narrow network, and one value for each of its choices."""
    entry = {"name": entry} if isinstance(entry, str) else dict(entry)
    for grid in entry.keys() & {"sweep", "tune"}:
        entry[grid] = {key: values[-1:] for key, values in entry[grid].items()}
    if entry["name"] in ("cnn", "resnet18"):
        entry["width"] = 2
    if "variant" in entry:  # Two steps of AdaptCL must leave the next domain weights.
        entry["alpha"] = 1
        entry.get("sweep", {}).pop("alpha", None)
    return entry | {key: 1 for key in entry if key == "post_prune_epochs"}


@pytest.mark.slow
@pytest.mark.parametrize("path", FULL, ids=lambda path: path.stem)
def test_every_stream_network_and_method_runs(path, datasets, monkeypatch):
    document = read_document(path)
    parse_protocol(document, path.stem, path.parent)
    document.pop("reference", None)
    kinds = {kind: document[kind] for kind in ("streams", "models", "methods")}
    count = max(map(len, kinds.values()))
    for turn in range(count):
        one = {kind: [shrunk(es[turn % len(es)])] for kind, es in kinds.items()}
        if turn and path.stem.startswith("grapa"):  # Twenty tasks are slow in a ResNet.
            one["models"] = [{"name": "mlp", "width": 16}]
        small = document | one | {"epochs": 2, "seeds": [0], "matrix": "ends"}
        monkeypatch.setattr(request, "read_document", lambda _, small=small: small)
        done = run(datasets, "", "--data-root", datasets)
        assert done.status == 0, done.out + done.err
        (found,) = load_runs(datasets / "out", "study")
        assert None not in found.result.matrix[-1]


def test_each_has_a_small_twin_with_the_same_methods():
    def methods(path):
        protocol = parse_protocol(read_document(path), path.stem, path.parent)
        return {method.family for method in protocol.methods}

    assert len(PROTOCOLS) == 2 * len(FULL) > 0
    for path in FULL:
        assert methods(path) == methods(path.with_stem(f"{path.stem}-small"))


@pytest.mark.parametrize("name", ["cifar100", "cifar100-masks", "cifar100-vit"])
def test_cifar100_has_the_usual_class_order(name):
    path = Path(vit_in21k.__file__).with_name(f"{name}.toml")
    parse_protocol(document := read_document(path), name, path.parent)
    classes = document["streams"][0]["classes"]
    order = np.random.RandomState(1993).permutation(100)
    assert classes == [sorted(classes)[place] for place in order]


def test_the_vit_gets_bicubic_pixels_that_are_not_normalised(monkeypatch):
    small = vit_in21k.timm.models.VisionTransformer(
        num_classes=0, embed_dim=8, depth=1, num_heads=1
    )
    monkeypatch.setattr(vit_in21k.timm, "create_model", lambda *_, **__: small)
    seen = []
    small.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    image = np.random.RandomState(0).randint(256, size=(32, 32, 3), dtype=np.uint8)
    vit_in21k._Enlarging(2)(torch.tensor(image).permute(2, 0, 1)[None] / 127.5 - 1)
    expected = np.array(Image.fromarray(image).resize((224, 224), Image.BICUBIC)) / 255
    assert np.abs(seen[0][0].permute(1, 2, 0).float().numpy() - expected).max() < 0.01
