"""Sizes, the user's transforms, reading on demand, and preparing new inputs."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset
from torchvision.transforms import v2

from avalanche_isolation import IsolationError
from avalanche_isolation.benchmarks import (
    heterogeneous_benchmark,
    named_benchmark,
    options,
    prepare,
)
from avalanche_isolation.models import MLP, LeNet5, LightCNN
from tests.benchmarks import tiny_models
from tests.benchmarks.helpers import arrays, as_bytes, npz, save, tensors

# As version 0.1.0 stored it.
RELEASED = {"crop": "central square", "resize": "bicubic", "image_size": 8}
RELEASED |= {"channels": 1, "mean": 0.5, "std": 0.5}
FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


@pytest.fixture
def photos(tmp_path):
    random = np.random.RandomState(0)
    for part in "train", "test":
        for index in range(6):
            pixels = random.randint(256, size=(70 + index, 90, 3), dtype=np.uint8)
            path = tmp_path / "photos" / part / "abc"[index % 3] / f"{index}.jpg"
            save(Image.fromarray(pixels), path)
    return tmp_path / "photos"


def inputs(benchmark, stream="test"):
    return tensors(benchmark.streams[stream][0].dataset)[0]


def as_set(batch):
    return sorted(image.numpy().tobytes() for image in batch)


@pytest.mark.parametrize(
    "chosen",
    [
        {"image_size": 8, "channels": 1},
        {"image_size": (6, 10)},
        {"eval_transform": v2.RandomHorizontalFlip(1), "image_size": 8},
        {"eval_transform": v2.Compose([v2.CenterCrop((5, 7)), *FLOATS])},
    ],
)
def test_a_new_file_is_prepared_as_the_test_set_was(chosen, photos):
    benchmark = heterogeneous_benchmark([photos], **chosen)
    stored = benchmark.info.to_dict()["preprocessing"]
    files = [str(file) for file in photos.glob("test/*/*")]
    batch = prepare(files, stored, transform=chosen.get("eval_transform"))
    assert batch.shape[1:] == benchmark.info.input_shape
    assert as_set(batch) == as_set(inputs(benchmark))
    if "eval_transform" in chosen:
        with pytest.raises(IsolationError, match="pass it as transform="):
            prepare(files, stored)
    elif "channels" in chosen:
        assert stored == RELEASED | {"max_aspect": 1.6}


def test_a_wide_size_keeps_the_centre_of_a_tall_image():
    rows = np.repeat(np.arange(0, 240, 20, dtype=np.uint8)[:, None], 4, 1)
    batch = prepare(Image.fromarray(rows), RELEASED | {"image_size": [2, 4]})
    assert as_bytes(batch)[0, 0].tolist() == [[100] * 4, [120] * 4]


def test_deep_images_keep_their_sources_scale(tmp_path):
    x = np.arange(8, dtype=np.uint16)[:, None, None] * np.full((4, 4), 500, np.uint16)
    np.savez(tmp_path / "scans.npz", x_train=x, y_train=np.arange(8) % 2)
    with pytest.warns(UserWarning, match="4095 is read as white"):
        benchmark = heterogeneous_benchmark([tmp_path / "scans.npz"])
    assert as_bytes(prepare(x[1], benchmark.info.preprocessing)).unique() == 500 >> 4


def test_what_cannot_be_prepared_is_named(tmp_path):
    (tmp_path / "a.jpg").write_text("no image")
    with pytest.raises(IsolationError, match=r"a\.jpg: it cannot be read"):
        prepare([tmp_path / "a.jpg"], RELEASED)
    with pytest.raises(IsolationError, match="neither images nor texts"):
        prepare(tmp_path / "a.jpg", {})

    def lengths(texts):
        return {"input_ids": torch.tensor([[len(text)] for text in texts])}

    table = tiny_models.table(tmp_path / "a.csv")
    stored = heterogeneous_benchmark([table], tokenizer=lengths).info.preprocessing
    assert prepare("ant ", stored, tokenizer=lengths)["input_ids"].tolist() == [[3]]
    with pytest.raises(IsolationError, match=r"used lengths.*pass it as tokenizer="):
        prepare("ant", stored)


@pytest.mark.parametrize("kind", ["folder", "npz", "dataset"])
def test_reading_on_demand_gives_the_cached_batches(kind, photos, tmp_path):
    (photos / "train" / "a" / "0-broken.jpg").write_text("no image")
    source, classes = photos, ["c", "a"]
    if kind != "folder":
        dataset = TensorDataset(*map(torch.from_numpy, arrays()))
        source = dataset if kind == "dataset" else npz(tmp_path / "a.npz")
        classes = [2, 0]
    chosen = {"image_size": (6, 10), "classes": classes, "skip_unreadable": True}
    batches = []
    for cache in True, False:
        benchmark = heterogeneous_benchmark(
            [source], cache=cache, augment="flip", **chosen
        )
        torch.manual_seed(0)
        batches.append(tensors(benchmark.train_stream[0].dataset))
    torch.testing.assert_close(*batches, rtol=0, atol=0)
    assert batches[0][0].shape[1:] == (3, 6, 10)
    rows = pickle.loads(pickle.dumps(benchmark.test_stream[0].dataset.direct))
    assert torch.equal(rows.batch([1])[0][0], inputs(benchmark)[1])


def test_a_large_source_is_not_cached_at_its_full_size(photos, tmp_path, monkeypatch):
    monkeypatch.setenv("AVALANCHE_ISOLATION_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(options, "_MOST_CACHED", 12 * 3 * 64 * 64 - 1)
    benchmark = heterogeneous_benchmark([photos], image_size=64)
    assert inputs(benchmark).shape == (6, 3, 64, 64)
    sizes = [file.stat().st_size for file in (tmp_path / "cache").rglob("*.u8")]
    assert sum(sizes) == 12 * 3 * 32 * 32
    (photos / "test" / "a" / "0.jpg").unlink()
    with pytest.raises(IsolationError, match=r"0\.jpg: it can no longer be read"):
        inputs(benchmark)


def test_a_training_transform_sees_whole_images_anew_and_only_in_training(photos):
    seen = []

    def noted(image):
        seen.append(image.size)
        return v2.RandomCrop(20)(image)

    state = torch.get_rng_state()
    benchmark = heterogeneous_benchmark([photos], train_transform=noted)
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(inputs(benchmark, "train"), inputs(benchmark, "train"))
    assert set(seen) == {(90, 70 + index) for index in range(6)}
    plain = heterogeneous_benchmark([photos])
    assert torch.equal(inputs(benchmark), inputs(plain))
    held_out = tensors(benchmark.train_stream[0].dataset.eval())[0]
    assert torch.equal(held_out, inputs(plain, "train"))


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({"train_transform": "flip"}, "train_transform: cannot be called"),
        ({"train_transform": len}, "fails on a PIL image"),
        ({"train_transform": v2.Compose(FLOATS)}, "give a matching eval_transform"),
        ({"eval_transform": v2.Compose(FLOATS)}, "resize or crop to one size"),
        ({"eval_transform": v2.Identity(), "cache": True}, "needs the original"),
        ({"cache": False, "objective": "segmentation"}, "masks are always"),
        ({"image_size": (8, 0)}, "image_size: 0 is out of range"),
        ({"image_size": (8, 8, 3)}, "image_size: .* is out of range"),
    ],
)
def test_bad_sizes_and_transforms_are_refused(chosen, message, photos):
    with pytest.raises(IsolationError, match=message):
        inputs(heterogeneous_benchmark([photos], **chosen))


@pytest.mark.parametrize("network", [LightCNN, LeNet5, MLP])
def test_the_networks_take_images_that_are_not_square(network):
    assert network(image_size=(16, 24))(torch.zeros(2, 3, 16, 24)).shape == (2, 10)


def test_relative_sources_are_also_found_in_the_data_root(photos, tmp_path):
    found = heterogeneous_benchmark(["photos/train"], data_root=tmp_path)
    assert found.info.sources[0].file == str(photos / "train")


def test_rotated_mnist_turns_the_same_images_by_fixed_angles(tmp_path):
    npz(tmp_path / "mnist.npz")
    benchmark = named_benchmark("rotated-mnist", data_root=tmp_path, image_size=8)
    assert benchmark.info.names == tuple(
        f"mnist turned by {angle}" for angle in (0, 45, 90, 135)
    )
    plain, _, upright, _ = (tensors(e.dataset) for e in benchmark.test_stream)
    assert torch.equal(upright[0], plain[0].rot90(1, (2, 3)))
    assert torch.equal(upright[1], plain[1]) and not upright[2].any()
    three = named_benchmark("rotated-mnist", data_root=tmp_path, n_experiences=3)
    assert three.info.names[-1] == "mnist turned by 120"


@pytest.mark.parametrize(
    ("name", "file", "count"),
    [
        ("split-cifar10", "cifar10", 5),
        ("split-cifar100", "cifar100", 10),
        ("split-tiny-imagenet", "tiny_imagenet", 10),
    ],
)
def test_a_split_stream_shares_out_its_classes(name, file, count, tmp_path):
    npz(tmp_path / f"{file}.npz", sizes=(2,) * 20)
    for length in None, 4:
        stream = named_benchmark(name, data_root=tmp_path, n_experiences=length)
        last = stream.train_stream[-1]
        assert last.task_label == 0
        expected = range(20 - 20 // (length or count), 20)
        assert last.classes_in_this_experience == list(expected)
