"""Pretrained models, and streams that are prepared for them."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from avalanche_isolation import IsolationError
from avalanche_isolation.benchmarks import (
    contact_sheet,
    heterogeneous_benchmark,
    named_benchmark,
    prepare,
)
from avalanche_isolation.models import Backbone
from avalanche_isolation.subnets import batches
from tests.benchmarks import tiny_models
from tests.benchmarks.helpers import class_folders, tensors


@pytest.mark.parametrize("make", [tiny_models.timm_model, tiny_models.vit])
def test_a_transformer_takes_another_size(make, tmp_path):
    backbone = Backbone.open(make(tmp_path))
    assert (backbone.modality, backbone.image_size) == ("image", (16, 16))
    benchmark = named_benchmark(
        "digits", backbone=backbone, image_size=(8, 12), train_limit=10
    )
    x = tensors(benchmark.train_stream[0].dataset)[0]
    assert x.shape == (10, 3, 8, 12)
    assert batches.main_output(backbone.classifier(5, (8, 12))(x)).shape == (10, 5)


@pytest.mark.parametrize("make", [tiny_models.timm_model, tiny_models.bert])
def test_the_base_is_the_saved_one_whatever_the_seed(make, tmp_path, capfd):
    backbone, states = Backbone.open(make(tmp_path)), []
    capfd.readouterr()
    for seed, classes in (1, 3), (2, 3), (3, 4):
        before = torch.manual_seed(seed).get_state()
        states.append(backbone.classifier(classes).state_dict())
        assert torch.equal(torch.get_rng_state(), before)
    assert capfd.readouterr() == ("", "")
    torch.testing.assert_close(states[0], states[1], rtol=0, atol=0)
    body = [n for n in states[0] if not n.startswith(("head.", "classifier."))]
    assert all(torch.equal(states[0][name], states[2][name]) for name in body)
    saved = load_file(tmp_path / "model.safetensors")
    kept = {name.removeprefix("encoder."): states[0][name] for name in body}
    shared = saved.keys() & kept.keys()
    assert len(shared) > 10 and all(torch.equal(saved[n], kept[n]) for n in shared)


@pytest.mark.parametrize("make", [tiny_models.bert, tiny_models.gpt2])
def test_new_texts_get_the_answers_of_the_stream(make, tmp_path):
    folder, table = make(tmp_path / "model"), tiny_models.table(tmp_path / "a.csv")
    benchmark = heterogeneous_benchmark([table], backbone=folder, max_length=4)
    x = tensors(benchmark.train_stream[0].dataset)[0]
    network = Backbone.open(folder).classifier(3).eval()
    lengths = x["attention_mask"].sum(1)
    assert lengths.max() == 4 and lengths.min() < 4
    for row in lengths.argmin(), lengths.argmax():
        ids = x["input_ids"][row, : lengths[row]]
        text = " ".join(tiny_models.WORDS[i] for i in ids) + " and" * (len(ids) == 4)
        alone = prepare(f" {text}", benchmark.info.to_dict()["preprocessing"])
        assert alone["input_ids"].tolist() == [ids.tolist()]
        torch.testing.assert_close(network(**alone).logits[0], network(**x).logits[row])


def test_the_sheet_undoes_each_channels_normalisation(tmp_path, monkeypatch):
    folder, drawn = tiny_models.vit(tmp_path / "vit"), []
    source = class_folders(tmp_path / "photos", names=["cat", "dog"])
    monkeypatch.setattr(
        "matplotlib.axes.Axes.imshow", lambda _, a, **k: drawn.append(a)
    )
    contact_sheet(
        heterogeneous_benchmark([source], backbone=folder), tmp_path / "a.svg"
    )
    assert (255 * drawn[0][-1, -1]).round().tolist() == [200, 30, 30]


def test_a_folders_revision_follows_its_files_and_not_its_place(tmp_path):
    first = Backbone.open(tiny_models.bert(tmp_path / "a")).revision
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert Backbone.open(moved, revision=first).revision == first
    tiny_models.bert(moved, seed=2)
    with pytest.raises(IsolationError, match=f"not {first}"):
        Backbone.open(moved, revision=first)


def test_a_models_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    folder, mark = tiny_models.bert(tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"open({str(mark)!r}, 'w').close()\n"
        "from transformers import BertConfig, BertForSequenceClassification\n"
        "class Config(BertConfig):\n    model_type = 'own'\n"
        "class Model(BertForSequenceClassification):\n    config_class = Config\n"
    )
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own"}
    config["auto_map"] = {
        "AutoConfig": "own.Config",
        "AutoModelForSequenceClassification": "own.Model",
    }
    (folder / "config.json").write_text(json.dumps(config))
    modules = "transformers.dynamic_module_utils.HF_MODULES_CACHE"
    monkeypatch.setattr(modules, str(tmp_path / "modules"))
    with pytest.raises(IsolationError, match=r"code of its own.*--trust-remote-code"):
        Backbone.open(folder)
    assert not mark.exists()
    network = Backbone.open(folder, trust_remote_code=True).classifier(2)
    assert mark.exists() and type(network).__name__ == "Model"


@pytest.mark.parametrize(
    ("make", "module"),
    [(tiny_models.timm_model, "timm.data"), (tiny_models.bert, "transformers")],
)
def test_a_missing_extra_says_how_to_install_it(make, module, tmp_path, monkeypatch):
    make(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(IsolationError, match=r"avalanche_isolation\[pretrained\]"):
        Backbone.open(tmp_path)


def test_an_incomplete_folder_is_refused(tmp_path):
    with pytest.raises(IsolationError, match="is not a folder"):
        Backbone.open(tmp_path / "absent")
    with pytest.raises(IsolationError, match=r"no config\.json"):
        Backbone.open(tmp_path)
    tiny_models.bert(tmp_path)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(IsolationError, match="tokenizer"):
        Backbone.open(tmp_path).tokenizer()
    save_file({"other": torch.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(IsolationError, match="most of its weights do not fit"):
        Backbone.open(tmp_path).classifier(2)


def test_an_adapter_is_refused_with_a_remedy_that_works(tmp_path):
    peft, library = pytest.importorskip("peft"), pytest.importorskip("transformers")
    base = tiny_models.bert(tmp_path / "base")
    settings = peft.LoraConfig(target_modules=["value"], init_lora_weights=False)
    adapted = peft.get_peft_model(library.AutoModel.from_pretrained(base), settings)
    adapted.save_pretrained(tmp_path / "adapter")
    with pytest.raises(IsolationError, match=r"PEFT adapter.*merge_and_unload"):
        Backbone.open(tmp_path / "adapter")
    ids = torch.tensor([[3, 4, 5]])
    expected = adapted.eval()(input_ids=ids).last_hidden_state
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    Backbone.open(base).tokenizer().save_pretrained(tmp_path / "merged")
    network = Backbone.open(tmp_path / "merged").classifier(2)
    torch.testing.assert_close(network.encoder(ids).last_hidden_state, expected)


def test_a_model_of_the_wrong_kind_is_refused(tmp_path):
    text, image = tiny_models.bert(tmp_path / "a"), tiny_models.vit(tmp_path / "b")
    with pytest.raises(IsolationError, match="a stream of images"):
        named_benchmark("digits", backbone=text)
    with pytest.raises(IsolationError, match="holds text, not images"):
        heterogeneous_benchmark([tiny_models.table(tmp_path / "a.csv")], backbone=image)
    with pytest.raises(IsolationError, match=r"channels: .* takes 3"):
        named_benchmark("digits", backbone=image, channels=1)


@pytest.mark.slow
def test_prediction_needs_no_avalanche():
    code = (
        "import sys\n"
        "from avalanche_isolation.benchmarks import prepare\n"
        "from avalanche_isolation.models import Backbone\n"
        "assert not {'avalanche', 'timm', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_a_published_model_is_its_librarys_own(tmp_path):
    timm, name = pytest.importorskip("timm"), "timm/resnet18.a1_in1k"
    try:
        expected = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    except Exception as error:
        pytest.skip(f"needs to download {name}: {error}")
    backbone = Backbone.open(name)
    assert (backbone.image_size, len(backbone.revision)) == ((224, 224), 40)
    source = class_folders(tmp_path, count=2)
    benchmark = heterogeneous_benchmark([source], backbone=name, image_size=32)
    assert benchmark.info.preprocessing["mean"] == [0.485, 0.456, 0.406]
    x = tensors(benchmark.test_stream[0].dataset)[0]
    network = backbone.classifier(3).eval()
    assert torch.equal(network.forward_features(x), expected.forward_features(x))
    assert network(x).shape == (3, 3)
