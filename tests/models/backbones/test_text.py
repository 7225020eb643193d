"""A text model is read as its own library reads it, whatever else is in the batch."""

import copy
import json
import pickle

import pytest
import torch

from avalanche_isolation import IsolationError
from avalanche_isolation.benchmarks import heterogeneous_benchmark, prepare
from avalanche_isolation.models import Backbone
from avalanche_isolation.models.backbones import network_for
from tests.benchmarks import tiny_models

library = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.models")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.* cut")
TEXTS = ["ant", "Bee and CAT and ant", "cat and bee", "bee and " * 20]
CLASSIFIER = "AutoModelForSequenceClassification"


def preprocessing(name, tmp_path):
    table = tiny_models.table(tmp_path / "a.csv")
    info = heterogeneous_benchmark([table], backbone=name).info
    return info.to_dict()["preprocessing"]


@torch.no_grad()
def head_inputs(name, tmp_path, texts=TEXTS):
    network, seen = Backbone.open(name).classifier(3), []
    network.classifier.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    network(**prepare(texts, preprocessing(name, tmp_path)))
    return seen[0]


def check_embedding(name, tmp_path, texts=TEXTS, **options):
    """Compare one batch of ours with the library's embedding of each text alone."""
    own = library.SentenceTransformer(str(name), device="cpu")
    expected = own.encode(texts, batch_size=1, convert_to_tensor=True, **options)
    found = head_inputs(name, tmp_path, texts)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(found[0], found[1], atol=1e-2)


@pytest.mark.parametrize(
    ("kind", "loader"),
    [
        *((kind, "AutoModel") for kind in ("bert", "roberta", "distilbert", "mpnet")),
        *((kind, "AutoModel") for kind in ("albert", "deberta-v2", "t5", "bart")),
        ("xlnet", "AutoModel"),
        ("electra", "AutoModelForMaskedLM"),
        ("modernbert", "AutoModelForMaskedLM"),
        ("gpt2", "AutoModelForCausalLM"),
        ("llama", "AutoModelForCausalLM"),
    ],
)
def test_a_plain_model_gets_the_embedding_of_the_library(kind, loader, tmp_path):
    folder = tiny_models.text_model(tmp_path / "model", kind, loader, side="left")
    check_embedding(folder, tmp_path)
    first, second = (Backbone.open(folder).classifier(2, seed=s) for s in (0, 1))
    others = second.state_dict()
    drawn = [n for n, t in first.state_dict().items() if not t.equal(others[n])]
    assert drawn == ["classifier.weight", "classifier.bias"]


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize(
    "mode", ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
)
def test_each_pooling_with_a_prompt(mode, include_prompt, tmp_path):
    prompts = {"prompts": {"a": "cat and ", "b": "bee "}, "default_prompt_name": "a"}
    folder = tiny_models.sentence_model(
        tmp_path / "model", pooling=mode, include_prompt=include_prompt, **prompts
    )
    check_embedding(folder, tmp_path)


def test_the_layers_after_the_pooling(tmp_path):
    layers = modules.Dense(8, 6), modules.Dropout(), modules.LayerNorm(6)
    layers += (modules.Dense(6, 5, False, torch.nn.GELU()), modules.Normalize())
    folder = tiny_models.sentence_model(tmp_path / "model", *layers, truncate_dim=4)
    check_embedding(folder, tmp_path)
    network = Backbone.open(folder).classifier(2)
    x = {"input_ids": torch.tensor([[3, 4]])}
    for twin in copy.deepcopy(network), pickle.loads(pickle.dumps(network)):
        assert torch.equal(twin(**x).logits, network(**x).logits)


