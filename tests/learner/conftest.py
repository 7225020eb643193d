import shutil
from types import SimpleNamespace

import pytest

from tests.benchmarks import tiny_models
from tests.learner import helpers as h


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """Sources, tiny backbones and model folders, which no test may change."""
    root = tmp_path_factory.mktemp("learner")
    made = SimpleNamespace(
        base=tiny_models.timm_model(root / "tiny-vit"),
        warm=h.photos(root / "warm", ["red", "orange"]),
        cold=h.photos(root / "cold", ["blue", "teal"]),
        more=h.photos(root / "more", ["orange", "pink"], seed=1),
        zoo=root / "zoo",
    )
    made.inputs = [made.warm, made.cold, made.more]
    h.learner(made.zoo).learn(made.warm, made.cold, backbone=made.base, jobs=1)
    return made


@pytest.fixture
def zoo(made, tmp_path):
    """A copy of the folder with the tasks ``warm`` and ``cold``."""
    return shutil.copytree(made.zoo, tmp_path / "zoo")


@pytest.fixture(scope="session")
def rich(made):
    """A folder in which one task hides weights, and one has grown."""
    folder = shutil.copytree(made.zoo, made.zoo.with_name("rich"))
    source = h.digits(made.zoo.with_name("digits"))
    h.learn_by_hiding(folder, source)
    h.learner(folder).learn(made.more, task="warm")
    return SimpleNamespace(folder=folder, digits=source, inputs=[*made.inputs, source])


@pytest.fixture(scope="session")
def scratch(made):
    """The same two tasks in one of our networks."""
    folder = made.zoo.with_name("scratch")
    options = {"backbone": "cnn8", "image_size": 8, "epochs": 25}
    h.learner(folder).learn(made.warm, made.cold, **options)
    return folder


@pytest.fixture(scope="session")
def desk(made):
    """A folder for text, with the tasks ``insects`` and ``pets``."""
    root = made.zoo.parent
    desk = SimpleNamespace(
        base=tiny_models.bert(root / "tiny-bert"),
        insects=tiny_models.table(root / "insects.csv", ["ant", "bee"]),
        pets=tiny_models.table(root / "pets.csv", ["cat", "dog"]),
        folder=root / "desk",
    )
    h.learner(desk.folder).learn(desk.insects, desk.pets, backbone=desk.base, jobs=1)
    return desk
