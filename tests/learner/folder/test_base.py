"""A base is fetched once and built once, and what ``learn`` wrote can be used."""

import json
import shutil
import socket
import threading

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from avalanche_isolation import IsolationError
from avalanche_isolation.benchmarks import heterogeneous_benchmark, prepare
from avalanche_isolation.models import Backbone
from avalanche_isolation.models.backbones.backbone import _open_published
from avalanche_isolation.models.backbones.text import _cached_tokenizer
from tests.benchmarks import tiny_models
from tests.experiments.helpers import command
from tests.learner import helpers as h
from tests.learner.hub import COMMIT, Hub

pytestmark = pytest.mark.slow
NAME = "someone/tiny"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The only Hub, with an empty cache. ``connections`` counts every attempt."""
    constants = pytest.importorskip("huggingface_hub.constants")
    hub, connect = Hub(), socket.socket.connect
    hub.connections = []

    def only_the_mock(self, address):
        hub.connections.append(address)
        assert address == hub.server_address
        connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", only_the_mock)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(
        constants.ENDPOINT, hub.url
    )
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    _open_published.cache_clear()
    _cached_tokenizer.cache_clear()
    yield hub
    _open_published.cache_clear()
    hub.stop()


def as_pickle(folder, name="pytorch_model.bin"):
    torch.save(load_file(folder / "model.safetensors"), folder / name)
    (folder / "model.safetensors").unlink()
    return folder


def with_dense(folder):
    modules = pytest.importorskip("sentence_transformers.models")
    return tiny_models.sentence_model(folder, modules.Dense(8, 6), modules.Normalize())


def task(kind, made, tmp_path):
    """A base, a source for it, and an input."""
    folder = tmp_path / "published"
    if kind in ("timm", "vit"):
        make = tiny_models.timm_model if kind == "timm" else tiny_models.vit
        return make(folder), made.warm, made.warm / "red" / "00.png"
    base = (
        with_dense(folder) if kind == "dense" else as_pickle(tiny_models.bert(folder))
    )
    return base, tiny_models.table(tmp_path / "a.csv"), "bee and"


@pytest.mark.parametrize(
    ("kind", "failure"),
    [("timm", 503), ("vit", "hangs up"), ("dense", "refuses"), ("bin", 503)],
)
def test_a_base_on_disk_causes_no_request(kind, failure, hub, made, tmp_path):
    hub.models[NAME], source, given = task(kind, made, tmp_path)
    (hub.models[NAME] / "code.py").write_text("raise SystemExit")
    h.learner(folder := tmp_path / "model").learn(source, backbone=NAME, epochs=1)
    rule = heterogeneous_benchmark([source], backbone=NAME).info.preprocessing
    expected = h.answers(folder, given)
    assert not any("code.py" in path for path in hub.asked)
    assert not any("conversion" in thread.name for thread in threading.enumerate())
    _open_published.cache_clear()
    hub.failure, hub.connections[:] = failure, []
    if failure == "refuses":
        hub.stop()

    assert h.answers(folder, given) == expected
    h.learner(folder).evaluate(source)
    h.learner(folder).export(tmp_path / "out")
    h.learner(folder).learn(source, task="b", epochs=1)
    h.learner(folder).learn(source, task="c", backbone=f"{NAME}@{COMMIT}", epochs=1)
    prepare(given, rule)
    assert hub.connections == []
    assert str(tmp_path) not in (tmp_path / "out" / "config.json").read_text()


def test_a_new_folder_starts_from_the_cache_when_the_hub_is_down(hub, made, tmp_path):
    hub.models[NAME], source, given = task("dense", made, tmp_path)
    h.learner(tmp_path / "a").learn(source, backbone=NAME, epochs=1)
    _open_published.cache_clear()
    hub.stop()
    h.learner(tmp_path / "b").learn(source, backbone=NAME, epochs=1)
    assert h.answers(tmp_path / "b", given) == h.answers(tmp_path / "a", given)


@pytest.mark.parametrize(
    ("kind", "file"),
    [
        ("timm", "model.safetensors"),
        ("dense", "2_Dense/model.safetensors"),
        ("dense", "tokenizer.json"),
        ("dense", "config.json"),
    ],
)
def test_the_remedy_mends_a_damaged_cache(kind, file, hub, made, tmp_path):
    hub.models[NAME], source, given = task(kind, made, tmp_path)
    h.learner(folder := tmp_path / "model").learn(source, backbone=NAME, epochs=1)
    expected, home = (
        h.answers(folder, given),
        tmp_path / "hub" / "models--someone--tiny",
    )
    damaged = home / "snapshots" / COMMIT / file
    damaged.chmod(0o644)
    damaged.write_bytes(damaged.read_bytes()[:-8] + b"damaged!")
    with pytest.raises(IsolationError, match="delete") as refused:
        h.answers(folder, given)
    assert (
        str(home) in str(refused.value)
        and "snapshots" not in refused.value.problems[0].remedy
    )
    shutil.rmtree(home)
    assert h.answers(folder, given) == expected


def test_no_kernel_is_fetched(hub, tmp_path):
    folder = tiny_models.bert(tmp_path / "base")
    config = json.loads((folder / "config.json").read_text())
    config["attn_implementation"] = "kernels-community/flash-attn"
    (folder / "config.json").write_text(json.dumps(config))
    for base in folder, tiny_models.vit(tmp_path / "vit"):
        network = Backbone.open(base).classifier(2).train()
        # On CUDA, a model that has this fetches kernels at each train() and eval().
        assert not any(getattr(m, "use_kernels", False) for m in network.modules())
    assert hub.connections == []


@pytest.mark.parametrize("kind", ["model.pth", "other.pth.tar", "dense"])
def test_the_copy_of_a_base_is_whole(kind, made, tmp_path):
    base, source, given = task(kind if kind == "dense" else "timm", made, tmp_path)
    if kind != "dense":
        as_pickle(base, kind)
    learner = h.learner(tmp_path / "model")
    (report,) = learner.learn(source, backbone=base, epochs=1)
    learner.learn(source, backbone=base, task="again", epochs=1)
    shutil.rmtree(base)
    assert h.answers(tmp_path / "model", given, task=report.task)[0].label in (
        "red",
        "bee",
    )


def test_a_folder_of_version_1_knows_the_base_that_it_was_copied_from(tmp_path):
    folder = shutil.copytree(h.SAMPLES / "v1" / "sentences", tmp_path / "model")
    base = shutil.copytree(folder / "base", tmp_path / "base")
    (base / "1_Pooling").mkdir(exist_ok=True)
    (base / "1_Pooling" / "config.json").write_text('{"pooling_mode": "mean"}')
    h.learner(folder).learn(tiny_models.table(tmp_path / "a.csv"), backbone=base)
    stored = json.loads((folder / "model.json").read_text())
    assert stored["preprocessing"] == {"max_length": 128}
    assert "pooling" not in stored["base"]["options"]


def test_learn_builds_its_backbone_once(made, tmp_path, monkeypatch):
    built, build = [], Backbone.build
    monkeypatch.setattr(Backbone, "build", lambda *a: built.append(a) or build(*a))
    learner = h.learner(tmp_path / "zoo")
    learner.learn(made.warm, made.more, task="warm", backbone=made.base, jobs=1)
    assert len(built) == 1
    learner.learn(made.cold)
    assert h.accuracy(learner.predict(made.inputs)) == 1
    assert len(built) == 1
    h.learner(tmp_path / "zoo").learn(made.cold, made.more, task="cold", jobs=1)
    assert len(built) == 2


def long_texts(path):
    """Only what follows the 130th token tells the classes apart."""
    rows = [
        f"{'and ' * (130 + extra)}{f'{word} ' * 60},{word}"
        for word in ("ant", "bee")
        for extra in range(10)
    ]
    path.write_text("\n".join(["text,label", *rows]))
    return path


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_text_is_read_up_to_the_models_own_limit(tmp_path):
    base, table = tiny_models.bert(tmp_path / "base"), long_texts(tmp_path / "a.csv")
    learner = h.learner(tmp_path / "desk")
    learner.learn(table, backbone=base, epochs=1)
    assert learner.evaluate(table)[0].accuracy == 1
    with pytest.warns(UserWarning, match="1 of 3 texts were cut to 512 tokens"):
        learner.predict(["ant " * 511, "ant " * 512, "ant " * 513])


@pytest.mark.filterwarnings("default::UserWarning")
def test_every_command_counts_the_texts_that_it_cut(desk, tmp_path):
    table, folder = tiny_models.table(tmp_path / "a.csv"), tmp_path / "desk"
    for words in (
        ["learn", folder, table, "--backbone", desk.base, "--max-length", "8"],
        ["learn", folder, table, "--task", "b"],
        ["evaluate", folder, table, "--out", tmp_path / "page.html"],
        ["predict", folder, table],
    ):
        ended = command(*words)
        assert ended.status == 0, ended.err
        assert "6 of 30 texts were cut to 8 tokens" in ended.err
    ended = command("learn", folder, table, "--max-length", "9")
    assert ended.status != 0 and "the model's is 8, not 9" in ended.err


def test_a_later_task_of_wide_images_is_not_cropped(zoo, tmp_path):
    for index in range(24):
        image = Image.new("RGB", (64, 16), (100 + index,) * 3)
        image.paste("red" if index % 2 else "blue", (0, 0, 16, 16))
        (folder := tmp_path / "strips" / str(index % 2)).mkdir(
            parents=True, exist_ok=True
        )
        image.save(folder / f"{index}.png")
    learner = h.learner(zoo)
    with pytest.warns(UserWarning, match="24 of 24 images were too wide"):
        learner.learn(tmp_path / "strips")
    with pytest.warns(UserWarning, match="24 of 24 images were too wide"):
        assert h.accuracy(learner.predict(tmp_path / "strips", task="strips")) == 1
