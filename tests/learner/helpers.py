"""Small sources, and ways to compare model folders."""

from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from avalanche_isolation import Learner
from avalanche_isolation.learner.folder.model_folder import ModelFolder
from avalanche_isolation.learner.learn import training

SAMPLES = Path(__file__).with_name("samples")
WORDS = [f"w{i}" for i in range(120)]
COLOURS = {
    "red": (200, 40, 40),
    "orange": (220, 130, 30),
    "pink": (230, 120, 160),
    "blue": (40, 40, 200),
    "teal": (30, 150, 160),
    "green": (40, 190, 60),
}


def photos(folder, classes, count=12, seed=0):
    """Noisy patches of colour. ``classes`` names colours, or maps names to them."""
    random = np.random.RandomState(seed)
    for name in classes:
        colour = COLOURS[classes[name] if isinstance(classes, dict) else name]
        (folder / name).mkdir(parents=True)
        for index in range(count):
            pixels = random.normal(colour, 20, (16, 16, 3)).clip(0, 255).astype("u1")
            Image.fromarray(pixels).save(folder / name / f"{index:02}.png")
    return folder


def digits(path, rows=slice(0, 400), classes=(0, 1, 2, 3)):
    """A task that a head alone cannot solve on a tiny random base."""
    x, y = (part[rows] for part in load_digits(return_X_y=True))
    x, y = (
        (x.reshape(-1, 8, 8) * 15).astype("u1")[np.isin(y, classes)],
        y[np.isin(y, classes)],
    )
    for index, (image, label) in enumerate(zip(x, y, strict=True)):
        (path / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path / str(label) / f"{index:03}.png")
    return path


def wordy_bert(folder):
    """A random BERT that is wide enough to tell topics of :data:`WORDS` apart."""
    library = pytest.importorskip("transformers")
    folder.mkdir()
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    (folder / "vocab.txt").write_text("\n".join(vocabulary))
    tokenizer = library.BertTokenizerFast.from_pretrained(folder, model_max_length=32)
    tokenizer.save_pretrained(folder)
    library.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_attention_heads": 1}
    config = library.BertConfig(
        vocab_size=len(vocabulary), num_hidden_layers=1, **sizes
    )
    library.BertModel(config).save_pretrained(folder)
    return folder


def learner(folder):
    return Learner(folder, device="cpu")


def learn_by_hiding(folder, source):
    """Keep a large mask, though on a random base it gains nothing."""
    with (
        mock.patch.object(training, "Graft", partial(training.Graft, budget=0.3)),
        mock.patch("avalanche_isolation.reuse.grafting._MARGIN", -9),
    ):
        learner(folder).learn(source, epochs=3)


def manifest(folder):
    return ModelFolder(folder).manifest()


def task_file(folder, task):
    (name,) = manifest(folder).task_files(task)
    return Path(folder, name)


def answers(folder, inputs, **options):
    return learner(folder).predict(inputs, **options)


def files(folder):
    """The names of all that a model folder holds, but its lock."""
    found = (path for path in Path(folder).rglob("*") if path.name != ".lock")
    return sorted(path.relative_to(folder).as_posix() for path in found)


def accuracy(predictions):
    """The share of images that get the name of their folder."""
    return np.mean([Path(p.input).parent.name == p.label for p in predictions])
