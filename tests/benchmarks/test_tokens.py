"""Streams of text."""

import pickle
import sys

import pytest
import torch
from avalanche.benchmarks.utils.data_loader import TaskBalancedDataLoader
from torch.nn.utils.rnn import pad_sequence

from avalanche_isolation._errors import IsolationError
from avalanche_isolation.benchmarks import (
    contact_sheet,
    describe,
    heterogeneous_benchmark,
    prepare,
)
from avalanche_isolation.benchmarks.loading import batch_loader
from tests.benchmarks.helpers import tensors

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
WORDS = ["[UNK]", "[PAD]", "ant", "bee", "cat", "and"]
# A text is its label, and then up to nine other words.
ROWS = [(word + " and" * count, word) for word in WORDS[2:5] for count in range(10)]


def write(path, rows=ROWS, header="text,label"):
    path.write_text("\n".join([header, *map(",".join, rows)]))
    return path


@pytest.fixture
def table(tmp_path):
    return write(tmp_path / "animals.csv")


def by_words(texts):
    ids = [torch.tensor([WORDS.index(word) for word in t.split()]) for t in texts]
    padded = pad_sequence(ids, batch_first=True, padding_value=1)
    return {"input_ids": padded, "attention_mask": (padded != 1).long()}


def hugging_face(**options):
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    inner = Tokenizer(models.WordLevel({w: i for i, w in enumerate(WORDS)}, "[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    options = {"pad_token": "[PAD]", **options}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **options)


def build(*sources, tokenizer=by_words, **options):
    return heterogeneous_benchmark(list(sources), tokenizer=tokenizer, **options)


def texts(x):
    return [" ".join(WORDS[i] for i in row if i != 1) for row in x["input_ids"]]


@pytest.mark.parametrize("side", ["right", "left"])
def test_every_loader_gives_what_the_tokenizer_gives_that_batch(table, side):
    tokenizer = hugging_face(padding_side=side)
    with pytest.warns(UserWarning, match="6 of 30 texts were cut to 8 tokens"):
        benchmark = build(table, table, tokenizer=tokenizer, max_length=8)
    first, second = (experience.dataset for experience in benchmark.train_stream)
    for loader in (
        batch_loader(pickle.loads(pickle.dumps(first)), batch_size=2, shuffle=True),
        batch_loader(first, batch_size=2, shuffle=False, sampler=range(24)),
        TaskBalancedDataLoader(first, 2),
        TaskBalancedDataLoader(first + second, 2),
    ):
        widths = set()
        for x, y, _ in loader:
            expected = tokenizer(texts(x), padding=True, return_tensors="pt")
            assert type(x) is dict and x.keys() == expected.keys()
            for key, tensor in x.items():
                assert tensor.dtype == torch.int64 and torch.equal(
                    tensor, expected[key]
                )
            assert [text[:3] for text in texts(x)] == [WORDS[2 + label] for label in y]
            widths.add(x["input_ids"].shape[1])
        assert len(widths) > 1 and max(widths) == 8


@pytest.mark.parametrize("left", [False, True])
def test_a_function_is_called_once_for_each_text_and_cut_to_length(table, left):
    seen = []

    def counted(batch):
        seen.extend(batch)
        outputs = by_words([" ".join(t.split()[:: -1 if left else 1]) for t in batch])
        return {key: part.flip(1) if left else part for key, part in outputs.items()}

    with pytest.warns(UserWarning, match="were cut"):
        benchmark = build(table, tokenizer=counted, max_length=3, train_limit=12)
    cut = sum(len(text.split()) > 3 for text in seen)
    assert benchmark.info.notes[0].startswith(f"animals: {cut} of 18 texts were cut")
    found = texts(tensors(benchmark.train_stream[0].dataset)[0])
    assert found == [" ".join(text.split()[:3]) for text in seen[:12]]
    assert len(seen) == len(set(seen)) == 12 + 6
    stored = benchmark.info.to_dict()["preprocessing"]
    assert stored == {"tokenizer": "counted", "max_length": 3, "by_name": False}


def test_an_accent_is_one_character_however_it_was_saved(table):
    def lengths(batch):
        return {"input_ids": [[len(text)] for text in batch]}

    rule = build(table, tokenizer=lengths).info.preprocessing
    batch = prepare(["caf\u00e9", "cafe\u0301"], rule, tokenizer=lengths)
    assert batch["input_ids"].tolist() == [[4], [4]]


def test_a_tokenizer_is_loaded_from_a_folder(table, tmp_path):
    hugging_face(model_max_length=64).save_pretrained(tmp_path / "model")
    benchmark = build(table, tokenizer=tmp_path / "model", max_length=64)
    assert benchmark.info.preprocessing["tokenizer"] == str(tmp_path / "model")
    assert set(texts(tensors(benchmark.test_stream[0].dataset)[0])) < set(dict(ROWS))
    with pytest.raises(IsolationError, match=r"max_length: .*at most 64"):
        build(table, tokenizer=tmp_path / "model", max_length=65)
    assert build(table, tokenizer=tmp_path / "model").info.input_shape == (64,)


def test_a_missing_extra_says_how_to_install_it(table, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(IsolationError, match=r"avalanche_isolation\[pretrained\]"):
        build(table, tokenizer="some/model")


def test_the_usual_options_and_columns_for_each_source(table, tmp_path):
    other = write(tmp_path / "other.csv", header="what,who")
    benchmark = build(
        table,
        other,
        text_column=[None, "what"],
        scenario="class",
        classes=[["cat", "ant"], None],
        splits=[2, 1],
        order="reversed",
        validation=0.25,
    )
    assert benchmark.info.names == ("other", "animals 2", "animals 1")
    assert benchmark.info.class_names[1:] == ({3: "ant"}, {4: "cat"})
    x, y, _ = tensors(benchmark.valid_stream[2].dataset)
    assert [text[:3] for text in texts(x)] == ["cat"] * 2 and y.tolist() == [4, 4]


def test_repeated_texts_stay_on_one_side(tmp_path):
    with pytest.warns(UserWarning, match=r"30 text\(s\) are copies"):
        benchmark = build(write(tmp_path / "a.csv", ROWS * 2), validation=0.25)
    sides = [set(texts(tensors(s[0].dataset)[0])) for s in benchmark.streams.values()]
    assert sorted(map(len, sides)) == [6, 6, 18]


def test_incomplete_rows_are_refused_or_skipped(tmp_path):
    path = write(tmp_path / "a.csv", [*ROWS, ("ant bee", "")])
    with pytest.raises(IsolationError, match=r"row 32: .*skip_unreadable=True"):
        build(path)
    with pytest.warns(UserWarning, match="skipped 1 unreadable text"):
        assert build(path, skip_unreadable=True).info.sources[0].train == 24


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": None}, "holds text, not images. Fix: name a model for text"),
        ({"tokenizer": None, "max_length": 9}, "max_length: is for text"),
        ({"augment": True}, "augment: is for images"),
        ({"objective": "regression"}, "objective: is for images"),
        ({"max_length": 10**9}, "max_length: 1000000000 is out of range"),
        ({"text_column": ["a", "b"]}, "text_column: has 2 entries for 1 source"),
        ({"text_column": 7}, "names no columns"),
        ({"tokenizer": 7}, "tokenizer: cannot be called"),
        ({"tokenizer": lambda batch: batch}, "a dict of padded tensors"),
    ],
)
def test_options_that_do_not_suit_text_are_refused(table, options, message):
    with pytest.raises(IsolationError, match=message):
        build(table, **options)


def test_only_a_folder_with_a_train_table_is_taken_for_text(table):
    with pytest.raises(IsolationError, match="has no class folders"):
        build(table.parent, tokenizer=None)
    table.rename(table.with_stem("train"))
    with pytest.raises(IsolationError, match="holds text"):
        build(table.parent, tokenizer=None)


def test_text_is_described_but_not_drawn(table, tmp_path):
    benchmark = build(table)
    lines = describe(benchmark).splitlines()
    assert lines[0].endswith("up to 128 tokens from by_words")
    assert lines[4].split() == ["0", "8", "2", "ant"]
    with pytest.raises(IsolationError, match="holds text"):
        contact_sheet(benchmark, tmp_path / "sheet.png")
