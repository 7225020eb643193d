"""Tasks that tag words, scored by whole entities."""

import pytest
import torch
from torch.nn import functional as F

from avalanche_isolation import IsolationError
from avalanche_isolation.benchmarks import appended_benchmark, describe, texts_of
from avalanche_isolation.subnets import Tagging, Trial
from avalanche_isolation.training.baselines import FineTuning, Independent
from tests.sequences import tiny

TAGS = {
    "animals": {"ants": "B-insect", "bee": "I-insect", "cat": "O"},
    "colours": {"red": "O", "blues": "COLD", "pink": "B-warm"},
}
TAGGING = {"objective": "tagging", "max_answer_length": None}


@pytest.fixture
def tables(tmp_path):
    return [
        tiny.write_rows(
            tmp_path / f"{name}.jsonl",
            [{"tokens": s, "tags": [tags[w] for w in s]} for s in tiny.sentences(tags)],
        )
        for name, tags in TAGS.items()
    ]


@pytest.mark.parametrize(
    ("said", "f1"),
    [
        ([[1, 2, 0, 3], [4, 0, 1, 1]], 1),
        ([[2, 2, 0, 3], [3, 0, 1, 1]], 1),  # I may begin an entity, as in CoNLL.
        ([[1, 0, 0, 3], [4, 0, 1, 1]], 8 / 10),  # One is too short.
        ([[3, 4, 0, 3], [4, 0, 1, 2]], 4 / 9),  # A wrong kind, and two as one.
        ([[0, 0, 0, 0], [0, 0, 0, 0]], 0),
    ],
)
def test_f1_counts_whole_entities_within_sentences(said, f1):
    y = torch.tensor([[1, -100, 2, 0, 3], [4, -100, 0, 1, 1]])
    output = F.one_hot(torch.tensor(said)[:, [0, 2, 1, 2, 3]], 5)
    assert float(Tagging().score(output, y)) == pytest.approx(f1)


def test_a_tag_lies_on_its_words_first_token(folders, tables):
    benchmark = tiny.stream(folders["bert"], tables, **TAGGING)
    names = benchmark.info.class_names
    assert names == (
        {0: "O", 1: "B-insect", 2: "I-insect"},
        {0: "O", 1: "B-warm", 3: "COLD"},
    )
    x, y, _ = benchmark.train_stream[0].dataset.direct.batch(range(20))
    for word, tag in {"ant": 1, "##s": -100, "bee": 2, "cat": 0, "[END]": -100}.items():
        assert {*y[x["input_ids"] == tiny.WORDS.index(word)].tolist()} == {tag}
    assert "I-insect" in describe(benchmark)
    shared = tiny.stream(folders["bert"], tables, scenario="domain", **TAGGING)
    assert shared.info.class_names[1] == {0: "O", 3: "B-warm", 5: "COLD"}


@pytest.mark.slow
@pytest.mark.parametrize("method", tiny.METHODS)
def test_tasks_are_learned_routed_and_exported(method, folders, tables, tmp_path):
    options = {"objective": "tagging", "train_epochs": 5 + 7 * (method == "Graft")}
    strategy = tiny.strategy(method, tiny.network(folders["bert"]), **options)
    first = tiny.stream(folders["bert"], tables[:1], **TAGGING)
    strategy.train(first.train_stream)
    second = appended_benchmark(model := strategy.model, tables[1])
    strategy.train(second.train_stream)
    words, tags = (
        a + b
        for a, b in zip(
            *(texts_of(b.test_stream[0]) for b in (first, second)), strict=True
        )
    )
    said = model.tag(words)
    assert sum(a == b for a, b in zip(said, tags, strict=True)) > 0.9 * len(tags)
    assert model.tag([" ".join(words[-1])], 1) == said[-1:]
    with pytest.warns(UserWarning, match="1 of 1 texts were cut"):
        assert model.tag([["cat"] * 70])[0][-8:] == ["O"] + [None] * 7

    x, _, _ = second.test_stream[0].dataset.direct.batch(range(8))
    model.save_pretrained(tmp_path / "bert", 1)
    exports = [tiny.network(tmp_path / "bert")]
    assert exports[0].config.id2label[3] == "COLD"
    if method == "LoRA":
        model.save_pretrained(tmp_path / "adapter", 1, adapter=True)
        base = tiny.network(folders["bert"], num_labels=4, ignore_mismatched_sizes=True)
        peft = pytest.importorskip("peft")
        exports.append(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"))
    for exported in exports:
        found, own = exported(**x).logits, model.eval()(x, 1)
        torch.testing.assert_close(found.softmax(2), own.softmax(2), atol=1e-4, rtol=0)


def test_graft_tones_down_a_tagger_that_is_too_sure(folders, tables, monkeypatch):
    benchmark = tiny.stream(folders["bert"], tables[:1], **TAGGING)
    x, _, _ = benchmark.test_stream[0].dataset.direct.batch(range(8))

    def logits(best_scale):
        def losses(_, scales):
            return [abs(scale - best_scale) for scale in scales]

        monkeypatch.setattr(Trial, "losses", losses)
        torch.manual_seed(0)
        net = tiny.network(folders["bert"])
        strategy = tiny.strategy("Graft", net, objective="tagging", train_epochs=1)
        strategy.train(benchmark.train_stream)
        return strategy.model.eval()(x, 0)

    torch.testing.assert_close(logits(0.6), 0.6 * logits(1), atol=2e-3, rtol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("method", [Independent, FineTuning])
def test_baselines_report_entity_f1(method, folders, tables):
    net, benchmark = (
        tiny.network(folders["bert"]),
        tiny.stream(folders["bert"], tables, **TAGGING),
    )
    options = {"objective": "tagging", "train_epochs": 5, "train_mb_size": 16}
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    strategy = method(model=net, optimizer=optimizer, **options)
    strategy.train(benchmark.train_stream[0])
    found = strategy.eval(benchmark.test_stream)
    known, unknown = (v for k, v in found.items() if k.startswith("entity F1_Exp"))
    assert known > 0.9 and unknown == 0


def test_a_language_model_is_refused(folders):
    with pytest.raises(IsolationError, match="AutoModelForTokenClassification"):
        tiny.strategy("LoRA", tiny.network(folders["gpt2"]), objective="tagging")