def test_the_files_of_older_releases(tmp_path):
    folder = tiny_models.sentence_model(tmp_path / "model")
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    flags |= {"pooling_mode_max_tokens": False, "word_embedding_dimension": 8}
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(flags))
    settings = {"max_seq_length": 7, "do_lower_case": True}
    (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
    check_embedding(folder, tmp_path)
    table = tiny_models.table(tmp_path / "b.csv")
    longer = heterogeneous_benchmark([table], backbone=folder, max_length=24)
    assert longer.info.notes == ()


def test_e5_gets_the_prefix_that_only_its_model_card_names(tmp_path):
    folder = tiny_models.sentence_model(tmp_path / "e5-small-v2")
    check_embedding(folder, tmp_path, prompt="query: ")


def test_a_module_that_we_cannot_run_is_refused_with_a_remedy_that_works(tmp_path):
    folder = tiny_models.sentence_model(tmp_path / "model", modules.CNN(8))
    with pytest.raises(IsolationError, match=r"module CNN .* without modules\.json"):
        Backbone.open(folder)
    (folder / "modules.json").unlink()
    assert Backbone.open(folder).pooling == ("mean",)


def test_a_tokenizer_without_a_limit_gets_the_models(tmp_path):
    folder = tiny_models.text_model(tmp_path / "model", "roberta", limit=None)
    assert Backbone.open(folder).max_length == 64  # Two positions are never used.
    assert head_inputs(folder, tmp_path, ["ant " * 100]).isfinite().all()
    with pytest.raises(IsolationError, match="at most 64"):
        heterogeneous_benchmark([tmp_path / "a.csv"], backbone=folder, max_length=65)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", ["bert", "distilbert", "gpt2", "xlnet", "bart"])
@torch.no_grad()
def test_a_trained_classifier_keeps_its_own_pooling(kind, side, tmp_path):
    transformers = pytest.importorskip("transformers")
    folder = tiny_models.text_model(
        tmp_path / "model", kind, CLASSIFIER, side, num_labels=3
    )
    own = getattr(transformers, CLASSIFIER).from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    alone = [tokenizer(text, truncation=True, return_tensors="pt") for text in TEXTS]
    expected = torch.cat([own(**x).logits for x in alone])
    x = prepare(TEXTS, preprocessing(folder, tmp_path))
    found = Backbone.open(folder).classifier(3)(**x).logits
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("loader", ["AutoModel", CLASSIFIER])
@pytest.mark.parametrize("kind", ["fnet", "convbert", "mobilebert"])
@torch.no_grad()
def test_a_model_that_reads_its_padding_answers_alike_in_any_batch(
    kind, loader, tmp_path
):
    folder = tiny_models.text_model(tmp_path / "model", kind, loader)
    network, rule = Backbone.open(folder).classifier(2), preprocessing(folder, tmp_path)
    alone = torch.cat([network(**prepare(text, rule)).logits for text in TEXTS])
    together = network(**prepare(TEXTS, rule)).logits
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=1e-4)


def test_a_file_of_0_2_0_gets_the_classifier_that_it_was_trained_on(tmp_path):
    network = Backbone.open(tiny_models.bert(tmp_path)).classifier(3)
    assert network_for(network, network.state_dict()) is network
    earlier = network_for(network, ["bert.pooler.dense.weight", "classifier.weight"])
    assert type(earlier).__name__ == "BertForSequenceClassification"
    assert earlier.classifier.out_features == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", None),
        ("intfloat/e5-small-v2", "query: "),
        ("distilbert/distilgpt2", None),
    ],
)
def test_published_models(name, prompt, tmp_path, monkeypatch):
    try:
        own = library.SentenceTransformer(name, device="cpu")
    except Exception as error:
        pytest.skip(f"needs to download {name}: {error}")
    own.tokenizer.pad_token = own.tokenizer.pad_token or own.tokenizer.eos_token
    monkeypatch.setattr(library, "SentenceTransformer", lambda *_, **__: own)
    texts = ["I was charged twice", "Play some Jazz, please", "so long " * 300 + "end"]
    check_embedding(name, tmp_path, texts, prompt=prompt)
