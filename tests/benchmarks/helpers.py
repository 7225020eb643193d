import hashlib

import numpy as np
import torch
from PIL import Image

from avalanche_isolation.benchmarks.loading import batch_loader

COLOURS = {"cat": (200, 30, 30), "dog": (30, 200, 30), "émeu noir": (30, 30, 200)}


def tensors(dataset):
    """All of a dataset's inputs, labels and task labels, in order."""
    return next(iter(batch_loader(dataset, batch_size=len(dataset), shuffle=False)))


def as_bytes(inputs, mean=0.5, std=0.5):
    return torch.round((inputs * std + mean) * 255).to(torch.uint8)


def fingerprint(benchmark):
    """A hash of every pixel, label and task label of a benchmark, in order."""
    found = hashlib.sha256()
    scale = {key: benchmark.info.preprocessing[key] for key in ("mean", "std")}
    for stream in benchmark.streams.values():
        for experience in stream:
            x, y, t = tensors(experience.dataset.eval())
            for part in (as_bytes(x, **scale), y, t):
                found.update(part.numpy().tobytes())
    return found.hexdigest()[:16]


def named_colours(benchmark, stream="train", position=0):
    """The mean colour of each class, by the name that the benchmark gives it."""
    x, y, _ = tensors(benchmark.streams[stream][position].dataset.eval())
    names = benchmark.info.class_names[position]
    return {
        names[label]: as_bytes(x[y == label]).float().mean((0, 2, 3)).tolist()
        for label in y.unique().tolist()
    }


def picture(colour, index=0, size=(8, 8)):
    """A flat colour with one pixel that tells the images of a class apart."""
    image = Image.new("RGB", size, colour)
    image.putpixel((0, 0), (index % 256, *colour[1:]))
    return image


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def class_folders(root, count=5, names=tuple(COLOURS), start=0):
    for name in names:
        for index in range(start, start + count):
            save(picture(COLOURS[name], index), root / name / f"{index}.png")
    return root


def arrays(sizes=(12, 12, 12), seed=0):
    """Random 8x8 colour images, with ``sizes[i]`` of class i."""
    labels = np.repeat(np.arange(len(sizes)), sizes)
    random = np.random.RandomState(seed)
    return random.randint(256, size=(len(labels), 8, 8, 3), dtype=np.uint8), labels


def npz(path, sizes=(12, 12, 12), **changes):
    (x_train, y_train), (x_test, y_test) = arrays(sizes), arrays(sizes, seed=1)
    content = {"x_train": x_train, "y_train": y_train}
    content |= {"x_test": x_test, "y_test": y_test, **changes}
    np.savez(path, **{k: v for k, v in content.items() if v is not None})
    return path
