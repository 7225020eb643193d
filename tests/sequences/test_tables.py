"""Tables of prompts and answers become the tokens that a model expects."""

import pytest
import torch

from avalanche_isolation import IsolationError
from avalanche_isolation.benchmarks import (
    describe,
    heterogeneous_benchmark,
    prepare,
    texts_of,
)
from tests.sequences import tiny

ROWS = [
    {"input": "ant bee", "output": ["small", "busy"]},
    {"input": "cat " * 9 + "red", "output": "large and warm and far"},
]


def both_parts(folder, rows):
    for part in "train", "test":
        tiny.write_rows(folder / f"{part}.jsonl", rows)
    return [folder]


def words(ids):
    return " ".join(tiny.WORDS[i] for i in ids if i >= 0)


@pytest.mark.parametrize(
    ("kind", "short", "long", "answer"),
    [
        ("t5", "ant bee [END]", "cat cat cat cat cat [END]", "small [END]"),
        ("gpt2", "ant bee", "cat cat cat cat cat cat", "small [END]"),
        (
            "llama",
            "[USER] ant bee [STOP] [BOT]",
            "[USER] cat cat cat [STOP] [BOT]",
            "small [STOP]",
        ),
    ],
)
def test_cuts_keep_the_template_and_are_counted(
    kind, short, long, answer, folders, tmp_path
):
    sources, limits = (
        both_parts(tmp_path, ROWS),
        {"max_length": 6, "max_answer_length": 3},
    )
    with pytest.warns(UserWarning):
        benchmark = tiny.stream(folders[kind], sources, **limits)
    notes, rules = describe(benchmark), benchmark.info.preprocessing
    assert (
        "2 of 4 texts were cut to 6" in notes
        and "2 of 4 answers were cut to 3" in notes
    )
    texts, accepted = texts_of(experience := benchmark.test_stream[0])
    assert accepted[texts.index("ant bee")] == ["small", "busy"]
    assert {words(y) for _, y, _ in experience.dataset} == {answer, "large and warm"}
    assert words(prepare("ant bee", rules)["input_ids"][0]) == short
    with pytest.warns(UserWarning, match="1 of 1 texts were cut"):
        assert words(prepare(ROWS[1]["input"], rules)["input_ids"][0]) == long


@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_single_samples_collate_to_the_same_batch(kind, folders):
    dataset = tiny.stream(folders[kind]).train_stream[0].dataset
    joined = dataset.collate_fn([tuple(dataset[row]) for row in range(8)])
    torch.testing.assert_close(joined, dataset.direct.batch(range(8)))


def test_other_columns_and_unwritable_answers_are_noted(folders, tmp_path):
    rows = [f"{i},{'ant ' * i},zebra,x" for i in range(1, 6)]
    (path := tmp_path / "t.csv").write_text(
        "\n".join(["id,Question,Answer,more", *rows])
    )
    with pytest.warns(UserWarning):
        notes = " ".join(tiny.stream(folders["t5"], [path]).info.notes)
    assert "not used: 'more'" in notes and "5 of 5 answers have characters" in notes


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"input": "ant"}], {}, "no evident column of output.*add one"),
        ([{"input": "ant", "output": []}], {}, "no usable row.*no answer"),
        ([*ROWS, {"input": "ant", "output": ""}], {}, "row 3: holds no answer"),
        (ROWS, {"max_length": 60}, "prompt and answer together"),
        (ROWS, {"max_length": 3}, "template alone takes 3"),
        (ROWS, {"objective": "classification"}, "is for generation"),
        (
            [{"tokens": "a b", "tags": "O"}],
            {"objective": "tagging"},
            "2 words and 1 tags",
        ),
        ([{"tokens": ["a"], "tags": [0]}], {"objective": "tagging"}, "need names"),
    ],
)
def test_a_table_that_cannot_be_learned_is_refused(
    rows, options, message, folders, tmp_path
):
    if options.get("objective") == "tagging":
        options = options | {"max_answer_length": None}
    with pytest.raises(IsolationError, match=message):
        tiny.stream(folders["llama"], both_parts(tmp_path, rows), **options)


def test_a_tokenizer_alone_is_refused(folders, tmp_path):
    options = {"tokenizer": folders["t5"], "objective": "generation"}
    with pytest.raises(IsolationError, match="backbone="):
        heterogeneous_benchmark(both_parts(tmp_path, ROWS), **options)
